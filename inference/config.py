"""The inference role's own settings. Those of the policy come with the run."""

from pydantic import ByteSize

from ..core.settings import Count, NotNegative, Settings, Size


class InferenceConfig(Settings):
    batch_size: Count = 1024
    """Observations. One actor's request is never split."""
    deadline_seconds: NotNegative = 0.002
    """The longest that a request waits for others to join it."""
    max_bytes: Size = ByteSize(256_000_000)
    """For the requests in memory. Actors beyond it wait their turn, with theirs unsent."""
