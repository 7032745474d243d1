"""Deadlines and retries for requests to remote stores."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import wait
from typing import TypeVar, cast

from fsspec.asyn import get_loop
from tenacity import (
    Retrying,
    retry_if_exception_type,
    sleep_using_event,
    stop_after_attempt,
    stop_when_event_set,
    wait_random_exponential,
)

from reshard.errors import StorageError, StoreUnavailableError
from reshard.storage import retries
from reshard.storage.location import without_secrets
from reshard.units import KIB, MIB

T = TypeVar("T")

ATTEMPTS = 8
_SLICE_NBYTES = 512 * KIB
PASSING_STATUSES = frozenset({408, 429, 499, 500, 502, 503, 504})


class PassingError(StorageError):
    """A fault that the same request may not meet again."""


def timeout_s(nbytes: int = 0) -> float:
    """How long one attempt at a request of this size may take."""
    return float(os.environ.get("RESHARD_REQUEST_TIMEOUT", "60")) * max(1, nbytes / (16 * MIB))


def describe(what: str, error: BaseException) -> str:
    cause = "no answer before the deadline" if isinstance(error, TimeoutError) else str(error) or type(error).__name__
    return without_secrets(f"{what}: {cause}")


def retried(attempt: Callable[[], T]) -> T:
    retrying = Retrying(
        retry=retry_if_exception_type(PassingError),
        stop=stop_after_attempt(ATTEMPTS) | stop_when_event_set(retries.stopped()),
        sleep=sleep_using_event(retries.stopped()),
        wait=wait_random_exponential(multiplier=0.1, max=10),
        before_sleep=lambda _: retries.record(),
        reraise=True,
    )
    try:
        return retrying(attempt)
    except PassingError as error:
        raise StoreUnavailableError(f"{error} (tried {ATTEMPTS} times)") from error


def request(call: Callable[[], Awaitable[T]], explain: Callable[[Exception], Exception], nbytes: int = 0) -> T:
    """Run a coroutine on fsspec's loop under a deadline. `explain` turns the client's errors into ours."""

    async def in_time() -> T:
        async with asyncio.timeout(timeout_s(nbytes)):
            return await call()

    def attempt() -> T:
        future = asyncio.run_coroutine_threadsafe(in_time(), loop)
        while not wait([future], timeout=0.25).done:
            if retries.stopped().is_set():
                future.cancel()
                raise StorageError("the request was called off")
        try:
            return future.result()
        except StorageError:
            raise
        except Exception as error:
            raise explain(error) from error

    loop = cast(asyncio.AbstractEventLoop, get_loop())
    return retried(attempt)


class Body:
    """A request's body that is sent from its buffer in slices. aiohttp and asyncio would copy whole bytes three times."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = memoryview(data)

    def __len__(self) -> int:
        return len(self.data)

    async def __aiter__(self) -> AsyncIterator[memoryview]:
        for start in range(0, len(self.data), _SLICE_NBYTES):
            yield self.data[start : start + _SLICE_NBYTES]

    # botocore accepts only bytes or what looks like a file, and rewinds that to send it again.
    def read(self, size: int = -1) -> bytes:
        raise OSError("the body is only iterated")

    def seek(self, offset: int, whence: int = 0) -> None:
        pass


def fill(out: memoryview, data: bytes, what: str) -> None:
    """Copy a response, which a server may have cut short or sent whole in spite of the range."""
    if len(data) != len(out):
        kind = PassingError if len(data) < len(out) else StorageError
        raise kind(f"{what}: asked for {len(out)} bytes and got {len(data)}")
    out[:] = data
