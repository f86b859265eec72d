import contextlib

import pytest

from headrace.core.spaces import EnvConfig
from headrace.envs.registry import make_env


@pytest.fixture
def make(cleanup):
    """Takes an `EnvConfig`, or an id and its settings."""

    def make(config, count=1, seed=0, rendering=False, **settings):
        if isinstance(config, str):
            args = {"args": settings.pop("args", {})}  # unchecked: tests pass live objects
            config = EnvConfig(id=config, **settings).model_copy(update=args)
        return cleanup.enter_context(contextlib.closing(make_env(config, count, seed, rendering)))

    return make
