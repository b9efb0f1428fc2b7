"""Records videos of saved policies."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from curiobench.bench.input_errors import InputError
from curiobench.bench.training.evaluation import (
    FINAL_POSITION,
    copy_for_evaluation,
    make_evaluation_envs,
    run_first_episodes,
)
from curiobench.bench.training.policies import (
    format_arm_name,
    list_finished_entries,
    load_training_spec,
    restore_agent,
    switch_to_envpool,
)
from curiobench.reports.data import storage
from curiobench.reports.data.labels import format_seeds

VIDEO_WIDTH = 320


def record_videos(
    results_directory: Path,
    output_directory: Path,
    seed: int | None,
    video_format: str,
    max_steps: int,
    code_directory: Path | None,
    device: str,
) -> Iterator[str]:
    """Record one evaluation episode of each cell, yielding a line with each video's path.

    If `seed` is None, each cell's seed with the median final return is used.
    """
    write_video = _write_gif if video_format == "gif" else _make_mp4_writer()
    # The default `output_directory` is inside the results directory.
    root = results_directory if output_directory.parent == results_directory else output_directory
    storage.check_inside(output_directory, root)
    entries = list_finished_entries(results_directory)
    for entry, recorded_returns in entries:
        if seed is not None and seed not in recorded_returns:
            raise InputError(
                f"{entry.cell.id} has no finished seed {seed}, only {format_seeds(recorded_returns)}"
            )
    for entry, recorded_returns in entries:
        ranked_seeds = sorted(recorded_returns, key=recorded_returns.__getitem__)
        video_seed = ranked_seeds[(len(ranked_seeds) - 1) // 2] if seed is None else seed
        training_spec = load_training_spec(results_directory, entry.cell, code_directory)
        cell = training_spec.cell
        if training_spec.task.backends == ("tensor",):
            raise InputError(f"{cell.env} has no renderer, so it cannot be recorded")
        rendering_spec = switch_to_envpool(training_spec)
        with restore_agent(results_directory, rendering_spec, [video_seed], device) as (job, agent):
            envs, noise = make_evaluation_envs(job, [(FINAL_POSITION, 0)], range(1), render=True)
            frames = [_render_frame(envs.simulator)]
            policy = copy_for_evaluation(agent.policy, agent.take_snapshot(), agent.is_single_seed)
            for returns in run_first_episodes(policy, envs, noise):  # noqa: B007
                if len(frames) >= max_steps:
                    break
                frames.append(_render_frame(envs.simulator))
        path = output_directory / f"{Path(cell.id).name}-seed-{video_seed}.{video_format}"
        # After the last step the simulator already shows the next episode.
        write_video(path, frames[:-1] or frames, job.training_spec.task.frames_per_second)
        arm_name = format_arm_name(entry, training_spec)
        yield f"{arm_name} on {cell.env}, seed {video_seed}, return {float(returns):g} in the film: {path}"


def _render_frame(simulator: Any) -> Image.Image:
    """Return the current frame of `simulator`, resized to `VIDEO_WIDTH`."""
    try:
        pixels = simulator.render()
    except RuntimeError as error:  # as from EnvPool's toy text
        raise InputError(f"the environment cannot be recorded: {error}") from None
    if np.ndim(pixels) != 3:
        raise InputError("the environment's render() returned no image: give it the render mode rgb_array")
    image = Image.fromarray(pixels)
    height = round(image.height * VIDEO_WIDTH / image.width / 2) * 2  # video codecs need even dimensions
    return image.resize((VIDEO_WIDTH, height), Image.Resampling.BOX)


def _write_gif(path: Path, frames: list[Image.Image], frame_rate: int) -> None:
    first_frame, *other_frames = (frame.quantize(64, Image.Quantize.FASTOCTREE) for frame in frames)
    with storage.open_atomically(path) as file:
        first_frame.save(
            file, "GIF", save_all=True, append_images=other_frames, duration=1000 // frame_rate, loop=0
        )


def _make_mp4_writer() -> Callable[[Path, list[Image.Image], int], None]:
    """Return a function that writes frames to an MP4 file, or raise `InputError` if FFmpeg is missing."""
    try:
        import imageio.v3
        import imageio_ffmpeg  # noqa: F401
    except ImportError:
        raise InputError(
            "MP4 needs FFmpeg: install curiobench with its `video` extra, or use --format gif"
        ) from None

    def write_video(path: Path, frames: list[Image.Image], frame_rate: int) -> None:
        data = imageio.v3.imwrite(
            "<bytes>", np.array(frames), extension=".mp4", fps=frame_rate, macro_block_size=2
        )
        with storage.open_atomically(path) as file:
            file.write(data)

    return write_video
