"""Builds the programs that a job needs and the cache lacks, in parallel processes.

Each process runs the job on a temporary stack, and compiles the functions that no other process has started to
compile. Run as a module, this file is a helper process that does so on a core without a worker.
"""

import contextlib
import gc
import pickle
import subprocess
import sys
import time

import torch

from curiobench.bench import machine
from curiobench.bench.training.agent import Agent
from curiobench.bench.training.compile_cache import get_program_prefix
from curiobench.bench.training.job_attempts import isolate_job
from curiobench.bench.training.jobs import Job

COMPILER_BYTES = 2**30
MAX_HELPER_COUNT = 2  # no algorithm has more than three functions
IDLE_TIMEOUT_SECONDS = 5.0  # a function may never be called, and one that is called later compiles then


def build_programs(job: Job) -> None:
    """Compile the programs of `job` into the cache, unless they are there or it is not compiled ahead of time."""
    program_prefix = get_program_prefix(job)
    if program_prefix is None or (marker_path := program_prefix.with_suffix(".built")).exists():
        return
    command = [sys.executable, "-P", "-m", __name__]
    max_helpers_in_memory = machine.get_free_memory() // (job.memory + COMPILER_BYTES) - 1
    helpers = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
        for _ in range(min(job.threads - 1, MAX_HELPER_COUNT, max_helpers_in_memory))
    ]
    for helper in helpers:
        assert helper.stdin is not None
        # A program that a helper fails to build is built on first use.
        with contextlib.suppress(OSError), helper.stdin:
            pickle.dump(job, helper.stdin)
    try:
        _precompile_job(job)
    finally:
        for helper in helpers:
            helper.wait()
    marker_path.touch()


def _precompile_job(job: Job) -> None:
    """Run updates of `job` on a temporary stack until each of its functions has been called and so compiled."""
    # The job must not see what this does to the globals of a user's modules, or to the global generators.
    with isolate_job(job):
        agent = Agent(job, precompile_only=True)
        stack, compiler = agent.stack, agent.stack.compiler
        call_count, deadline = 0, time.monotonic() + IDLE_TIMEOUT_SECONDS
        gc.disable()  # the compiler allocates many objects and little garbage
        try:
            for _ in agent.iterate_updates():
                if compiler.warmup_calls_made > call_count:
                    call_count, deadline = compiler.warmup_calls_made, time.monotonic() + IDLE_TIMEOUT_SECONDS
                if (
                    not compiler.warmup_calls_left
                    or stack.steps >= stack.budget
                    or time.monotonic() > deadline
                ):
                    break
        finally:
            gc.enable()


if __name__ == "__main__":
    torch.set_num_threads(1)
    _precompile_job(pickle.load(sys.stdin.buffer))
