"""Pictures of an environment that cannot draw itself."""

import numpy as np

from ..core.errors import ConfigError
from ..core.spaces import Spaces
from .vector import Array, Arrays


def pictured_part(spaces: Spaces) -> str:
    if not spaces.images:
        raise ConfigError(
            "The environment cannot be rendered: it has no 'rgb_array' mode for a single copy, "
            "and no image among its observations."
        )
    return next(iter(spaces.images))


def picture_of(observations: Arrays, spaces: Spaces) -> Array:
    """The first environment's first image. Unless it is RGB, its last channel in grey."""
    image = observations[name := pictured_part(spaces)][0]
    if span := spaces.observations[name].span:
        image = np.interp(image, span, (0, 255)).astype(np.uint8)
    return image.copy() if image.shape[-1] == 3 else np.repeat(image[..., -1:], 3, axis=-1)
