"""Internal: an actor's calls to the inference role, and the arrays in their messages."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import grpc
import numpy as np

from ..core.codec import Array
from ..core.errors import DeadlineError, RefusedError
from ..core.protocol import CHANNEL_OPTIONS, join_address, split_address
from ..proto import inference_pb2 as pb
from ..proto.inference_pb2 import Tensor
from ..proto.inference_pb2_grpc import InferenceStub
from .blocking import Client
from .shards import TRANSIENT_CODES, bearer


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


class Target(NamedTuple):
    """Names the policy and the weights that a request is for."""

    run: int
    policy: str = ""
    member: int | None = None
    """A member of self-play's pool, in place of the newest weights."""


class Reply(NamedTuple):
    outputs: dict[str, Array]
    records: dict[str, Array]
    state: Array | None
    version: int
    reported: list[int]
    offered: int


class InferenceClient:
    """Calls the inference role. Replicas behind one DNS name are called in turn."""

    def __init__(self, address: str, like: Client) -> None:
        """Connects with the token and the certificates of `like`."""
        shards = like.connection.shards
        self._address = join_address(*split_address(address))
        self._metadata = bearer(shards.token)
        options = [
            *CHANNEL_OPTIONS,
            ("grpc.lb_policy_name", "round_robin"),
            ("grpc.dns_min_time_between_resolutions_ms", 1000),
            ("grpc.max_receive_message_length", -1),
        ]
        target = f"dns:///{self._address}"
        if shards.credentials:
            self._channel = grpc.secure_channel(target, shards.credentials, options)
        else:
            self._channel = grpc.insecure_channel(target, options)
        self._stub = InferenceStub(self._channel)

    def acting_settings(self, target: Target, copies: int, ticket: int) -> Reply:
        request = pb.InferenceRequest(**target._asdict(), copies=copies, ticket=ticket)
        return self._call(self._stub.GetActingSettings, request)

    def act(
        self, target: Target, inputs: Mapping[str, Array], state: Array | None, greedy: bool
    ) -> Reply:
        before = None if state is None else to_message(state)
        request = pb.InferenceRequest(
            **target._asdict(), inputs=to_messages(inputs), state=before, greedy=greedy
        )
        return self._call(self._stub.Act, request)

    def prioritize(self, target: Target, inputs: Mapping[str, Array]) -> Reply:
        request = pb.InferenceRequest(**target._asdict(), inputs=to_messages(inputs))
        return self._call(self._stub.Prioritize, request)

    def _call(
        self, method: Callable[..., pb.InferenceResponse], request: pb.InferenceRequest
    ) -> Reply:
        """Makes one call, and raises DeadlineError if trying again may help.

        It has no timeout, since a full queue makes it wait. Keepalive ends it if the role is lost.
        """
        try:
            got = method(request, metadata=self._metadata)
        except ValueError:
            raise DeadlineError.after(0, "inference, on a closed connection") from None
        except grpc.RpcError as error:
            details = (error.details() or "").rpartition("error: ")[2]
            if error.code() not in TRANSIENT_CODES:
                raise RefusedError(f"{details} (from {self._address})") from None
            raise DeadlineError.after(0, f"inference at {self._address} ({details})") from None
        after = to_array(got.state) if got.HasField("state") else None
        outputs, records = to_arrays(got.outputs), to_arrays(got.records)
        return Reply(outputs, records, after, got.version, list(got.reported), got.offered)

    def close(self) -> None:
        """Closes the connection, which ends the calls that wait."""
        self._channel.close()
