import pytest
import torch
from scipy.stats import kstest

from curiobench.envs.streams import Stream, as_normal, derive_environment_keys, derive_keys


def generate_splitmix64(state):
    while True:
        z = state % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31
        state += 0x9E3779B97F4A7C15


def make_stream(seeds, purpose="test", position=0):
    return Stream(derive_keys(seeds, purpose, 1, position)[:, 0])


def test_reference_matches_published_values():
    numbers = generate_splitmix64(1234567 + 0x9E3779B97F4A7C15)
    assert [next(numbers), next(numbers)] == [6457827717110365317, 3203168211198807973]


@pytest.mark.parametrize("key", [0, 1, -1, 2**63 - 1, -(2**63), 1234567])
def test_uniform_uses_top_bits_of_splitmix64(key):
    numbers = generate_splitmix64(key)
    expected = [((next(numbers) >> 41) + 0.5) / 2**23 for _ in range(100)]
    assert Stream(torch.tensor(key)).uniform(100).tolist() == expected


def test_samples_are_uniform_or_normal():
    assert kstest(make_stream(range(4)).uniform(25_000).flatten(), "uniform").pvalue > 1e-3
    assert kstest(make_stream(range(4)).normal(25_000).flatten(), "norm").pvalue > 1e-3
    assert as_normal(torch.tensor([2.0**-24, 1 - 2.0**-24])).isfinite().all()


def test_streams_are_uncorrelated():
    streams = [make_stream([0, 1, 2]), make_stream([0], "other"), make_stream([0], position=1)]
    rows = torch.cat([stream.uniform(20_001) for stream in streams])
    rows = torch.cat([rows[:, 1:], rows[:, :-1]])
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 0.03


def test_stream_is_independent_of_stack_and_block_size():
    chunked_stream = make_stream([9, 5, 2])
    chunks = [chunked_stream.uniform(*shape)[1].flatten() for shape in [(1,), (2, 3), (), (16,)]]
    assert torch.equal(torch.cat(chunks), make_stream([5]).uniform(24)[0])


def test_evaluation_and_training_keys_are_disjoint():
    training, evaluation = (derive_environment_keys(range(50), 20, evaluation=flag) for flag in (False, True))
    assert (training % 2 == 0).all()  # simulators receive only the low bits, so those must differ
    assert (evaluation % 2 == 1).all()
    resumed = derive_environment_keys(range(50), 20, evaluation=False, position=640)
    assert (torch.cat([training, evaluation, resumed]) % 2**31).unique().numel() == 3000


def test_permutations_are_argsort_of_uniform():
    stream, reference_stream = (Stream(derive_keys([0, 1], "test", 1)[:, 0]) for _ in range(2))
    assert torch.equal(stream.permutations(3, 50), reference_stream.uniform(3, 50).argsort())
