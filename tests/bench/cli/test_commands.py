import argparse
import os
import subprocess
import sys
from pathlib import Path

import pytest

from curiobench import load
from curiobench.bench.cli.argument_parser import COMMANDS, Parser, parse_arguments
from curiobench.bench.gpus import GpuInfo


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "a command is needed"),
        ("trian", "did you mean 'train'"),
        ("train a2c", "required: ENV"),
        ("train a3c cartpole", "did you mean 'a2c'"),
        ("train missing.py cartpole", "missing.py: No such file"),
        ("train a2c Pnog", "did you mean 'Pong'"),
        ("train a2c cartpole --lerning-rate 1", "did you mean 'learning_rate'"),
        ("train a2c cartpole --seed 42", "give --seeds 42-42"),
        ("train ppo cartpole --n-steps 128", "did you mean 'rollout_steps'"),
        ("train dqn cartpole --n-steps 3", "did you mean 'n_step'"),
        ("train ppo cartpole --total-timesteps 1e5", "did you mean 'steps'"),
        ("train ppo cartpole --no-norm-adv", "did you mean 'standardize_advantages'"),
        ("train ppo cartpole --batch-size 64", "'minibatches'? It is their number, not their size."),
        ("train dqn cartpole --ent-coef 0.01", "'entropy_weight', which does not apply"),
        ("train ppo cartpole --target-kl 0.01", "no counterpart"),
        ("run quickstart --ent-coef 0.01", "did you mean 'entropy_weight'"),
        ("train a2c cartpole --envs 16", "did you mean --num-envs"),
        ("train a2c cartpole --no-reprot", "did you mean 'report'"),
        ("train a2c cartpole --=", "unrecognized"),
        ("train a2c cartpole --gamma", "gamma cannot be"),
        ("train a2c cartpole --steps 0", "steps cannot be"),
        ("train a2c cartpole --bonus rdn", "did you mean 'rnd'"),
        ("train a2c cartpole --beta 0.1", "set the reward to hybrid"),
        ("train a2c cartpole --workers 0", "workers cannot be"),
        ("train a2c cartpole --shard 0/2", "counting from 1"),
        ("train a2c cartpole --device cuda", "finds no CUDA GPU"),
        ("train a2c cartpole --seeds 1M", "limit of 100,000"),
        ("train a2c cartpole --num-envs 1e12", "lower num_envs or rollout_steps"),
        ("train a2c cartpole --sticky-actions 0.25", "is for Atari"),
        ("train a2c pong --backend tensor", "use --backend envpool"),
        ("train dqn pendulum", "needs discrete actions"),
        ("train dqn pong --steps 1e12 --buffer-size 1e12", "lower buffer_size"),
        ("train random cartpole --bonus icm", "takes no bonus"),
        ("run quikstart", "did you mean 'quickstart'"),
        ("run missing.toml", "missing.toml: No such file"),
        ("report nowhere", "nowhere is not a directory"),
        ("report . --arms a", "did you mean '--arm'"),
        ("eval nowhere", "nowhere holds no finished runs"),
        ("eval . --episodes many", "'many' is not a count"),
        ("play . --max-steps 0", "max_steps cannot be"),
        ("speed --algo a3c", "did you mean 'a2c'"),
    ],
)
def test_bad_input_prints_one_line_and_writes_nothing(cli, monkeypatch, line, message):
    monkeypatch.setattr("curiobench.bench.gpus.detect_gpus", GpuInfo)
    result = cli(line)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize("number", ["-1e2", "-100", "-.1E+3", "-1_00."])
def test_negative_values_are_parsed(cli, number):
    line = f"train a2c mountaincar --threshold {number} --dry-run"
    assert float(parse_arguments(line.split())[1]["threshold"]) == -100
    assert cli(line).status == 0


def test_output_path_that_is_a_file_is_rejected(cli):
    Path("out").touch()
    assert cli("train a2c cartpole --out out") == (2, "", "curiobench: cannot write out: File exists\n")


def test_help_and_list_skip_heavy_imports():
    lines = ["--help", "list", "train dqn --help", *(f"{name} --help" for name in COMMANDS)]
    script = f"""
import contextlib, sys
from curiobench.bench.cli.commands import main
for line in {lines}:
    with contextlib.suppress(SystemExit):
        main(line.split())
print(sorted(sys.modules.keys() & {{"torch", "envpool", "pandas", "gymnasium", "numpy"}}))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout.endswith("\n[]\n") and not process.stderr
    assert all(word in process.stdout for word in ("--updates-per-step", "--beta", "quickstart", "Pong-v5"))


@pytest.mark.parametrize("line", ["list", "run quickstart --dry-run"])
def test_broken_pipe_exits_silently(spawn, line):
    reader, writer = os.pipe()
    os.close(reader)
    command = spawn(line, stdout=writer)
    os.close(writer)
    assert (command.stderr.read(), command.wait()) == ("", 141)


def test_unencodable_label_is_escaped(spawn):
    command = spawn("train a2c cartpole --label é --dry-run", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "\\xe9" in command.stdout.read() and command.wait() == 0


@pytest.mark.parametrize("network", ["", "--recurrent"])
def test_speed_measures_each_kind_of_work(cli, network):
    small = "--seeds 2 --num-envs 4 --repeats 2 --seconds 0.02 --workers 1"
    result = cli(f"speed --backend tensor {network} {small}")
    assert result.status == 0 and Path("results/speed/report/index.html").exists()
    (record,) = load("results/speed").speed_records
    assert [row.work for row in record.rows] == ["simulator", "acting", "training"]
    assert all(len(row.repeats) == 2 and (row.seeds, row.num_envs) == (2, 4) for row in record.rows)
    assert sum(record.rows[-1].split.values()) == pytest.approx(1)


def test_parser_flags_include_groups():
    parser = Parser()
    parser.add_argument_group("group").add_argument("--feature", action=argparse.BooleanOptionalAction)
    assert parser.flags == ["-h", "--help", "--feature", "--no-feature"]
