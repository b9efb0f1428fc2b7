import itertools
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.experiment.expansion import expand_experiment, read_experiment
from curiobench.bench.experiment.toml_files import list_suites
from curiobench.bench.input_errors import InputError

EXPERIMENT_TOML = """envs = ["CartPole-v1"]
steps = "2k"
[[arm]]
label = "Curiosité"
algo = "a2c"
"""


def expand_entries(*arms, flags=None, **shared):
    table = {"envs": ["CartPole-v1"], "arm": list(arms), **shared}
    return [item.entry for item in expand_experiment("test", table, flags or {}).items]


def expand_rewards(*arms, **options):
    return [(entry.cell.reward, entry.cell.bonus) for entry in expand_entries(*arms, **options)]


def draw_sublists(values):
    return st.lists(st.sampled_from(values), min_size=1, max_size=3, unique=True)


@settings(max_examples=30)
@given(
    envs=draw_sublists(["CartPole-v1", "Acrobot-v1", "Pong-v5"]),
    algos=draw_sublists(["a2c", "dqn", "ppo"]),
    gammas=draw_sublists([0.0, 0.9, 0.99]),
    weights=draw_sublists([0.1, 1.0, 2.0]),
)
def test_expansion_is_cartesian_product_with_order_independent_ids(envs, algos, gammas, weights):
    def expand_cell_ids(step):
        sweep = dict([("gamma", gammas[::step]), ("bonus_weight", weights[::step])][::step])
        arms = ({"algo": algo, "reward": "hybrid", "sweep": sweep} for algo in algos[::step])
        return {
            (
                entry.cell.algo,
                entry.cell.env,
                entry.cell.settings["gamma"],
                entry.cell.settings["bonus_weight"],
            ): entry.cell.id
            for entry in expand_entries(*arms, envs=envs[::step])
        }

    cells = expand_cell_ids(1)
    assert list(cells) == list(itertools.product(algos, envs, gammas, weights))
    assert len(set(cells.values())) == len(cells)
    assert expand_cell_ids(-1) == cells


def test_steps_per_task():
    arm, shared = {"algo": "ppo"}, dict(envs=["CartPole-v1", "Acrobot-v1"], steps={"Acrobot-v1": "3k"})
    assert [entry.cell.steps for entry in expand_entries(arm, **shared)] == [50_000, 3000]
    assert [entry.cell.steps for entry in expand_entries(arm, **shared, flags={"steps": 999})] == [999, 999]
    with pytest.raises(InputError, match="did you mean 'Acrobot-v1'"):
        expand_entries(arm, **shared | dict(steps={"Acrobot-v2": "3k"}))


def test_setting_precedence():
    Path("custom.py").write_text(
        "from dataclasses import make_dataclass\n"
        "Config = make_dataclass('Config', [(name, int, 0) for name in 'abcdef'], slots=True)\n"
        "PRESETS = {'classic': dict.fromkeys('bcdef', 1), 'CartPole-v1': dict.fromkeys('cdef', 2)}\n"
        "Policy = train = None\n"
    )
    (entry,) = expand_entries({"algo": "custom.py", "e": 4, "f": 4}, d=3, e=3, f=3, flags={"f": "5"})
    assert entry.cell.settings == dict(zip("abcdef", range(6), strict=True))


def test_cell_id_ignores_spelling():
    def get_cell_id(algo="a2c", env="CartPole-v1", **overrides):
        return resolve_cell(algo, env, {"steps": 1000, "hidden": [8, 8], "gamma": 1} | overrides).cell.id

    assert get_cell_id() == get_cell_id("A2C", "cartpole", steps="1k", hidden="8,8", gamma="1.0", threshold=3)
    assert get_cell_id("icm") == get_cell_id(reward="hybrid") == get_cell_id(bonus="icm")
    variants = [
        {"steps": 999},
        {"backend": "tensor"},
        {"noisy_tv": 1},
        {"bonus": "icm"},
        {"bonus": "shuffled"},
    ]
    assert len({get_cell_id(), *(get_cell_id(**overrides) for overrides in variants)}) == 6


@pytest.mark.parametrize("bonus_option", [{"bonus": "rnd"}, {"flags": {"bonus": "rnd"}}])
def test_shared_bonus_applies_to_requesting_arms(bonus_option):
    arms = [{}, {"reward": "intrinsic"}, {"algo": "icm"}, {"bonus": "shuffled"}]
    expected = [("extrinsic", None), ("intrinsic", "rnd"), ("hybrid", "rnd"), ("hybrid", "shuffled")]
    assert expand_rewards(*arms, algo="a2c", **bonus_option) == expected


@pytest.mark.parametrize("bonus_option", [{"bonus": "rnd"}, {"flags": {"bonus": "rnd"}}])
def test_unrequested_shared_bonus_applies_to_all_compatible_arms(bonus_option):
    arms = [{"algo": "a2c", "reward": "extrinsic"}, {"algo": "a2c"}, {"algo": "dqn"}, {"algo": "random"}]
    expected = [("extrinsic", None), ("hybrid", "rnd"), ("hybrid", "rnd"), ("extrinsic", None)]
    assert expand_rewards(*arms, **bonus_option) == expected


def test_ineffective_swept_values_are_deduplicated():
    sweep = {"reward": ["extrinsic", "hybrid"], "bonus_weight": [1, 2]}
    assert [entry.swept for entry in expand_entries({"algo": "a2c", "sweep": sweep})] == [
        {"reward": "extrinsic"},
        {"reward": "hybrid", "bonus_weight": 1},
        {"reward": "hybrid", "bonus_weight": 2},
    ]


def test_sweep_over_algorithm_and_its_alias():
    assert expand_rewards({"sweep": {"algo": ["a2c", "icm"]}}) == [("extrinsic", None), ("hybrid", "icm")]


def test_select_seeds_follow_tuning_seeds():
    table = {"envs": "cartpole", "seeds": "3-4", "arm": [{"algo": "a2c"}]}
    assert expand_experiment("test", table | {"select": {}}, {}).select.seeds == [5, 6]
    assert expand_experiment("test", table | {"select": {"seeds": 3}}, {}).select.seeds == [5, 6, 7]


def test_bom_and_crlf_are_accepted():
    Path("clean.toml").write_text(EXPERIMENT_TOML, encoding="utf-8")
    Path("my études.TOML").write_text(EXPERIMENT_TOML, encoding="utf-8-sig", newline="\r\n")
    assert read_experiment("my études.TOML", {}).items == read_experiment("clean.toml", {}).items


def test_file_and_flag_paths_use_their_base_directories(scripted_algorithm):
    Path("subdirectory").mkdir()
    Path("subdirectory/test.toml").write_text(
        EXPERIMENT_TOML.replace("a2c", "../scripted.py"), encoding="utf-8"
    )
    (from_file,) = read_experiment("subdirectory/test.toml", {}).items
    (from_flag,) = read_experiment(
        "subdirectory/test.toml", {"algo": "scripted.py", "init_from": "subdirectory"}
    ).items
    assert from_file.entry.cell == from_flag.entry.cell
    assert from_flag.init_from == str(Path("subdirectory").absolute())


def test_extends_overrides_only_given_keys():
    base_entries = [item.entry for item in read_experiment("ci", {}).items]
    Path("extended.toml").write_text('extends = "ci"\nseeds = 3')
    extended_entries = [item.entry for item in read_experiment("extended.toml", {}).items]
    assert [(entry.arm, entry.cell, entry.seeds) for entry in extended_entries] == [
        (entry.arm, entry.cell, [0, 1, 2]) for entry in base_entries
    ]
    assert [
        entry.arm for entry in expand_entries({"algo": "dqn"}, extends="pacman-curiosity", envs="pong")
    ] == ["dqn"]


def test_atari_preprocessing_changes_cell_but_not_protocol():
    arms = [{}, {"frame_size": 64}, {"preprocessing": "difference"}, {"action_subset": "0,2,3"}]
    cells = [entry.cell for entry in expand_entries(*arms, algo="a2c", envs="pong")]
    assert len({cell.id for cell in cells}) == 4
    assert all(cell.protocol == cells[0].protocol for cell in cells)


@pytest.mark.parametrize("name", list_suites())
def test_builtin_suites_expand(name):
    assert read_experiment(name, {}).items


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EXPERIMENT_TOML + "lerning_rate = 0.1", "'lerning_rate': did you mean 'learning_rate'"),
        ("seed = 3\n" + EXPERIMENT_TOML, "'seed': for one seed, such as 42, give --seeds 42-42"),
        ("workers = 2\n" + EXPERIMENT_TOML, "give it as --workers"),
        (EXPERIMENT_TOML + "gamma = 1.5", "gamma cannot be 1.5"),
        (EXPERIMENT_TOML + "gamma = nan", "gamma cannot be nan"),
        (EXPERIMENT_TOML + "gamma = [0.9]", r"gamma cannot be \[0.9\]"),
        (EXPERIMENT_TOML + 'gamma = "0,9"', "gamma: '0,9' is not a number"),
        (EXPERIMENT_TOML + "num_envs = true", "num_envs cannot be True"),
        (EXPERIMENT_TOML + "steps = 0", "steps cannot be 0"),
        (EXPERIMENT_TOML + "seeds = 0", "seeds: 0"),
        (EXPERIMENT_TOML + 'reward = "hybird"', "did you mean 'hybrid'"),
        (EXPERIMENT_TOML + "bonus_weight = 2", "bonus_weight belongs to a bonus"),
        ("bonus_weight = 2\n" + EXPERIMENT_TOML, "bonus_weight belongs to a bonus"),
        (EXPERIMENT_TOML + "sweep = { gamma = 0.9 }", "sweep must give a list"),
        (EXPERIMENT_TOML + "gamma = 0.9\nsweep = { gamma = [0.9] }", "gamma is both set and swept"),
        (EXPERIMENT_TOML + '[[arm]]\nalgo = "dqn"\nlabel = "Curiosité"', "both called"),
        (EXPERIMENT_TOML + '[[arm]]\nalgo = "dqn"\nlabel = "a\\u001b[2J"', "one line of text"),
        (EXPERIMENT_TOML + '[[arm]]\nalgo = "dqn"\nenvs = "pendulum"', "arm 2: dqn needs discrete actions"),
        (EXPERIMENT_TOML + "[select]\nseeds = '0-3'", "must be fresh"),
        (EXPERIMENT_TOML + "envs = 'pong'\n[select]\nmetric = 'steps_to_threshold'", "needs a threshold"),
        (
            EXPERIMENT_TOML + f"sweep = {{ num_envs = {[*range(999)]}, rollout_steps = {[*range(999)]} }}",
            "998,001 cells",
        ),
        ("extends = 'clasic'\n" + EXPERIMENT_TOML, "did you mean 'classic'"),
        ("extends = 'pure-curiosity'\nseeds = 8", "seeds would change nothing"),
        (EXPERIMENT_TOML + "extends = 'ci'", "belongs at the top"),
        (EXPERIMENT_TOML + "frame_size = 64", "frame_size is for Atari"),
        (EXPERIMENT_TOML + "envs = 'pong'\nframe_size = 20", "frame_size cannot be 20"),
        (EXPERIMENT_TOML + "envs = 'pong'\naction_subset = [0, 6]", "different actions of Pong-v5's 6"),
        (EXPERIMENT_TOML + "envs = 'pong'\naction_subset = [2, 2]", "different actions"),
        (EXPERIMENT_TOML + "envs = 'pong'\naction_subset = 3", "two or more"),
        (EXPERIMENT_TOML + "envs = 'breakout'\npreprocessing = 'difference'", "not for Breakout-v5"),
        (
            EXPERIMENT_TOML + "envs = 'pong'\npreprocessing = 'difference'\nframe_size = 64",
            "needs preprocessing 'stack'",
        ),
        (EXPERIMENT_TOML + "algo = ", "line 6|end of document"),
        ("", r"at least one \[\[arm\]\]"),
    ],
    ids=lambda value: value[-30:],
)
def test_invalid_file_error_names_file_and_key(text, message):
    Path("bad.toml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=rf"^bad\.toml: .*({message})"):
        read_experiment("bad.toml", {})


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        (dict(algo="a2c", envs="doorkey-5x5", encoder="small"), "encoder has no effect without frames"),
        (dict(algo="ppo", envs="pong", standardize_obs=False), "standardize_obs has no effect with frames"),
        (dict(algo="ppo", log_std=-1), "log_std has no effect without continuous actions"),
        (dict(algo="a2c", sweep={"lstm_size": [8, 16]}), "lstm_size has no effect without recurrent"),
        (dict(algo="dqn", hidden=[], activation="tanh"), "activation has no effect without hidden layers"),
        (dict(algo="random_search", mode="blind", noise_std=2), "noise_std has no effect with mode blind"),
        (dict(algo="icm", features="random", beta=0.5), "beta has no effect with features random"),
        (dict(algo="icm", episodic_intrinsic=True), "episodic_intrinsic has no effect without the intrinsic"),
        (dict(algo="reinforce", reward="intrinsic", episodic_intrinsic=False), "always stop at episode ends"),
        (dict(algo="dqn", steps=400), "would learn nothing in 400 steps"),
    ],
)
def test_ineffective_setting_is_rejected(arm, message):
    with pytest.raises(InputError, match=message):
        expand_entries(arm)


def test_inapplicable_setting_is_omitted_from_cell_and_label():
    entries = expand_entries({}, {"encoder": "small"}, algo="a2c", envs=["pong", "cartpole"])
    assert [(entry.arm, entry.cell.env) for entry in entries] == [
        ("a2c", "Pong-v5"),
        ("a2c", "CartPole-v1"),
        ("a2c encoder=small", "Pong-v5"),
    ]


def test_focus_marks_one_arm_without_changing_cells():
    arms = {"algo": "a2c"}, {"algo": "icm", "label": "Mine", "sweep": {"beta": [0.1, 0.2]}}
    focused = expand_entries(*arms, focus="Mine")
    assert [entry.focus for entry in focused] == [False, True, True]
    assert [entry.cell for entry in focused] == [entry.cell for entry in expand_entries(*arms)]
    assert [entry.focus for entry in expand_entries(*arms, focus="a2c")] == [True, False, False]
    with pytest.raises(InputError, match="unknown arm to focus on 'Mien': did you mean 'Mine'"):
        expand_entries(*arms, focus="Mien")
    with pytest.raises(InputError, match="focus cannot be"):
        expand_entries(*arms, focus=["Mine", "a2c"])
    with pytest.raises(InputError, match="focus belongs at the top"):
        expand_entries({"algo": "a2c", "focus": True})
