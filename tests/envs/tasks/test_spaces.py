import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from curiobench.envs.tasks.spaces import Actions, Observations

COUNTS = st.lists(st.integers(1, 6), min_size=1, max_size=6)
INTEGER_SPACES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-3, 3)),
    COUNTS.map(lambda counts: spaces.MultiDiscrete(counts, start=[-1] * len(counts))),
    st.builds(spaces.MultiBinary, st.integers(1, 12)),
)
BOX_SPACES = st.lists(st.integers(1, 3), max_size=3).map(lambda shape: spaces.Box(-2, 5, tuple(shape)))
NESTED_SPACES = st.recursive(
    INTEGER_SPACES | BOX_SPACES,
    lambda subspaces: (
        st.lists(subspaces, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), subspaces, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


@given(NESTED_SPACES)
def test_features_match_gymnasium_flatten(space):
    import gymnasium.vector.utils as vector

    space.seed(0)
    samples = [space.sample() for _ in range(3)]
    batch = vector.concatenate(space, samples, vector.create_empty_array(space, 3))
    np.testing.assert_array_equal(Observations(space)(batch), [spaces.flatten(space, x) for x in samples])


@given(INTEGER_SPACES | COUNTS.map(lambda counts: spaces.Box(0, np.array(counts), dtype=np.int32)))
def test_actions_are_valid_and_cover_every_value(space):
    actions = Actions(space)
    continuous_actions = np.linspace(-1, 1, 50)[:, None].repeat(actions.count, 1)
    converted_actions = actions(continuous_actions if actions.continuous else np.arange(actions.count))
    assert all(space.contains(action) for action in converted_actions)
    columns = converted_actions.reshape(len(converted_actions), -1).T
    assert [len(set(column)) for column in columns] == actions.ranges[1].tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_action_bounds_whose_difference_overflows_are_refused(dtype):
    limits = np.finfo(dtype) if np.issubdtype(dtype, np.floating) else np.iinfo(dtype)
    with pytest.raises(ValueError, match="high - low must be below"):
        Actions(spaces.Box(limits.min, limits.max, (2,), dtype))


@pytest.mark.parametrize(("low", "high", "dtype"), [(2e38, 3e38, np.float32), (-6e4, 6e4, np.float16)])
def test_large_action_bounds_are_scaled_without_overflow(low, high, dtype):
    with np.errstate(over="raise"):
        actions = Actions(spaces.Box(low, high, (1,), dtype))(np.float32([[-1], [0], [1]]))
    assert actions.ravel().tolist() == pytest.approx([low, (low + high) / 2, high], rel=1e-3)
