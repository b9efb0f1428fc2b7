"""Parses the command line. Flags and their help are generated from the settings dataclasses."""

import argparse
import contextlib
import dataclasses
import inspect
import re
import sys
import typing
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NoReturn

import curiobench
from curiobench.algos.settings import EPISODE_STEPS
from curiobench.bench.experiment.options import TASK_OPTIONS, Execution, Options
from curiobench.bench.experiment.settings import extract_field_docs, get_field_types
from curiobench.bench.experiment.training_spec import (
    REWARDS_MODULE,
    get_bonus_setting_names,
    get_reward_metadata,
)
from curiobench.bench.input_errors import InputError, make_unknown_name_error, match_name
from curiobench.bench.plugins import loader
from curiobench.bench.plugins.loader import Plugin
from curiobench.bench.plugins.metadata import PluginMetadata, read_metadata

COMMANDS = {
    "run": "Train every cell of a built-in suite or a TOML file, then report. Any setting may be a flag.",
    "train": "Train one algorithm on one task, then report. `train ALGO --help` lists its settings.",
    "report": "Merge results folders into one report.",
    "import": "Read the logs of Stable-Baselines3 or CleanRL into a results folder.",
    "speed": "Measure steps per second. Any setting may be given as a flag.",
    "compare": "Compare two results folders, and exit with 1 on a regression.",
    "eval": "Score saved policies again.",
    "play": "Film saved policies.",
    "check": "Check that this machine trains correctly, and exit with 1 if it does not.",
    "list": "List the algorithms, bonuses, suites and tasks.",
}


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `InputError` instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    @property
    def flags(self) -> list[str]:
        """All option strings, including those of argument groups, which argparse does not list publicly."""
        return list(self._option_string_actions)


def parse_arguments(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the command's name and the arguments given in `argv`, without defaults."""
    if not argv or argv[0].startswith("-"):
        listing = "\n".join(f"  {name:9}{summary}" for name, summary in COMMANDS.items())
        root_parser = Parser(
            "curiobench", "%(prog)s COMMAND [--help] ...", curiobench.__doc__, f"commands:\n{listing}"
        )
        root_parser.formatter_class = argparse.RawDescriptionHelpFormatter
        root_parser.add_argument("--version", action="version", version=curiobench.__version__)
        root_parser.parse_args(argv)
        root_parser.error("a command is needed")
    name, tokens = match_name("command", argv[0], COMMANDS), _join_negative_values(argv[1:])
    parser = Parser(
        f"curiobench {name}",
        description=COMMANDS[name],
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    _add_arguments(name, parser, tokens)

    flags = (token.partition("=")[0] for token in tokens if re.match(r"--\w", token))
    for flag in dict.fromkeys(flag for flag in flags if flag not in parser.flags):
        if name not in ("run", "train", "speed"):
            raise make_unknown_name_error("flag", flag, parser.flags)
        if flag[2:] in {"run": ("experiment",), "train": ("algo", "env", "envs")}.get(name, ()):
            hint = ": did you mean --num-envs?" * (flag == "--envs")
            parser.error(f"{flag} is not a flag of {name}{hint}")
        # Assume a setting of an algorithm or bonus, which is validated when the cells are resolved.
        if flag.replace("_", "-").startswith("--no-"):
            parser.add_argument(
                flag, dest=flag[5:].replace("-", "_"), action="store_false", help=argparse.SUPPRESS
            )
        elif flag.replace("_", "-") == "--env-kwargs":
            parser.add_argument(flag, action="append", help=argparse.SUPPRESS)
        else:
            parser.add_argument(flag, nargs="?", const=True, help=argparse.SUPPRESS)
    arguments = vars(parser.parse_intermixed_args(tokens))
    return name, {key: ",".join(value) if key == "env_kwargs" else value for key, value in arguments.items()}


def _join_negative_values(tokens: Sequence[str]) -> list[str]:
    """Rewrite `--flag -1e2` as `--flag=-1e2`, since argparse would parse such a value as a flag."""
    joined_tokens: list[str] = []
    for token in tokens:
        if joined_tokens and re.fullmatch(r"--\w[\w-]*", joined_tokens[-1]) and re.match(r"-\.?\d", token):
            joined_tokens[-1] += f"={token}"
        else:
            joined_tokens.append(token)
    return joined_tokens


def _add_arguments(name: str, parser: Parser, tokens: Sequence[str]) -> None:
    """Add the arguments of the command `name` to `parser`."""
    add_argument = parser.add_argument
    if name == "run":
        add_argument("experiment", metavar="SUITE|FILE.toml")
    if name == "train":
        add_argument("algo", metavar="ALGO", help=f"{', '.join(loader.ALGORITHMS)}, or a .py file")
        add_argument("env", metavar="ENV", help="such as CartPole-v1 or Pong-v5")
    if name in ("run", "train"):
        add_argument("--out", metavar="DIR", help="The results folder (results/NAME).")
        add_argument("--seeds", help="10 is seeds 0 to 9; 100-109 and 3,7 name them (8, or the file's).")
        _add_config_flags(parser, "the cell", Options)
        _add_config_flags(parser, "the task", *TASK_OPTIONS)
        _add_config_flags(parser, "how it runs", Execution)
    if name == "train" and {"-h", "--help"} & set(tokens):
        with contextlib.suppress(InputError):
            _add_algorithm_flags(parser, tokens)
    if name == "speed":
        from curiobench.bench.speed.matrix import Matrix

        add_argument("--out", metavar="DIR", help="The results folder (results/speed).")
        add_argument("--no-report", dest="report", action="store_false", help="Do not write the report.")
        _add_config_flags(parser, "what to measure; lists are written a,b", Matrix)
    if name == "report":
        add_argument("results_directories", metavar="DIR", nargs="+")
        add_argument("--out", metavar="DIR", help="Write the report under this folder (the first DIR).")
        add_argument(
            "--arm", dest="arms", metavar="LABEL", action="append", help="Keep this arm; may be repeated."
        )
        add_argument(
            "--env", dest="envs", metavar="ENV", action="append", help="Keep this task; may be repeated."
        )
        add_argument(
            "--all", action="store_true", help="Include cells of earlier code, and those no longer asked for."
        )
        add_argument("--benchmarks", metavar="FILE.json", help="Include pytest-benchmark's results.")
        add_argument(
            "--figure-width",
            metavar="WIDTH",
            help="column (3.25 inches), page (6.75, the default) or inches.",
        )
        add_argument(
            "--math",
            action="store_true",
            help=r"Set $\lambda$ in a label as mathematics, in figures and LaTeX.",
        )
    if name == "import":
        add_argument(
            "logs", metavar="LOGS", type=Path, nargs="+", help="Each folder of logs in or below it is a run."
        )
        add_argument("--label", metavar="NAME", required=True, help="What reports call these runs.")
        add_argument("--env", metavar="ENV", required=True, help="Their task, as `train` names it.")
        add_argument("--out", metavar="DIR", type=Path, required=True, help="The results folder.")
        add_argument("--steps", help="The budget of each run (the logged one, or else the longest run).")
        add_argument(
            "--monitor-files",
            choices=["envs", "runs"],
            help="Whether a directory's monitor files are one run's environments, or separate runs (inferred).",
        )
        add_argument(
            "--frames-per-step",
            metavar="N",
            type=int,
            help="The divisor of logged episode lengths (4 for ALE's Atari ids, otherwise 1).",
        )
        add_argument("--backend", help="The simulator, if `train` is given one.")
        add_argument("--env-kwargs", action="append", help="Arguments for the environment, as in `train`.")
        add_argument("--threshold", help="The mean return that counts as solved, in place of the task's own.")
        _add_config_flags(parser, "the task", *TASK_OPTIONS)
    if name == "compare":
        add_argument("base", metavar="BASE", type=Path)
        add_argument("new", metavar="NEW", type=Path)
        add_argument("--out", metavar="DIR", type=Path, help="Where compare.md and compare.json go (NEW).")
        add_argument(
            "--tolerance", type=float, help="The loss in return or sample efficiency to let pass, as a share."
        )
        add_argument("--speed-tolerance", type=float, help="The loss in speed to let pass, as a share.")
        add_argument("--strict", action="store_true", help="Fail also if a gate had to be skipped.")
    if name in ("eval", "play"):
        add_argument("results_directory", metavar="DIR", type=Path)
        add_argument(
            "--device",
            choices=("auto", "cpu", "cuda"),
            help="With auto, that of training if there is one here.",
        )
        add_argument(
            "--code",
            metavar="DIR",
            type=Path,
            help="The folder of your own algorithm or environment, which is run.",
        )
    if name == "list":
        add_argument(
            "filter", metavar="TEXT", nargs="?", help="List every task whose id or family contains this."
        )
    if name == "eval":
        add_argument("--episodes", help="Episodes for each seed (as many as in the results).")
    if name == "play":
        add_argument("--out", metavar="DIR", type=Path, help="Where the videos go (DIR/films).")
        add_argument("--seed", type=int, help="The seed to record (each cell's median).")
        add_argument("--format", dest="video_format", choices=("gif", "mp4"), help="The kind of file (gif).")
        add_argument("--max-steps", help="The longest video, in steps (1000).")


def _add_algorithm_flags(parser: Parser, tokens: Sequence[str]) -> None:
    """Add the settings of the algorithm in `tokens`, and of its reward and bonus, for `train ALGO --help`."""
    algorithm = loader.find_plugin("algorithm", tokens[0])
    learner_metadata = _read_metadata_and_warn(algorithm)
    title = f"{algorithm.name} (presets may change these defaults)"
    _add_config_flags(parser, title, learner_metadata.config, plugin=algorithm)
    if learner_metadata.takes_bonus:
        bonus = loader.find_plugin("bonus", dict(pairwise(tokens)).get("--bonus", "icm"))
        names = get_bonus_setting_names(_read_metadata_and_warn(bonus), learner_metadata)
        _add_config_flags(
            parser,
            "the reward",
            get_reward_metadata().config,
            plugin=loader.get_builtin_plugin(REWARDS_MODULE, REWARDS_MODULE),
        )
        _add_config_flags(
            parser, f"the bonus {bonus.name}", read_metadata(bonus).config, plugin=bonus, flag_names=names
        )


def _read_metadata_and_warn(plugin: Plugin) -> PluginMetadata:
    """Return the metadata of `plugin`, printing its import error, if any, to stderr."""
    if error := read_metadata(plugin).error:
        print(error, file=sys.stderr)
    return read_metadata(plugin)


def _add_config_flags(
    parser: Parser,
    title: str,
    *configs: type,
    plugin: Plugin | None = None,
    flag_names: Mapping[str, str] = {},
) -> None:
    """Add a group `title` with a flag for each field of the dataclasses `configs`.

    Help comes from the fields' docstrings, in the source of `plugin` if given. `flag_names` renames fields.
    """
    docs: dict[str, str] = {}
    for config_class in (config_class for config in configs for config_class in config.__mro__[:-1]):
        # A base class from another module is not in the plugin's source.
        is_plugin_class = plugin and config_class.__module__ == configs[0].__module__
        source = (
            plugin.source.text
            if plugin and is_plugin_class
            else inspect.getsource(sys.modules[config_class.__module__])
        )
        docs |= extract_field_docs(source, config_class.__name__)
    fields = {
        field.name: (field, get_field_types(config))
        for config in configs
        for field in dataclasses.fields(config)
    }
    group = parser.add_argument_group(title)
    for field, types in fields.values():
        name, default, field_type = flag_names.get(field.name, field.name), field.default, types[field.name]
        default_text = ",".join(map(str, default)) if isinstance(default, tuple) else default
        hide_default = (
            default_text in (None, "")
            or name == "steps"
            or EPISODE_STEPS in getattr(field_type, "__metadata__", ())
        )
        help_text = (docs.get(field.name, "") + ("" if hide_default else f" [{default_text}]")).replace(
            "%", "%%"
        )
        field_type = (
            typing.get_args(field_type)[0] if typing.get_origin(field_type) is Annotated else field_type
        )
        flag = f"--{name.replace('_', '-')}"
        if field_type is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=help_text)
        else:
            choices = [choice for choice in typing.get_args(field_type) if isinstance(choice, str)]
            action = "append" if name == "env_kwargs" else "store"
            group.add_argument(flag, action=action, metavar="|".join(choices) or "X", help=help_text)
