from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

from curiobench import load

pytestmark = pytest.mark.usefixtures("inline")


@pytest.mark.parametrize("arguments", ["cartpole", "mountaincar --backend tensor", "doorkey-5x5", "breakout"])
def test_play_records_each_family(cli, arguments):
    cli(f"train random {arguments} --steps 16 --num-envs 1 --seeds 1 --eval-episodes 1 --no-report --out out")
    assert cli("play out --max-steps 30").status == 0
    (path,) = Path("out/films").iterdir()
    with Image.open(path) as video:
        frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(video)]
    assert frames[0].std() > 5 and (frames[0] != frames[-1]).any()


def test_play_records_median_or_requested_seed(cli):
    imageio = pytest.importorskip("imageio.v3")
    pytest.importorskip("imageio_ffmpeg")
    cli("train random cartpole --steps 16 --seeds 3 --no-report --out out")
    median_seed = load("out").runs.sort_values("final_return").seed.iloc[1]
    result = cli("play out --format mp4")
    (path,) = Path("out/films").glob(f"*-seed-{median_seed}.mp4")
    # Each step has one frame and a reward of 1.
    assert f"return {len(imageio.imread(path))} in the film" in result.out
    assert "seed 2" in cli("play out --seed 2").out
    assert "no finished seed 3, only 0-2" in cli("play out --seed 3").err
