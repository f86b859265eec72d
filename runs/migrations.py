"""Brings what an earlier release stored up to today's formats, as it is opened.

No other module knows an old format. Each function leaves current data as it is.
tests/formats/ has a sample of each.
"""

from collections.abc import Collection

from ..core.imports import is_import_path
from ..core.settings import Raw, group_of, merge

_SHARED_KEYS: Raw = {
    "gae_lambda": 0.95,
    "entropy_weight": 0.01,
    "value_weight": 0.5,
    "max_kl": None,
    "clip": 0.2,
    "correction": "decoupled",
    "advantage_floor": 0,
    "n_step": 3,
    "td_loss": "huber",
    "target_updates": 32,
    "importance_exponent": 0.4,
    "exploration": {"most": 1, "least": 0.001},
}
"""Format 1 stored these keys for every agent, with these values where it had no use for them."""
_IMPLIED_IN_FORMAT_1: Raw = {
    "optimizer": "adam",
    "correction": "decoupled",
    "advantage_floor": 0,
    "td_loss": "huber",
}
"""A run of format 1 whose config lacks these keys behaved as if they had these values."""


def upgrade_settings(settings: Raw, agent_keys: Collection[str] = ()) -> Raw:
    """Returns an experiment's settings in format 2. `agent_keys` are those that its agent has.

    The config of an `Algorithm`, the old way to change a loss, had all the shared keys in either
    format. Its `args` become keys of the `Agent` that it has been ported to.
    """
    if "format" in settings and "critic" in agent_keys:
        settings = settings | {"algorithm": _with_sacs_critic(group_of(settings, "algorithm"))}
    if "format" in settings and "exploration" in agent_keys:
        settings = _with_dqns_first_defaults(settings)
    algorithm = group_of(settings, "algorithm")
    is_format_1 = settings.get("format") == 1
    is_own = is_import_path(str(algorithm.get("type")))
    was_algorithm = is_own and algorithm.keys() >= {"args", "gae_lambda", "n_step"}
    if not (is_format_1 or was_algorithm):
        return settings
    algorithm = {
        key: value
        for key, value in algorithm.items()
        if key in agent_keys
        or key not in _SHARED_KEYS
        or not (was_algorithm or value == _SHARED_KEYS[key])
    }
    if "args" not in agent_keys:
        args = group_of(algorithm, "args")
        algorithm = args | {key: value for key, value in algorithm.items() if key != "args"}
    if not is_format_1:
        return settings | {"algorithm": algorithm}
    algorithm = {k: v for k, v in _IMPLIED_IN_FORMAT_1.items() if k in agent_keys} | algorithm
    settings = merge({"network": {"initial_deviation": None}}, settings)
    return settings | {"format": 2, "algorithm": algorithm}


def _with_sacs_critic(algorithm: Raw) -> Raw:
    """Names the critic in the stored settings of a SAC from when it had only one kind."""
    is_stored_sac = algorithm.keys() >= {"like", "tau", "initial_temperature", "target_entropy"}
    return {"critic": "layer_norm", "n_step": 1} | algorithm if is_stored_sac else algorithm


def _with_dqns_first_defaults(settings: Raw) -> Raw:
    """Completes the settings of a DQN that was stored before it favoured recent data."""
    algorithm = group_of(settings, "algorithm")
    is_stored_dqn = algorithm.keys() >= {"like", "n_step", "target_updates", "exploration"}
    if not is_stored_dqn or "recency_exponent" in algorithm:
        return settings
    implied = {
        "network": {"activation": None, "layer_norm": False},
        "actor": {"burn_in": 0},
        "algorithm": {"recency_exponent": 0},
    }
    return merge(implied, settings)


def upgrade_checkpoint_state(state: Raw) -> Raw:
    """Returns the contents of a checkpoint's state.json in format 2."""
    spec = {key: value for key, value in state["spec"].items() if key not in ("format", "q")}
    if not spec.get("agent"):
        # The spec said only how the policy acts. That is all that is needed of it, so the policy
        # of an `Algorithm` loads without that class.
        spec["agent"] = {"type": "bc" if spec.get("dataset") else "ppo"}
        if action_values := state["spec"].get("q"):
            spec["agent"] = {"type": "dqn", "gamma": spec["gamma"], **action_values}
    # Its policy was trained on what the wrappers gave, with whatever state they had.
    spec["env"] = {"manage_wrappers": False} | spec["env"]
    counters = state["counters"]
    policies = spec["spaces"].get("policies", {})
    if len(policies) > 1 and "policy_updates" not in counters:  # they shared one count
        shares = dict.fromkeys(policies, counters["updates"] // len(policies))
        counters = counters | {"policy_updates": shares}
    algorithm = {"optimizer": "adam"} | state["algorithm"]
    if algorithm.get("type") == "sac":
        algorithm, spec["agent"] = map(_with_sacs_critic, (algorithm, spec["agent"]))
    upgraded = {"spec": spec, "algorithm": algorithm, "counters": counters}
    return state | upgraded | {"format": max(2, state["format"])}


def upgrade_summary(summary: Raw) -> Raw:
    """Adds the outcome to a summary.json that has only the reason."""
    reason = str(summary.get("reason"))
    outcome = "failed" if reason.startswith("failed") else "finished"
    if reason.startswith(("SIG", "Ctrl-C", "the launcher was killed")):
        outcome = "interrupted"
    return {"outcome": outcome} | summary
