"""Adds the inputs that user code read in a worker to that code's identity in later commands.

These inputs are known only once the code has run, so each stack's record lists them with their digests. If one has
changed, the code gets a new digest that is derived from the change, and its cells get new ids.
"""

import contextlib
import functools
import glob
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from curiobench.bench.experiment.experiment_spec import ExperimentItem
from curiobench.bench.experiment.identity import attach_code
from curiobench.bench.plugins.input_tracing import InputTracer, hash_input, hash_variables, trace_inputs
from curiobench.bench.plugins.user_code import UserCode
from curiobench.reports.data import records, storage
from curiobench.reports.data.records import Input


@contextlib.contextmanager
def trace_user_code(codes: Sequence[UserCode], variable_digests: Mapping[str, str]) -> Iterator[InputTracer]:
    """Yield a tracer of the inputs that `codes` read.

    Without user code the tracer is inactive, since an audit hook slows the whole process.
    """
    if source_paths := {path for code in codes for path in code.source_paths}:
        with trace_inputs(source_paths, variable_digests) as tracer:
            yield tracer
    else:
        yield InputTracer((), {})


def list_inputs(tracer: InputTracer, codes: Sequence[UserCode]) -> list[Input]:
    """Return `tracer`'s reads as `Input` records. A read by an unknown source file counts for all of `codes`."""
    inputs = []
    for read, digest in tracer.get_digests().items():
        readers = [code for code in codes if read.reader in code.source_paths]
        for code in readers or [code for code in codes if code.source_paths]:
            name, base = read.name, None
            for index, directory in enumerate(code.search_paths if read.kind != "variable" else ()):
                # The project may be moved or copied with its results.
                if read.name.startswith(directory + os.sep):
                    name, base = read.name.removeprefix(directory + os.sep), index
                    break
            inputs.append(Input(code=code.digest, kind=read.kind, name=name, base=base, digest=digest))
    return inputs


class InputHistory:
    """The recorded inputs of the runs in `results_directory`. Each is hashed once, so one command is consistent."""

    def __init__(self, results_directory: Path) -> None:
        self.results_directory = results_directory
        self.hash_input = functools.cache(functools.partial(hash_input, variable_digests=hash_variables()))

    @functools.cached_property
    def inputs_by_code(self) -> dict[str, set[Input]]:
        inputs: dict[str, set[Input]] = defaultdict(set)
        for path in self.results_directory.glob("cells/*/[!.]*.json"):
            # A damaged record is reported when its own cell is planned.
            with contextlib.suppress(records.ResultError):
                for recorded in storage.read_record(path, records.StackRecord).inputs:
                    inputs[recorded.code].add(recorded)
        return inputs

    def update_item(self, item: ExperimentItem) -> ExperimentItem:
        """Return `item` with the cell that matches the current inputs."""
        training_spec = item.training_spec
        if all(self.update_code(code) is code for code in training_spec.user_code):
            return item
        training_spec = attach_code(training_spec, training_spec.user_code[0], self.update_code)
        return replace(
            item,
            entry=msgspec.structs.replace(item.entry, cell=training_spec.cell),
            training_spec=training_spec,
        )

    def update_code(self, code: UserCode) -> UserCode:
        """Return `code` with the digests of its changed inputs appended to `data`.

        This repeats until no record contradicts the digest, since changed inputs may lead the code to read others.
        """
        while code.source_paths and (changes := self._find_changes(code)):
            code = replace(code, data=(*code.data, *sorted(changes)))
        return code

    def _find_changes(self, code: UserCode) -> set[str]:
        """Return the kind, name and current digest of each recorded input of `code` that has changed."""
        changes = set()
        for recorded in self.inputs_by_code.get(code.digest, ()):
            directory = next(
                (path for index, path in enumerate(code.search_paths) if index == recorded.base), ""
            )
            prefix = glob.escape(directory) if recorded.kind == "listing" else directory
            current_digest = self.hash_input(recorded.kind, os.path.join(prefix, recorded.name))  # noqa: PTH118
            if current_digest != recorded.digest:
                changes.add(f"{recorded.kind} {recorded.name} {current_digest}")
        return changes
