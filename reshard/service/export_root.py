"""A folder of exported steps, with the `LATEST` file that points at one of them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from reshard.engine import commit, record
from reshard.engine.manifest import Job, read_manifest
from reshard.engine.transaction import Transaction
from reshard.errors import InputError, RunError
from reshard.layouts.registry import checkpoint_files
from reshard.storage.base import STAGING, ConflictError, File, WritableStore
from reshard.storage.location import Location
from reshard.storage.stores import open_writable
from reshard.units import GIB

LATEST = "LATEST"
_STEP = re.compile(r"step-(0|[1-9][0-9]{0,17})")


def step_name(number: int) -> str:
    return f"step-{number}"


class Latest(NamedTuple):
    number: int
    file: File | None


class ExportRoot:
    """`run` names the training run. Only what was exported from it is ever deleted."""

    def __init__(self, location: Location, run: str) -> None:
        self.store, self.run = open_writable(location), run

    def mark(self, number: int) -> dict[str, Any]:
        """What an export adds to its job, by which later ones know it as their own."""
        return {"export": {"run": self.run, "step": number}}

    def latest(self) -> Latest:
        if (found := self.store.get(LATEST)) is None:
            return Latest(-1, None)
        if not (match := _STEP.fullmatch(found[0].decode("utf-8-sig", "replace").strip())):
            raise InputError(f"{found[1].shown} does not name a step, such as step-100; correct or remove it")
        return Latest(int(match[1]), found[1])

    def point_at(self, number: int, rolled_back: Latest | None = None) -> None:
        """Move `LATEST` forwards; or backwards, if it is still the one that was found to be ahead of the run."""
        while (latest := self.latest()).number < number or latest == rolled_back:
            with suppress(ConflictError):
                self.store.put(LATEST, f"{step_name(number)}\n".encode(), latest.file)
        self.store.settle([STAGING])

    def _is_own(self, options: Mapping[str, Any], number: int) -> bool:
        return bool(options.get("export") == self.mark(number)["export"])

    def tidy(self, keep: int | None) -> list[str]:
        """Below `LATEST`, clean unfinished exports and delete all but the newest ones. Returns those deleted."""
        numbers = [int(match[1]) for name in self.store.listing().folders if (match := _STEP.fullmatch(name))]
        latest, kept, pruned = self.latest().number, 1, []
        for number in sorted((number for number in numbers if number < latest), reverse=True):
            store = open_writable(self.store.location.child(step_name(number)))
            held = record.load(store)
            if held is None or self._is_own(held.record.options, number):
                commit.clean(store)
            if keep and (manifest := read_manifest(store)) and self._is_own(manifest.options, number):
                kept += 1
                if kept > keep and self.latest().number >= latest and self._remove(store, number):
                    pruned.append(store.location.shown)
            self.store.settle([step_name(number)])
        return pruned

    def _remove(self, store: WritableStore, number: int) -> bool:
        """Commit an empty output, so that the step stops looking loadable before its files go."""
        job = Job.of({**self.mark(number), "remove": True}, (), {})
        removal = Transaction(store, job, [], lambda folder: (checkpoint_files(folder)[0], []), GIB, overwrite=True)
        with suppress(RunError):  # Another export is at work on this step; the next one looks again.
            removal.open()
            removal.commit({})
        return read_manifest(store) is None
