"""Converting and examining checkpoints."""

from typing import Any

from reshard.api.entry import one_path, two_paths
from reshard.options import Checking, Comparing, Options, PathLike, Reading, validated
from reshard.service.reports import Cleaning, Comparison, Inspection, Report, Verification


@two_paths(Options)
def convert(src: PathLike, dst: PathLike, **options: Any) -> Report:
    """Convert the checkpoint at `src`, such as `convert("s3://b/llama", "out", tp=8, dtype="bf16")`.

    Raises `InputError` if the job is refused, and `RunError` if it fails. Either way nothing is published.
    """
    from reshard.service.convert import convert

    return convert(src, dst, validated(Options, options))


@one_path(Reading)
def inspect(src: PathLike, **options: Any) -> Inspection:
    """Describe a checkpoint from its headers."""
    from reshard.service.inspect import inspect

    return inspect(src, validated(Reading, options))


@one_path(Checking)
def verify(dst: PathLike, **options: Any) -> Verification:
    """Read every file of an output again, and check it against `reshard.json`."""
    from reshard.service.verify import verify

    return verify(dst, validated(Checking, options))


@two_paths(Comparing)
def diff(a: PathLike, b: PathLike, **options: Any) -> Comparison:
    """Compare two checkpoints as models, across layouts."""
    from reshard.service.diff import diff

    return diff(a, b, validated(Comparing, options))


@one_path(Checking)
def clean(dst: PathLike, **options: Any) -> Cleaning:
    """Cancel an unfinished job at `dst` and remove its leftovers, or finish a commit that had begun."""
    from reshard.engine.commit import clean
    from reshard.storage.location import Location
    from reshard.storage.stores import open_writable

    location = Location.parse(dst, validated(Checking, options).dst_option)
    return Cleaning(clean(open_writable(location)), location.shown)
