"""Seeds the global random generators, which the user's code may also draw from or seed."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np


def seed_everything(seed: int) -> None:
    """Seeds the global generators of Python, NumPy and, if it is already imported, torch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators for a block, then restores them. A GPU's are not touched."""
    torch = sys.modules.get("torch")
    states = (random.getstate(), np.random.get_state(), torch and torch.get_rng_state())
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch:
        torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])
