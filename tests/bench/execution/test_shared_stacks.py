"""Cells that differ only in `PerSeed` settings share a stack, with the same results as when trained separately."""

import itertools
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

from curiobench import load
from curiobench.bench.execution import worker
from curiobench.bench.experiment.expansion import read_experiment
from curiobench.bench.plugins import loader
from curiobench.bench.training.policies import rescore_policies

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("inline")]

SMALL = "envs = 'CartPole-v0'\nbackend = 'tensor'\nseeds = 2\nsteps = 384\nnum_envs = 4\neval_episodes = 2\n"
ARMS = {
    "a2c": "algo = 'icm'\nrollout_steps = 8\nforward_trains_encoder = true\nvalue_heads = 2",
    "ppo": "algo = 'ppo'\nrollout_steps = 16\nepochs = 2\nbonus = 'rnd'\nvalue_heads = 2",
    "reinforce": "algo = 'reinforce'\nrollout_steps = 8\noptimizer = 'rmsprop'",
    "dqn": "algo = 'dqn'\nlearning_starts = 300\nbatch_size = 8",
    "random_search": "algo = 'random_search'\nmode = 'refine'",
}


def write_sweep(arm, **values):
    """Write sweep.toml, in which `arm` sweeps over `values`, and return the command that runs it."""
    table = ", ".join(f"{name} = {options}" for name, options in values.items())
    Path("sweep.toml").write_text(f"{SMALL}[[arm]]\n{arm}\nsweep = {{ {table} }}")
    return "run sweep.toml --no-report"


@pytest.mark.parametrize("algo", ARMS)
def test_per_seed_settings_apply_to_their_rows(cli, inline, curves, algo):
    Path("sweep.toml").write_text(f"{SMALL}[[arm]]\n{ARMS[algo]}")
    (item,) = read_experiment("sweep.toml", {}).items
    settings = {name: item.entry.cell.settings[name] for name in sorted(item.training_spec.per_seed_settings)}
    arms = [f"[[arm]]\n{ARMS[algo]}\n{name} = {value * 0.1 or 0.3}\n" for name, value in settings.items()]
    Path("sweep.toml").write_text(SMALL + "".join(arms))
    cli("run sweep.toml --no-report --seeds 1 --out together")
    assert [len(job.cell_slices) for job in inline.jobs] == [len(settings)]
    cli("run sweep.toml --no-report --seeds 1 --out alone --stack-size 1")
    assert_frame_equal(curves("together"), curves("alone"), rtol=2e-2, atol=1e-4)


def test_cells_have_separate_records_and_policies(cli, inline, stacks):
    line = write_sweep("algo = 'a2c'", learning_rate=[0.0, 0.01], hidden=[[4], [8]], rollout_steps=[8])
    assert cli(f"{line} --out out").status == 0
    assert [job.seeds for job in inline.jobs] == [(0, 1, 0, 1)] * 2
    assert [(len(stack.runs), stack.stack_size) for stack in stacks()] == [(2, 4)] * 4
    for stack in stacks():
        assert all(run.untrained == (stack.cell.settings["learning_rate"] == 0) for run in stack.runs)
    *_, recorded, rescored = zip(*rescore_policies(Path("out"), None, None), strict=True)
    assert rescored == recorded
    assert "with 4 left" in cli(f"{line} --out out --seeds 3").err


def test_divergence_is_isolated_to_its_cell(cli):
    assert cli(write_sweep("algo = 'a2c'\nrollout_steps = 8", learning_rate=[1e30, 1e-3])).status == 1
    assert load("results/sweep").runs.diverged.tolist() == [True, True, False, False]


@pytest.mark.parametrize("dropped", [False, True])
def test_shared_stack_resumes_unless_cell_is_dropped(cli, inline, curves, stacks, dropped):
    line = write_sweep("algo = 'a2c'\nrollout_steps = 8", gamma=[0.5, 0.9, 0.99])
    cli(f"{line} --out whole")
    poll_counter = itertools.count()
    list(worker.run_job(worker.TRAIN, inline.jobs[0], Path("out"), lambda: next(poll_counter) >= 4))
    if dropped:
        write_sweep("algo = 'a2c'\nrollout_steps = 8", gamma=[0.9, 0.99])
    assert cli(f"{line} --out out").status == 0
    finished_stacks = [stack for stack in stacks() if stack.runs[0].status == "finished"]
    assert [stack.resumed_at for stack in finished_stacks] == ([[]] * 2 if dropped else [[160]] * 3)
    expected = curves("whole").query("~label.str.contains('gamma=0.5')") if dropped else curves("whole")
    assert curves("out").value_loss.tolist() == pytest.approx(
        expected.value_loss.tolist(), rel=1e-3 * dropped
    )


def test_plain_float_setting_does_not_share_stack(cli, inline, scripted_algorithm):
    cli(write_sweep("algo = 'scripted.py'", skill=[0.1, 0.2]))
    assert [len(job.cell_slices) for job in inline.jobs] == [1, 1]


def test_finishing_one_cell_keeps_shared_checkpoint(cli, inline):
    line = write_sweep("algo = 'a2c'\nrollout_steps = 8", gamma=[0.5, 0.9])
    cli(f"{line} --out whole")
    poll_counter = itertools.count()
    list(worker.run_job(worker.TRAIN, inline.jobs[0], Path("out"), lambda: next(poll_counter) >= 4))
    cli(f"{line} --gamma 0.5 --out out")
    assert inline.jobs[0].get_files(Path("out")).checkpoint.exists()


def test_fine_tuning_overrides_config_stored_in_policy(cli):
    text = loader.find_plugin("algorithm", "dqn").source.text
    Path("mine.py").write_text(
        text.replace("        self.encoder = ", "        self.config = config\n        self.encoder = ")
    )
    line = "train mine.py cartpole --steps 96 --learning-starts 0 --seeds 1 --eval-episodes 1 --no-report"
    cli(f"{line} --out before")
    assert cli(f"{line} --init-from before --learning-rate 0 --out after").status == 0
    assert [load(name).cell_results[0].runs[0].untrained for name in ("before", "after")] == [False, True]
