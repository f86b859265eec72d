"""Translates the settings of Stable-Baselines3, RL Zoo and CleanRL into Headrace's.

The other libraries' names are never accepted, because some differ in their units. A user who
writes one is told which setting to use, and how to convert its value.
"""

from typing import NamedTuple


class Translation(NamedTuple):
    """A translation gives Headrace's counterpart of a setting that other libraries have."""

    names: tuple[str, ...]
    """The other libraries know the setting by these names."""
    setting: str | None
    """This is the full name of Headrace's setting, or None if it has no counterpart."""
    note: str = ""
    """The note says how the value converts, or what Headrace does in place of the setting."""


def _row(names: str, setting: str | None, note: str = "") -> Translation:
    return Translation(tuple(names.split()), setting, note)


TRANSLATIONS = (
    _row("total_timesteps n_timesteps", "steps"),
    _row("env_id", "env.id"),
    _row("env_kwargs", "env.args"),
    _row("env_wrapper wrapper_class", "env.wrappers"),
    _row("frame_stack n_stack", "env.frame_stack"),
    _row("n_envs num_envs", "actor.envs", "Each of the actor.count actors has that many."),
    _row("seed", "seed"),
    _row("device cuda", "learner.device"),
    _row(
        "n_steps num_steps",
        "algorithm.batch_steps",
        "Set it to that number times the number of environments, and actor.unroll to that number "
        "for advantages over as many steps. DQN's n-step return is algorithm.n_step.",
    ),
    _row(
        "batch_size minibatch_size",
        "algorithm.minibatch_steps",
        "That is the size of one gradient step. All the steps of an update, which CleanRL's PPO "
        "calls batch_size, are algorithm.batch_steps.",
    ),
    _row(
        "num_minibatches",
        "algorithm.minibatch_steps",
        "Set it to algorithm.batch_steps divided by the number of minibatches.",
    ),
    _row("n_epochs update_epochs", "algorithm.epochs"),
    _row("lr learning_rate", "algorithm.learning_rate"),
    _row("policy_lr q_lr", "algorithm.learning_rate", "The policy and the critics share it."),
    _row("anneal_lr", "algorithm.learning_rate", "Write a schedule, as in {start: 3e-4, end: 0}."),
    _row("optimizer_class", "algorithm.optimizer"),
    _row("gamma", "algorithm.gamma"),
    _row("gae_lambda", "algorithm.gae_lambda"),
    _row("clip_range clip_coef", "algorithm.clip"),
    _row(
        "ent_coef",
        "algorithm.entropy_weight",
        "SAC always learns its coefficient, starting from algorithm.initial_temperature.",
    ),
    _row(
        "vf_coef",
        "algorithm.value_weight",
        "It weighs half the squared error, so double Stable-Baselines3's value. CleanRL's stays.",
    ),
    _row("max_grad_norm", "algorithm.max_gradient_norm"),
    _row(
        "target_kl",
        "algorithm.max_kl",
        "Multiply Stable-Baselines3's value by 1.5, which is where it stops. CleanRL's stays.",
    ),
    _row("buffer_size", "replay.max_steps", "The buffer must also fit in replay.max_bytes."),
    _row(
        "learning_starts",
        "replay.min_size",
        "It counts trajectories, so divide the steps by actor.unroll, which by default is 8 for "
        "DQN and 16 for SAC.",
    ),
    _row(
        "train_freq gradient_steps train_frequency",
        "replay.samples_per_insert",
        "That is how often a step is trained on: gradient_steps x batch_size / (train_freq x "
        "n_envs).",
    ),
    _row("tau", "algorithm.tau", "Only SAC has it. DQN has algorithm.target_updates."),
    _row(
        "target_update_interval target_network_frequency",
        "algorithm.target_updates",
        "It counts DQN's updates, so multiply the steps by replay.samples_per_insert / "
        "algorithm.batch_steps, which by default is 1/128. SAC has only algorithm.tau.",
    ),
    _row("policy_frequency policy_delay", "algorithm.policy_delay"),
    _row("target_entropy", "algorithm.target_entropy"),
    _row("alpha autotune", "algorithm.initial_temperature", "SAC always learns it from there."),
    _row(
        "exploration_initial_eps exploration_final_eps exploration_fraction start_e end_e",
        "algorithm.exploration",
        "Epsilon does not fall over time: each environment has its own, from `most` to `least`.",
    ),
    _row("policy", "network.type", "MlpPolicy is mlp, and CnnPolicy is nature."),
    _row(
        "policy_kwargs",
        "network",
        "In it, net_arch is network.hidden, activation_fn is network.activation, and "
        "features_extractor_class is network.type.",
    ),
    _row("net_arch", "network.hidden", "It takes one list for the policy and the critic alike."),
    _row("activation_fn", "network.activation", "Give its name, such as relu or tanh."),
    _row("features_extractor_class", "network.type", "Give the import path of your own encoder."),
    _row("features_extractor_kwargs", "network.args"),
    _row("log_std_init", "network.initial_deviation", "Set it to exp(log_std_init)."),
    _row("lstm_hidden_size", "network.memory_size", "Also set network.memory to lstm."),
    _row(
        "normalize",
        "network.normalize_observations",
        "For rewards, there is algorithm.normalize_rewards.",
    ),
    _row("norm_obs", "network.normalize_observations"),
    _row("norm_reward", "algorithm.normalize_rewards"),
    _row("eval_freq", "eval.every_steps", "It counts the steps of all environments together."),
    _row("n_eval_episodes", "eval.episodes"),
    _row("capture_video", "eval.video"),
    _row("track", "loggers", "Set it to [wandb]."),
    _row("tensorboard_log", None, "A run always writes TensorBoard's files into its own folder."),
    _row("normalize_advantage norm_adv", None, "PPO always standardises its advantages."),
    _row("clip_range_vf clip_vloss", None, "The value loss is never clipped."),
    _row("use_sde sde_sample_freq", None, "There is no state-dependent exploration."),
    _row("ortho_init", None, "Each network has its own initialisation."),
    _row("verbose", None, "A run always shows its progress."),
)
"""This table lists every setting of the other libraries that Headrace recognises."""

_BY_NAME = {name: row for row in TRANSLATIONS for name in row.names}


def translate_name(name: str) -> str:
    """Returns advice on another library's setting, or "" if the name is not one."""
    if not (row := _BY_NAME.get(name.lower().replace("-", "_"))):
        return ""
    if not row.setting:
        return f"{row.note} Remove it."
    return f"Did you mean {row.setting!r}? {row.note}".rstrip()


def translate_value(value: object) -> str:
    """Returns advice on RL Zoo's notation for a falling value, or "" for any other value."""
    if isinstance(value, str) and value.startswith("lin_"):
        return "for a value that falls to 0, write a schedule, as in {start: 3e-4, end: 0}"
    return ""
