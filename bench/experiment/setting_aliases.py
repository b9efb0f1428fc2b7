"""Maps the setting names of Stable-Baselines3 and CleanRL to ours, for error messages.

String similarity is not enough: the closest match for `ent_coef` is `encoder`.
"""

from collections.abc import Collection

from curiobench.bench.input_errors import InputError, make_unknown_name_error

# (external names, our setting, remark on any other difference). The first row that applies is used.
_ALIASES = [
    ("total_timesteps n_timesteps", "steps", ""),
    ("n_steps num_steps", "rollout_steps", ""),
    ("n_steps", "n_step", ""),
    ("n_envs", "num_envs", ""),
    ("n_epochs update_epochs", "epochs", ""),
    ("num_minibatches", "minibatches", ""),
    ("batch_size minibatch_size", "minibatches", "It is their number, not their size."),
    ("ent_coef", "entropy_weight", ""),
    ("vf_coef", "value_weight", ""),
    ("clip_range clip_coef", "clip", ""),
    ("normalize_advantage norm_adv", "standardize_advantages", ""),
    ("anneal_lr", "final_rate", "With 0 the learning rate decays to zero, and with 1 it is constant."),
    ("use_rms_prop", "optimizer", "It is adam or rmsprop."),
    ("rms_prop_eps", "optimizer_epsilon", ""),
    ("net_arch policy_kwargs", "hidden", "It lists the widths of the hidden layers."),
    ("activation_fn", "activation", ""),
    ("log_std_init", "log_std", ""),
    ("normalize norm_obs", "standardize_obs", ""),
    ("norm_reward", "normalize_reward", ""),
    ("train_freq train_frequency gradient_steps", "updates_per_step", "One update in four steps is 0.25."),
    ("target_update_interval target_network_frequency", "target_interval", "It counts updates, not steps."),
    ("exploration_final_eps end_e", "final_epsilon", ""),
    ("n_eval_episodes", "eval_episodes", ""),
    ("deterministic", "greedy", ""),
    ("cuda", "device", "It is auto, cpu or cuda."),
    ("exp_name tb_log_name", "label", ""),
    ("tensorboard_log", "tensorboard", "It is a switch, and the logs go in the results directory."),
    ("log_folder", "out", ""),
]
_HINTS = {
    "seed": "for one seed, such as 42, give --seeds 42-42 or, in a file, seeds = [42]. A plain 42 runs 42 seeds",
    "env_id": "the task is the second argument of train, and envs in a file",
    "policy": "the network follows from the task's observations, and from hidden and encoder",
    "capture_video": "`curiobench play` records a video of a trained policy",
    "save_model": "final policies are always saved",
} | dict.fromkeys(
    (
        *("target_kl", "clip_vloss", "clip_range_vf", "use_sde", "sde_sample_freq", "tau", "start_e"),
        *("exploration_initial_eps", "optimize_memory_usage", "ortho_init", "stats_window_size", "eval_freq"),
        *("torch_deterministic", "track", "wandb_project_name", "wandb_entity", "verbose", "progress_bar"),
    ),
    "it has no counterpart here, so leave it out",
)


def get_alias_hint(name: str, known_names: Collection[str]) -> str | None:
    """Return a hint that maps another library's setting `name` to one of `known_names`, or None if it is no alias."""
    matches = [(setting, remark) for aliases, setting, remark in _ALIASES if name in aliases.split()]
    for setting, remark in matches:
        if setting in known_names:
            return f"did you mean {setting!r}? {remark}".strip()
    return f"here that is {matches[0][0]!r}, which does not apply to this" if matches else _HINTS.get(name)


def make_unknown_setting_error(kind: str, name: str, known_names: Collection[str]) -> InputError:
    """Return an error for the unknown setting `name`, with our equivalent if it is another library's."""
    hint = get_alias_hint(name, known_names)
    if hint:
        return InputError(f"unknown {kind} {name!r}: {hint}")
    return make_unknown_name_error(kind, name, known_names)
