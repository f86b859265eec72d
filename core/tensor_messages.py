"""Arrays as the messages of proto/inference.proto, and back."""

from collections.abc import Mapping

import numpy as np

from ..proto.inference_pb2 import Tensor
from .codec import Array
from .errors import RefusedError


def to_message(array: Array) -> Tensor:
    return Tensor(dtype=array.dtype.name, shape=array.shape, data=array.tobytes())


def to_array(message: Tensor) -> Array:
    try:
        dtype = np.dtype(message.dtype)
        if dtype.kind not in "biuf":
            raise TypeError(f"{message.dtype} is no number")
        # A copy, since torch and environments may write to what they are given.
        return np.frombuffer(message.data, dtype).reshape(message.shape).copy()
    except (TypeError, ValueError, SyntaxError) as error:
        raise RefusedError(f"A tensor does not match its dtype and shape: {error}.") from None


def to_messages(arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    return {name: to_message(array) for name, array in arrays.items()}


def to_arrays(messages: Mapping[str, Tensor]) -> dict[str, Array]:
    return {name: to_array(message) for name, message in messages.items()}
