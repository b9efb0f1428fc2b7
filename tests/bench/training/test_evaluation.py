"""End-to-end tests of confirming that a run has reached its threshold."""

from pathlib import Path

import pytest

from curiobench import load

pytestmark = pytest.mark.usefixtures("inline")

TRAIN_COMMAND = "train random CartPole-v1 --steps 5120 --seeds 8 --no-report --out out"


@pytest.mark.parametrize(("threshold", "solved"), [(27, 0), (17, 8)])
def test_random_agent_solves_only_threshold_below_mean_return(cli, threshold, solved):
    """A random agent's mean return on CartPole is 22."""
    cli(f"{TRAIN_COMMAND} --threshold {threshold}")
    results = load("out")
    assert (results.curves.groupby("seed").eval_return.max() >= threshold).sum() >= 6
    assert results.runs.steps_to_threshold.notna().sum() == solved and results.runs.threshold_confirmed.all()


def test_confirmation_is_independent_of_stack_size(cli):
    for size in (1, 8):
        cli(f"{TRAIN_COMMAND} --threshold 20.5 --stack-size {size} --out {size}")
    single_seed_steps, stacked_steps = (load(name).runs.steps_to_threshold for name in "18")
    assert single_seed_steps.equals(stacked_steps) and single_seed_steps.nunique() > 2


def test_new_threshold_reuses_runs_as_unconfirmed(cli):
    cli(TRAIN_COMMAND)
    assert "0 left to train" in cli(f"{TRAIN_COMMAND} --threshold 27").err
    assert not load("out").runs.threshold_confirmed.any()
    assert "unconfirmed)" in cli("report out").out


@pytest.mark.parametrize(("threshold", "solved"), [(0, True), (2, False)])
def test_pixel_task_needs_evaluation_to_confirm_threshold(cli, threshold, solved):
    Path("flicker.py").write_text(
        "import gymnasium, numpy as np\n"
        "class Flicker(gymnasium.Env):\n"
        "    observation_space = gymnasium.spaces.Box(0, 255, (36, 36, 1), np.uint8)\n"
        "    action_space = gymnasium.spaces.Discrete(2)\n"
        "    def reset(self, seed=None): return self.observation_space.low, {}\n"
        "    def step(self, action): return self.observation_space.low, 3 * action, True, False, {}\n"
        "gymnasium.register('Flicker-v0', Flicker)"
    )
    options = "--steps 100 --num-envs 1 --rollout-steps 1 --seeds 1 --no-report --out out"
    result = cli(f"train random flicker:Flicker-v0 --backend gymnasium {options} --threshold {threshold}")
    assert result.status == 0
    results = load("out")
    assert results.curves.train_return.max() == 3
    steps_to_threshold = results.runs.steps_to_threshold
    assert (steps_to_threshold == 5).tolist() == [solved] == steps_to_threshold.notna().tolist()
