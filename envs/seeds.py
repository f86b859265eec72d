"""Seeds for single environments."""

import numpy as np


def derive_seed(*sources: int) -> int:
    """Mixed, so that actors with neighbouring seeds share no episodes. Fits native libraries."""
    return int(np.random.SeedSequence(sources).generate_state(1)[0]) % 2**30
