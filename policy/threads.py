"""How actors and learners on one machine share its cores."""

from .spec import RunSpec


def actor_threads(spec: RunSpec, cores: int) -> int:
    """Acting is about a quarter of a run's work."""
    if spec.actor.threads or spec.network.type == "mlp":
        return spec.actor.threads or 1
    return max(1, cores // (4 * spec.actor.count))


def learner_threads(spec: RunSpec, cores: int, ranks_here: int) -> int:
    """Actors that wait for the learner leave their cores free, so a small machine shares all."""
    if spec.network.type == "mlp":
        return 1
    return max(1, (cores if cores <= 4 else cores - cores // 4) // ranks_here)
