"""The way into a job. The decorators also tell type checkers that its keywords are the fields of an options model."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from pydantic import BaseModel

from reshard.options import PathLike

P = ParamSpec("P")
R = TypeVar("R")


def _job(function: Callable[..., R]) -> Callable[..., R]:
    @functools.wraps(function)
    def job(*arguments: Any, **keywords: Any) -> R:
        from reshard.storage.stores import open_store

        # A store takes its endpoint and account from the environment, which the caller may have changed.
        open_store.cache_clear()
        return function(*arguments, **keywords)

    return job


def one_path(options: Callable[P, BaseModel]) -> Callable[[Callable[..., R]], Callable[Concatenate[PathLike, P], R]]:
    return _job


def two_paths(
    options: Callable[P, BaseModel],
) -> Callable[[Callable[..., R]], Callable[Concatenate[PathLike, PathLike, P], R]]:
    return _job
