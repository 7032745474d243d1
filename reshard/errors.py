"""The exceptions that reshard raises. Each holds one message, so that it crosses processes unchanged."""

import re
from collections.abc import Iterable
from typing import Any


class ReshardError(Exception):
    """The base of every error that reshard raises on purpose."""

    exit_code = 1
    # The figures of the job so far, where it had begun.
    report: dict[str, Any] | None = None


class InputError(ReshardError):
    """The job was refused before anything was written."""

    exit_code = 2


class DoesNotFitError(InputError):
    """The model cannot be cut at the parallel sizes that were asked for."""


class OccupiedError(InputError):
    """The destination holds another checkpoint or job, which only `overwrite` replaces."""


class RunError(ReshardError):
    """The job failed while running, and nothing was published."""


class StorageError(RunError):
    """A store refused a request."""


class StoreUnavailableError(StorageError):
    """A store kept failing in a way that may pass. What was written is kept for the next run."""


class WorkersLostError(RunError):
    """The cluster could not keep workers running. What they wrote is kept for the next run."""


class SourceChangedError(RunError):
    """An input was changed or removed after the job was planned."""


class ValuesError(RunError):
    """The values cannot be converted faithfully: copies differ, or a cast overflows."""


class StaleError(ReshardError):
    """The newest complete step of a training run is older than allowed."""

    exit_code = 3


def by_pattern(names: Iterable[str]) -> dict[str, list[str]]:
    """Group names that differ only in their dotted numbers, such as the layer."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", name), []).append(name)
    return groups


def listed(names: Iterable[str], most: int = 12) -> str:
    """Names for a message, one pattern to an indented line."""
    lines = [
        found[0] if len(found) == 1 else f"{pattern} ({len(found)}, such as {found[0]})"
        for pattern, found in by_pattern(names).items()
    ]
    if len(lines) > most:
        lines[most:] = [f"and {len(lines) - most} more"]
    return "".join(f"\n  {line}" for line in lines)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest choice, or else all of them."""
    import difflib

    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.7)
    return f"; did you mean {nearest[0]!r}?" if nearest else f"; the choices are {', '.join(choices) or 'none'}"
