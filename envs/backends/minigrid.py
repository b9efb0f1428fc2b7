"""MiniGrid in tensor operations. Its transition rules and visibility are precomputed as lookup tables."""

import functools
import itertools

import numpy as np
import torch
from torch import Tensor

from curiobench.envs.backends.minigrid_levels import SQUARE_CONTENTS, Levels
from curiobench.envs.contract import RawStep, Simulator
from curiobench.envs.state_exclusion import ExcludedFromState
from curiobench.envs.streams import Stream
from curiobench.envs.tasks.minigrid import SQUARES, VIEW, MiniGridTask
from curiobench.envs.tracing import materialized

SquareContent = tuple[str, str, str]  # kind, colour, and the colour of the key inside a box

LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE, DONE = ACTIONS = range(7)
EMPTY: SquareContent = ("floor", "", "")
AGENT_VIEW_INDEX = VIEW // 2 * VIEW + VIEW - 1  # the view is ordered by column, from far to near


def apply_action(
    action: int, front_content: SquareContent, carried: SquareContent
) -> tuple[SquareContent, SquareContent]:
    """Return the content of the square in front of the agent, and what the agent carries, after `action`."""
    kind, colour, key_colour = front_content
    can_pick_up = kind in ("key", "ball", "box") and carried == EMPTY
    if (action == PICK_UP and can_pick_up) or (action == DROP and front_content == EMPTY):
        return carried, front_content
    if action == TOGGLE and kind == "box":
        return ("key", key_colour, "") if key_colour else EMPTY, carried
    if action == TOGGLE and kind == "open door":
        return ("closed door", colour, ""), carried
    can_open = kind == "closed door" or (kind == "locked door" and carried == ("key", colour, ""))
    if action == TOGGLE and can_open:
        return ("open door", colour, ""), carried
    return front_content, carried


@functools.cache
def _build_transition_table() -> Tensor:
    """Tabulate `apply_action` on indices of `SQUARE_CONTENTS`, with a row for each (action, front, carried)."""
    indices = {content: index for index, content in enumerate(SQUARE_CONTENTS)}
    cases = itertools.product(ACTIONS, SQUARE_CONTENTS, SQUARE_CONTENTS)
    rows = [[indices[content] for content in apply_action(*case)] for case in cases]
    return torch.tensor(rows, dtype=torch.uint8)


def _build_visibility_table() -> Tensor:
    """Map the bit masks of a view row's visible and transparent squares to the mask of the squares they reveal.

    A visible, transparent square reveals its neighbours and the three squares beyond it.
    """
    visible_row, transparent = np.divmod(np.arange(4**VIEW), 2**VIEW)
    revealed = np.zeros_like(transparent)
    for _ in range(VIEW):
        visible_transparent = (visible_row | revealed) & transparent
        revealed = (visible_transparent | visible_transparent << 1 | visible_transparent >> 1) % 2**VIEW
    return torch.from_numpy(revealed)


class Rules(ExcludedFromState):
    """Lookup tables of a task's rules. Squares are indexed column by column, and directions clockwise from east."""

    def __init__(self, task: MiniGridTask, device: torch.device) -> None:
        def build_kind_mask(*kinds: str) -> Tensor:
            return torch.tensor([kind in kinds for kind, *_ in SQUARE_CONTENTS], device=device)

        self.transition_table = _build_transition_table().to(device)
        self.visibility_table = _build_visibility_table().to(device)
        self.is_passable = build_kind_mask("floor", "goal", "open door")
        self.is_goal = build_kind_mask("goal")
        opaque_kinds = ("wall", "closed door", "locked door")
        self.transparent_codes = torch.tensor(  # a bit for each square code
            sum(1 << code for code, (kind, _) in enumerate(SQUARES) if kind not in opaque_kinds),
            device=device,
        )
        is_target = [content[:2] in task.prizes for content in SQUARE_CONTENTS]
        self.is_target = torch.tensor(is_target, device=device)
        self.square_codes = torch.tensor(
            [SQUARES.index(content[:2]) for content in SQUARE_CONTENTS], dtype=torch.uint8, device=device
        )
        self.forward_offsets = torch.tensor([task.height, 1, -task.height, -1], device=device)
        view_index = torch.arange(VIEW * VIEW, device=device)
        lateral_distance = view_index // VIEW - VIEW // 2
        forward_distance = VIEW - 1 - view_index % VIEW
        # Each square's bit index in a view's bit mask, whose lowest bits are the nearest row.
        self.bit_indices = VIEW * forward_distance + view_index // VIEW
        right_offsets = self.forward_offsets.roll(-1)
        self.view_offsets = (
            self.forward_offsets[:, None] * forward_distance + right_offsets[:, None] * lateral_distance
        )


class MiniGridSimulator(Simulator):
    actions, on_device = len(ACTIONS), True

    def __init__(self, task: MiniGridTask, keys: Tensor) -> None:
        self.rules, self.levels = Rules(task, keys.device), Levels(task, keys.device)
        self.height, self.time_limit = task.height, task.time_limit
        self.random, self.is_evaluation = Stream(keys), keys & 1 == 1
        self.grid = self.levels.grids.new_zeros(*keys.shape, task.width * task.height)
        self.square, self.direction = torch.zeros_like(keys), torch.zeros_like(keys)
        self.carried, self.elapsed_steps = torch.zeros_like(keys), torch.zeros_like(keys)
        self.pending_actions: list[Tensor] = []

    def reset(self) -> Tensor:
        all_done = torch.ones_like(self.is_evaluation)
        view = self.levels.views.new_zeros(VIEW * VIEW)
        return self._update_state(all_done, view, self.grid, self.square, self.direction, self.carried)

    def send(self, action: Tensor) -> None:
        self.pending_actions.append(action)

    def recv(self) -> RawStep:
        action, rules = self.pending_actions.pop(), self.rules
        front_square = self.square + rules.forward_offsets[self.direction]
        front_content = self.grid.gather(2, front_square[..., None])[..., 0].long()
        table_index = (action * len(SQUARE_CONTENTS) + front_content) * len(SQUARE_CONTENTS) + self.carried
        new_contents = materialized(rules.transition_table[table_index])
        grid = self.grid.scatter(2, front_square[..., None], new_contents[..., :1])
        carried = new_contents[..., 1].long()
        moves = (action == FORWARD) & rules.is_passable[front_content]
        square = materialized(torch.where(moves, front_square, self.square))
        direction = materialized((self.direction + (action == RIGHT) + 3 * (action == LEFT)) & 3)

        terminated = materialized((moves & rules.is_goal[front_content]) | rules.is_target[carried])
        truncated = self.elapsed_steps.add_(1) >= self.time_limit
        score = terminated * (1 - 0.9 * self.elapsed_steps / self.time_limit)
        next_obs = self._compute_view(grid, square, direction, carried)
        obs = self._update_state(terminated | truncated, next_obs, grid, square, direction, carried)
        position = torch.stack([square // self.height, self.height - 1 - square % self.height], -1)
        return RawStep(obs, next_obs, score, terminated, truncated, torch.zeros_like(terminated), position)

    def _compute_view(self, grid: Tensor, square: Tensor, direction: Tensor, carried: Tensor) -> Tensor:
        """Return the agent's view as `VIEW * VIEW` square codes, with 0 for occluded squares."""
        rules = self.rules
        # Walls enclose the agent, so a square that is indexed beyond the grid's edge is never visible.
        squares = (square[..., None] + rules.view_offsets[direction]).clamp(0, grid.shape[2] - 1)
        codes = materialized(rules.square_codes[grid.gather(2, squares).long()])
        transparent_mask = ((rules.transparent_codes >> codes.long() & 1) << rules.bit_indices).sum(2)
        visible_row = torch.full_like(square, 1 << VIEW // 2)
        visible_mask = torch.zeros_like(square)
        for row_shift in range(0, VIEW * VIEW, VIEW):
            table_index = visible_row * 2**VIEW + (transparent_mask >> row_shift & 2**VIEW - 1)
            revealed = materialized(rules.visibility_table[table_index])
            visible_mask, visible_row = visible_mask | (visible_row | revealed) << row_shift, revealed
        is_agent_square = torch.arange(VIEW * VIEW, device=grid.device) == AGENT_VIEW_INDEX
        codes = torch.where(is_agent_square, materialized(rules.square_codes[carried])[..., None], codes)
        is_hidden = materialized(visible_mask)[..., None] >> rules.bit_indices & 1 == 0
        return materialized(codes.masked_fill(is_hidden, 0))

    def _update_state(
        self, done: Tensor, view: Tensor, grid: Tensor, square: Tensor, direction: Tensor, carried: Tensor
    ) -> Tensor:
        """Store the given state, or a new level where `done` is true, and return the agent's view of the result."""
        level = materialized(self.levels.sample_indices(self.random.uniform(), self.is_evaluation))
        grids, poses, views = (
            table.index_select(0, level.flatten()).unflatten(0, level.shape)
            for table in (self.levels.grids, self.levels.poses, self.levels.views)
        )
        self.grid.copy_(torch.where(done[..., None], grids, grid))
        self.square.copy_(torch.where(done, poses[..., 0], square))
        self.direction.copy_(torch.where(done, poses[..., 1], direction))
        self.carried.copy_(carried.masked_fill(done, SQUARE_CONTENTS.index(EMPTY)))
        self.elapsed_steps.masked_fill_(done, 0)
        return torch.where(done[..., None], views, view)
