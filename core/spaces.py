"""What a network needs to know of an environment."""

from .settings import Settings


class Spaces(Settings):
    """Images are uint8 with channels last. Everything else is a flat float32 vector."""

    observation_shape: tuple[int, ...]
    action_count: int

    @property
    def is_image(self) -> bool:
        return len(self.observation_shape) == 3
