"""Telling type checkers that a function's keywords are the fields of an options model."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from pydantic import BaseModel

from reshard.options import PathLike

P = ParamSpec("P")
R = TypeVar("R")


def one_path(options: Callable[P, BaseModel]) -> Callable[[Callable[..., R]], Callable[Concatenate[PathLike, P], R]]:
    return lambda function: cast(Any, function)


def two_paths(
    options: Callable[P, BaseModel],
) -> Callable[[Callable[..., R]], Callable[Concatenate[PathLike, PathLike, P], R]]:
    return lambda function: cast(Any, function)
