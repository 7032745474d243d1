"""Deadlines and retries for requests to remote stores."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar, cast

from fsspec.asyn import get_loop
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from reshard.errors import StorageError, StoreUnavailableError
from reshard.storage import retries
from reshard.storage.location import without_secrets
from reshard.units import MIB

T = TypeVar("T")

ATTEMPTS = 8
PASSING_STATUSES = frozenset({408, 429, 499, 500, 502, 503, 504})


class PassingError(StorageError):
    """A fault that the same request may not meet again."""


def timeout_s(nbytes: int = 0) -> float:
    """How long one attempt at a request of this size may take."""
    return float(os.environ.get("RESHARD_REQUEST_TIMEOUT", "60")) * max(1, nbytes / (16 * MIB))


def describe(what: str, error: BaseException) -> str:
    return without_secrets(f"{what}: {str(error) or type(error).__name__}")


def retried(attempt: Callable[[], T]) -> T:
    retrying = Retrying(
        retry=retry_if_exception_type(PassingError),
        stop=stop_after_attempt(ATTEMPTS),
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

    def attempt() -> T:
        try:
            return asyncio.run_coroutine_threadsafe(asyncio.wait_for(call(), timeout_s(nbytes)), loop).result()
        except StorageError:
            raise
        except Exception as error:
            raise explain(error) from error

    loop = cast(asyncio.AbstractEventLoop, get_loop())
    return retried(attempt)


def fill(out: memoryview, data: bytes, what: str) -> None:
    """Copy a response, which a server may have cut short or sent whole in spite of the range."""
    if len(data) != len(out):
        kind = PassingError if len(data) < len(out) else StorageError
        raise kind(f"{what}: asked for {len(out)} bytes and got {len(data)}")
    out[:] = data
