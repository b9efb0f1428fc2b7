"""Runs a job from a clean Python state, and again if tracing or compiling fails."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from curiobench.algos.runtime.aot_function import RestartRequiredError
from curiobench.algos.runtime.closure_tracing import BuildError
from curiobench.algos.runtime.torch_internals import is_compiler_error
from curiobench.bench.experiment.identity import use_recorded_code
from curiobench.bench.training.jobs import Job, Progress
from curiobench.envs.tasks.global_rng import IsolatedRng, preserve_global_rng

MAX_ATTEMPT_COUNT = 8  # each function that cannot be traced needs at most one more, if the cache is writable


@contextlib.contextmanager
def isolate_job(job: Job) -> Iterator[None]:
    """Within the context, a user's modules are imported anew and the global generators start from the job's seed."""
    with use_recorded_code(job.training_spec), preserve_global_rng(), IsolatedRng(job.seeds[0], purpose=2):
        yield


def run_attempts(job: Job, run: Callable[[Job], Iterator[Progress]]) -> Iterator[Progress]:
    """Yield from `run(job)`, restarting after a failed trace. If `job.compile` is "try", fall back to eager."""
    for attempt_count in itertools.count(1):
        try:
            with isolate_job(job):
                yield from run(job)
            return
        except RestartRequiredError as error:
            if attempt_count < MAX_ATTEMPT_COUNT:
                continue
            cause = str(error)
        except Exception as error:
            if job.compile != "try" or not (isinstance(error, BuildError) or is_compiler_error(error)):
                raise
            cause = str(error).strip().partition("\n")[0]
        yield Progress(0, note=f"cannot compile, so running eagerly: {cause}")
        job = replace(job, compile="off")
