import pytest

from headrace.core.spaces import EnvConfig
from headrace.envs.factory import make_envs


@pytest.fixture
def make(cleanup):
    """Takes an `EnvConfig`, or an id and its settings. The result has its `first` observations."""

    def make(config, count=1, seed=0, rendering=False, **settings):
        if isinstance(config, str):
            args = {"args": settings.pop("args", {})}  # unchecked: tests pass live objects
            config = EnvConfig(id=config, **settings).model_copy(update=args)
        envs = make_envs(config, None, count, seed, rendering=rendering)
        cleanup.callback(envs.close)
        envs.first = {
            name: rows.copy() for name, rows in envs.receive().rows[""].observations.items()
        }
        return envs

    return make
