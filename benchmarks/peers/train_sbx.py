"""SBX's PPO and SAC, which JAX compiles and runs on every core."""

import json
import sys

import jax
import sbx
from reporting import report
from small_networks import build

if __name__ == "__main__":
    recipe = json.loads(sys.argv[1])
    policy = {"activation_fn": jax.nn.relu} if "--relu" in sys.argv else {}
    model, steps = build(sbx, recipe, **policy)
    critic = model.policy.qf_state if recipe["type"] == "sac" else model.policy.vf_state
    weights = jax.tree.leaves((model.policy.actor_state.params, critic.params))
    report(recipe, parameters=sum(weight.size for weight in weights))
    model.learn(steps)
