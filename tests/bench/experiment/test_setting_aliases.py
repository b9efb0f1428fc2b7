import pytest

from curiobench.bench.experiment import setting_aliases
from curiobench.bench.experiment.expansion import expand_experiment
from curiobench.bench.experiment.options import Execution
from curiobench.bench.experiment.settings import get_field_types
from curiobench.bench.input_errors import InputError

ARM = {"algo": "ppo", "envs": "cartpole"}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"arm": [ARM], "num_steps": 128}, "'num_steps': did you mean 'rollout_steps'"),
        ({"arm": [ARM | {"vf-coef": 0.5}]}, "'vf_coef': did you mean 'value_weight'"),
        ({"arm": [ARM | {"sweep": {"clip_range": [0.1, 0.2]}}]}, "'clip_range': did you mean 'clip'"),
        ({"arm": [ARM], "search": {"ranges": {"ent_coef": [0, 0.1]}}}, "did you mean 'entropy_weight'"),
        ({"arm": [ARM | {"seed": 42}]}, r"seeds = \[42\]"),
    ],
)
def test_alias_error_suggests_setting(table, message):
    with pytest.raises(InputError, match=message):
        expand_experiment("test", table, {})


@pytest.mark.parametrize("seeds", ["42-42", [42]])
def test_single_seed_hint_is_valid(seeds):
    assert expand_experiment("test", {"arm": [ARM | {"seeds": seeds}]}, {}).items[0].entry.seeds == [42]


def test_every_alias_target_is_a_setting():
    arms = [ARM | {"algo": algo} for algo in ("ppo", "a2c", "dqn", "reinforce")]
    items = expand_experiment("test", {"arm": arms}, {}).items
    known_names = {name for item in items for name in item.training_spec.accepted_settings}
    alias_targets = {setting for _, setting, _ in setting_aliases._ALIASES}
    assert alias_targets - known_names - {*get_field_types(Execution)} == {"label", "out"}
