"""Tests the released algorithm and bonus files. Never edit the fixtures: they represent users' copies."""

import shutil
from pathlib import Path

import pytest

from curiobench import load

pytestmark = pytest.mark.usefixtures("inline")

RELEASED_ALGOS = Path(__file__).parents[1] / "fixtures/release-d482a4c/algos"
SHORT_RUN = "--steps 192 --num-envs 4 --seeds 2 --eval-episodes 2 --no-report --out out"
ATARI_RUN = "--steps 16 --num-envs 2 --seeds 1 --eval-episodes 1 --frame-size 36 --no-report --out out"
DQN_FLAGS = "--learning-starts 8 --batch-size 4 --target-interval 5"


@pytest.mark.parametrize(
    "arguments",
    [
        f"random_agent.py cartpole {SHORT_RUN}",
        f"random_search.py cartpole {SHORT_RUN}",
        f"random_search.py pendulum {SHORT_RUN}",
        f"reinforce.py cartpole --rollout-steps 8 --cut-at-points --bonus rnd.py {SHORT_RUN}",
        f"reinforce.py pendulum --rollout-steps 8 --baseline mean --reward intrinsic {SHORT_RUN}",
        f"a2c.py cartpole --recurrent --bonus icm.py {SHORT_RUN}",
        f"a2c.py doorkey-5x5 --bonus icm.py --features random --reward intrinsic {SHORT_RUN}",
        f"ppo.py pendulum --rollout-steps 8 --bonus icm.py --backend tensor {SHORT_RUN}",
        f"dqn.py cartpole {DQN_FLAGS} --bonus rnd.py --backend gymnasium {SHORT_RUN}",
        f"dqn.py doorkey-5x5 {DQN_FLAGS} --bonus e3b.py {SHORT_RUN}",
        f"ppo.py acrobot --rollout-steps 8 --bonus count.py {SHORT_RUN}",
        f"ppo.py keycorridors3r1 --rollout-steps 8 --recurrent --bonus noveld.py {SHORT_RUN}",
        f"ppo.py DeepSea-4 --rollout-steps 8 --value-heads 2 --bonus count.py {SHORT_RUN}",
        f"a2c.py doorkey-5x5 --bonus ngu.py {SHORT_RUN}",
        f"a2c.py pendulum --bonus disagreement.py {SHORT_RUN}",
        f"reinforce.py cartpole --rollout-steps 8 --bonus ride.py {SHORT_RUN}",
        f"dqn.py cartpole {DQN_FLAGS} --bonus re3.py {SHORT_RUN}",
        f"a2c.py breakout --standardize-frames --bonus rnd.py {ATARI_RUN}",
        f"dqn.py breakout {DQN_FLAGS} --buffer-size 100 --bonus icm.py {ATARI_RUN}",
    ],
    ids=lambda arguments: "-".join(arguments.split()[:2]),
)
def test_released_file_trains_and_rescores(cli, arguments):
    shutil.copytree(RELEASED_ALGOS, ".", dirs_exist_ok=True)
    result = cli(f"train {arguments}")
    assert result.status == 0, result.err
    results = load("out")
    assert set(results.runs.status) == {"finished"}
    if not arguments.startswith("random"):
        assert results.curves.filter(regex="^(policy|td)_loss$").notna().any(axis=None)
    eval_output = cli("eval out --code .").out
    assert all(eval_output.count(f"{score:.2f}") >= 2 for score in results.runs.final_return)


def test_released_dqn_stores_episodic_bonus_in_replay(cli):
    """No DeepSea state repeats within an episode, so each sample must have been stored with a bonus of 1."""
    shutil.copytree(RELEASED_ALGOS, ".", dirs_exist_ok=True)
    result = cli(
        f"train dqn.py DeepSea-4 {DQN_FLAGS} --bonus count.py --scope episode --first-visit {SHORT_RUN}"
    )
    assert result.status == 0, result.err
    assert set(load("out").curves.raw_bonus.dropna()) == {1}
