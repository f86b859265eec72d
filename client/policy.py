"""The client through which a simulator or a robot asks a policy for actions."""

import asyncio
import contextlib
import logging
import math
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import grpc
import numpy as np

from ..core.errors import HeadraceError, RefusedError
from ..core.machine import process_name
from ..core.protocol import CHANNEL_OPTIONS, check_token, join_address, split_address
from ..core.signature import check_name
from ..proto import policy_pb2 as pb
from ..proto.policy_pb2_grpc import PolicyStub
from .async_client import DEFAULT_TIMEOUT
from .deadline import Deadline, run
from .shards import RETRY_SECONDS, TRANSIENT_CODES, Tls, bearer, tls_credentials
from .values import Codecs, check_reward

log = logging.getLogger(__name__)

_MASK_KEY = "action_mask"
_MAX_INFO_NAMES = 64
_MAX_INFO_NAME_LENGTH = 100
_MAX_INFO_DEPTH = 4


class RunFinishedError(HeadraceError):
    """The run has finished, so its actors answer no more. `headrace serve` offers its policy."""


class _Report(NamedTuple):
    """A report holds the arguments of one call, until the server's spaces are known."""

    kind: str
    observation: Any
    mask: Any
    reward: float = 0.0
    taken: Any = None
    info: Mapping[str, Any] | None = None
    truncated: bool = False
    evaluation: bool = False


class AsyncPolicyClient:
    """The asyncio form of `PolicyClient`, which documents the arguments of every method."""

    def __init__(
        self,
        address: str,
        *,
        name: str | None = None,
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        token = token or os.environ.get("HEADRACE_SIMULATOR_TOKEN") or None
        check_token(token)
        self._name = name or process_name()
        check_name("A simulator's name", self._name)
        self._address = join_address(*split_address(address))
        self._metadata = bearer(token)
        self._credentials = tls_credentials(tls) if tls else None
        self._timeout = Deadline(timeout, timeout).seconds
        self._channel: grpc.aio.Channel | None = None
        self._codecs: Codecs | None = None
        self._stream: Any = None
        self._is_in_episode = self._is_evaluation = False
        self._is_busy = self._is_closed = self._was_answered = False
        self._finished = ""

    async def begin(
        self,
        observation: Any,
        *,
        mask: Any = None,
        evaluation: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Starts an episode, and returns its first action."""
        return await self._ask(_Report("begin", observation, mask, evaluation=evaluation), timeout)

    async def step(
        self,
        observation: Any,
        reward: float,
        *,
        mask: Any = None,
        taken: Any = None,
        info: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Reports what came of the last action, and returns the next one."""
        report = _Report("step", observation, mask, check_reward(reward), taken, info)
        return await self._ask(report, timeout)

    async def end(
        self,
        observation: Any,
        reward: float,
        truncated: bool = False,
        *,
        mask: Any = None,
        taken: Any = None,
        info: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Reports what came of the episode's last action."""
        report = _Report("end", observation, mask, check_reward(reward), taken, info, truncated)
        await self._ask(report, timeout)

    async def _ask(self, report: _Report, timeout: float | None) -> Any:
        self._check_turn(report)
        deadline = Deadline(timeout, self._timeout)
        reasons = [f"{self._address} has not answered"]
        self._is_busy = True
        try:
            async with asyncio.timeout(None if math.isinf(deadline.seconds) else deadline.seconds):
                while True:
                    try:
                        return await self._ask_once(report)
                    except grpc.aio.AioRpcError as error:
                        reasons = [self._describe_failure(error)]
                    if report.kind != "end":
                        await asyncio.sleep(RETRY_SECONDS)
        except TimeoutError:
            if report.kind == "begin":  # a loop that cannot wait goes on with `step`
                self._is_in_episode, self._is_evaluation = True, report.evaluation
            raise deadline.error("an answer from the policy", reasons) from None
        finally:
            self._is_busy = False
            if report.kind == "end" and not self._stream:
                self._is_in_episode = False

    def _check_turn(self, report: _Report) -> None:
        if self._is_closed:
            raise HeadraceError("The client is closed.")
        if self._finished:
            raise RunFinishedError(self._finished)
        if self._is_busy:
            raise RefusedError("Another call is waiting. Give each simulator a client of its own.")
        if report.kind != "begin" and not self._is_in_episode:
            raise RefusedError(f"No episode is going on. Call `begin` before `{report.kind}`.")

    async def _ask_once(self, report: _Report) -> Any:
        """Sends a report on the open stream, or else on a new one. Returns the action, if any."""
        if report.kind == "end" and not self._stream:
            return None  # the server has truncated the episode already
        is_resumed = report.kind == "step" and not self._stream
        if is_resumed:
            report = report._replace(kind="begin", evaluation=self._is_evaluation)
        codecs = self._codecs = self._codecs or await self._describe()
        request = self._request(report, codecs, is_resumed)
        self._stream = stream = self._stream or self._stub().Play(metadata=self._metadata)
        try:
            # A failed write also fails the read, which is where the cause is reported.
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
                await stream.write(request)
            if (response := await stream.read()) is grpc.aio.EOF:
                raise HeadraceError(f"{self._address} ended the stream, and gave no reason.")
        except BaseException:  # after a timeout too, or the next call would get this one's answer
            stream.cancel()
            self._stream = None
            raise
        self._was_answered = True
        self._is_in_episode = report.kind != "end"
        if report.kind == "begin":
            self._is_evaluation = report.evaluation
        return codecs.action.decode(response.action) if self._is_in_episode else None

    def _request(self, report: _Report, codecs: Codecs, is_resumed: bool) -> pb.PlayRequest:
        request = pb.PlayRequest()
        message = getattr(request, report.kind)
        message.SetInParent()
        if report.observation is not None or report.kind != "end" or report.truncated:
            codecs.observation.encode(report.observation, message.observation)
        if (mask := _mask_of(report, codecs)) is not None:
            flags = _flatten_mask(mask)
            codecs.check_mask(flags)
            message.mask.extend(flags)
        if report.kind == "begin":
            message.simulator = self._name
            message.evaluation = bool(report.evaluation)
            message.resumed = is_resumed
            return request
        message.reward = report.reward
        if report.taken is not None:
            codecs.taken.encode(report.taken, message.taken)
        for name, number in _numbers_in(report.info or {}):
            if len(message.info) < _MAX_INFO_NAMES:
                message.info[name] = number
        if report.truncated:
            message.truncated = True
        return request

    def _stub(self) -> Any:
        if not self._channel:
            self._channel = (
                grpc.aio.secure_channel(self._address, self._credentials, CHANNEL_OPTIONS)
                if self._credentials
                else grpc.aio.insecure_channel(self._address, CHANNEL_OPTIONS)
            )
        return PolicyStub(self._channel)

    async def _describe(self) -> Codecs:
        return Codecs(await self._stub().Describe(pb.DescribeRequest(), metadata=self._metadata))

    def _describe_failure(self, error: grpc.aio.AioRpcError) -> str:
        """Returns a description of a transient failure. Raises for a permanent one."""
        code = error.code()
        details = (error.details() or "").rpartition("error: ")[2]
        if code is grpc.StatusCode.OUT_OF_RANGE:
            self._finished = details
            raise RunFinishedError(details) from None
        was_connected = self._codecs is not None
        self._codecs = None  # another server may answer next, with other spaces
        # A full server may still be counting this client's own broken stream.
        may_get_room = code is grpc.StatusCode.RESOURCE_EXHAUSTED and self._was_answered
        if code not in TRANSIENT_CODES and not may_get_room:
            raise RefusedError(f"{details} (from {self._address})") from None
        if was_connected and self._is_in_episode and not may_get_room:
            log.warning("Lost %s, which truncates this episode: %s", self._address, details)
        return f"cannot reach {self._address} ({details.rstrip('.')})"

    async def close(self) -> None:
        """Disconnects, which truncates any episode that is going on."""
        self._is_closed = True
        self._stream = None
        if self._channel:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _mask_of(report: _Report, codecs: Codecs) -> Any:
    """Returns the given mask, or one that is where Gymnasium's environments put theirs."""
    if report.mask is not None or not codecs.mask_size:
        return report.mask
    groups = (each for each in (report.observation, report.info) if isinstance(each, Mapping))
    return next((group[_MASK_KEY] for group in groups if _MASK_KEY in group), None)


def _flatten_mask(mask: Any) -> list[bool]:
    if isinstance(mask, Mapping):  # Gymnasium's Dict space sorts its keys
        mask = [mask[key] for key in sorted(mask)]
    if isinstance(mask, tuple | list):
        return [flag for part in mask for flag in _flatten_mask(part)]
    return list(np.asarray(mask, np.bool_).ravel().tolist())


def _numbers_in(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yields the numbers in an `info`. Those of a nested dict are named `OUTER/INNER`."""
    for key, value in info.items():
        name = f"{prefix}{key}"
        if len(name) > _MAX_INFO_NAME_LENGTH or not name.isprintable():
            continue
        if isinstance(value, numbers.Real | np.bool_):
            yield name, float(value)
        elif isinstance(value, Mapping) and prefix.count("/") < _MAX_INFO_DEPTH - 1:
            yield from _numbers_in(value, f"{name}/")


class PolicyClient:
    """Asks a policy for actions, for one simulator and one episode at a time.

    The server is an actor of a run with `env.id: remote`, or `headrace serve`. The client connects
    when it is first used, and waits for the server to come up. If the connection breaks, the server
    truncates the episode, and the next `step` goes on from its observation on a new connection.

    Every call raises `RefusedError` for a value that does not fit the spaces, `DeadlineError` if no
    answer comes in time, and `RunFinishedError` once training is over. The client stays usable
    after the first two.

    Args:
        address: the server's HOST:PORT.
        name: the simulator's name in the ledger. The default is this host and process.
        token: the server's token. The default is the variable HEADRACE_SIMULATOR_TOKEN.
        tls: the certificates, for a server that uses TLS.
        timeout: the default limit of each call in seconds. `math.inf` waits for ever.
    """

    def __init__(
        self,
        address: str,
        *,
        name: str | None = None,
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self._inner = AsyncPolicyClient(address, name=name, token=token, tls=tls, timeout=timeout)

    def begin(
        self,
        observation: Any,
        *,
        mask: Any = None,
        evaluation: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Starts an episode, and returns its first action. An unfinished one is truncated.

        An action is an int for a discrete space, a dict or a tuple for those, and else an array.

        Args:
            observation: a value of the observation space. Lists will do for arrays.
            mask: a flag for each choice and each bit of the action, true where it is allowed. The
                default is any `action_mask` in the observation.
            evaluation: whether the policy acts greedily, and the episode is scored but not
                trained on.
            timeout: the limit of this call in seconds.
        """
        inner = self._inner
        return run(inner.begin(observation, mask=mask, evaluation=evaluation, timeout=timeout))

    def step(
        self,
        observation: Any,
        reward: float,
        *,
        mask: Any = None,
        taken: Any = None,
        info: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Reports what came of the last action, and returns the next one.

        Args:
            observation: what the simulator sees now.
            reward: the reward for the last action.
            mask: as for `begin`. The default may also be `info["action_mask"]`.
            taken: the action that was really applied, if it may differ from the last one returned.
            info: numbers to log. The episode reports the last value under each name.
            timeout: the limit of this call in seconds. Missing it truncates the episode, and the
                next `step` goes on from its own observation.
        """
        return run(
            self._inner.step(
                observation, reward, mask=mask, taken=taken, info=info, timeout=timeout
            )
        )

    def end(
        self,
        observation: Any,
        reward: float,
        truncated: bool = False,
        *,
        mask: Any = None,
        taken: Any = None,
        info: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Reports what came of the episode's last action. The arguments are those of `step`.

        Set `truncated` if a limit such as time cut the episode short, so that the agent counts on
        the rewards that would have followed. Otherwise `observation` may be None.
        """
        run(
            self._inner.end(
                observation, reward, truncated, mask=mask, taken=taken, info=info, timeout=timeout
            )
        )

    def close(self) -> None:
        """Disconnects, which truncates any episode that is going on."""
        run(self._inner.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
