import re

import pytest

from curiobench import load

pytestmark = pytest.mark.usefixtures("inline")


def parse_returns(result):
    return [tuple(map(float, row)) for row in re.findall(r"(-?\d+\.\d\d) +(-?\d+\.\d\d)", result.out)]


@pytest.mark.parametrize(
    "arguments",
    [
        "random cartpole",
        "random_search cartpole",
        "reinforce cartpole --no-greedy",
        "dqn cartpole --learning-starts 100 --backend tensor",
        "icm pendulum --noisy-tv 2",
        "ppo cartpole --backend gymnasium",
        "a2c cartpole --recurrent",
        "a2c breakout --num-envs 1 --frame-size 36 --action-subset 1,3 --encoder small --standardize-frames",
    ],
)
def test_eval_reproduces_recorded_returns(cli, arguments):
    cli(f"train {arguments} --steps 300 --seeds 2 --stack-size 1 --eval-episodes 3 --no-report --out out")
    recorded = load("out").runs.final_return.round(2)
    assert parse_returns(cli("eval out")) == list(zip(recorded, recorded, strict=True))


def test_eval_requires_code_flag_and_accepts_episode_count(cli, scripted_algorithm):
    cli("train scripted.py cartpole --skill 0.5 --seeds 1 --no-report --out out")
    result = cli("eval out")
    assert result.status == 2 and "--code" in result.err
    ((recorded, rescored),) = parse_returns(cli("eval out --code . --episodes 50"))
    assert recorded != rescored
