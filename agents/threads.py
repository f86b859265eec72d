"""How actors and learners on one machine share its cores."""

from .spec import RunSpec


def actor_threads(spec: RunSpec, cores: int) -> int:
    """Threads for each process that runs the policy. Acting is about a quarter of a run's work."""
    if spec.actor.threads or spec.network.type == "mlp":
        return spec.actor.threads or 1
    return max(1, cores // (4 * (spec.actor.count if spec.actor.inference == "local" else 1)))


def learner_threads(
    spec: RunSpec, cores: int, ranks_here: int, epochs: int | None = None, bf16: bool = False
) -> int:
    """The most threads for each rank.

    Actors that wait for the learner leave their cores free, so a small machine gives it all. But
    in bf16 one pass of the Nature CNN costs no more than acting, and the actor stays busy.
    """
    if spec.network.type == "mlp":
        return 1
    if spec.network.type == "nature" and epochs == 1 and bf16 and spec.plan.is_on_policy:
        return max(1, cores // 2 // ranks_here)
    return max(1, (cores if cores <= 4 else cores - cores // 4) // ranks_here)
