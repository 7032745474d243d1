"""One driver's part in writing an output: claiming the destination or joining the same job, then committing."""

import functools
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata

from reshard.containers.files import OutputFile
from reshard.engine import commit, record
from reshard.engine.destination import (
    Contents,
    Recogniser,
    check_unchanged,
    other_job,
    refuse_occupied,
    refuse_own_inputs,
    survey,
)
from reshard.engine.manifest import MANIFEST, Job, digest, read_manifest
from reshard.engine.record import GUARD, Held, Record
from reshard.engine.verify import damaged_files
from reshard.errors import InputError, OccupiedError, RunError
from reshard.plan.planner import plan_files
from reshard.plan.tasks import Plan
from reshard.storage.base import ConflictError, Receipt, UploadGoneError, WritableStore, combined_crc
from reshard.storage.stores import concurrently, side_by_side
from reshard.units import show_size
from reshard.version import __version__

_WATCH_EVERY_S = 2.0


class TakenOverError(RunError):
    """Another driver has committed or cancelled the record that this one was writing for."""


class Transaction:
    """With no `files`, committing removes the output that is there."""

    def __init__(
        self,
        store: WritableStore,
        job: Job,
        files: Sequence[OutputFile],
        recognise: Recogniser,
        budget: int,
        overwrite: bool,
    ) -> None:
        self.store, self.job, self.files, self.recognise = store, job, files, recognise
        self.budget, self.overwrite = budget, overwrite
        self.plan: Plan = plan_files(files, store, budget)
        weights, markers = ([file.name for file in files if file.marker == marker] for marker in (False, True))
        self.waves = [weights, markers, [MANIFEST] if files else []]
        self.held: Held | None = None
        # Whether this driver joined a record that another had made.
        self.joined = False
        self._watched_at = time.monotonic()

    @property
    def record(self) -> Record:
        assert self.held is not None
        return self.held.record

    def _survey(self) -> Contents:
        """What this job would replace. Refuses what it may not."""
        names = [name for wave in self.waves for name in wave]
        contents = survey(self.store, names, self.recognise)
        refuse_own_inputs(self.store, [*names, *contents.names], self.job.inputs)
        is_ours = contents.manifest is not None and contents.manifest.identity == self.job.identity
        if contents.names and not (self.overwrite or is_ours):
            refuse_occupied(self.store, contents, self.job)
        return contents

    def _is_done(self, contents: Contents) -> bool:
        if contents.manifest is None or contents.manifest.identity != self.job.identity or not contents.whole:
            return False
        return not (self.overwrite and self._is_damaged)

    @functools.cached_property
    def _is_damaged(self) -> bool:
        manifest = read_manifest(self.store)
        return manifest is None or bool(damaged_files(self.store, manifest))

    def _refuse_rival(self, rival: Record) -> None:
        if rival.options != self.job.options and not self.overwrite:
            raise OccupiedError(
                f"{self.store.location.shown} is being written by {other_job(rival.options, self.job)}; "
                "--overwrite or `reshard clean` cancels that"
            )

    def check(self) -> bool:
        """Refuse what is in the way, without writing. Returns whether the output is there already."""
        for _ in range(3):
            held = record.load(self.store)
            if held and held.record.state != "writing":
                return False
            if held:
                self._refuse_rival(held.record)
            try:
                contents = self._survey()
            except InputError:
                if record.load(self.store) == held:
                    self._survey()
                continue
            return not held and self._is_done(contents)
        return False

    def require_space(self) -> None:
        free = self.store.free_nbytes()
        if free is not None and free < self.plan.nbytes:
            raise InputError(
                f"{self.store.location.shown} has {show_size(free)} free, and the output needs {show_size(self.plan.nbytes)}"
            )

    def open(self) -> bool:
        """Make or join a record. Returns false if the output is there already."""
        while self.held is None:
            with suppress(ConflictError):
                if (held := record.load(self.store)) and held.record.state != "writing":
                    commit.finish(self.store, held)
                    continue
                if held:
                    self._refuse_rival(held.record)
                try:
                    contents = self._survey()
                except InputError:
                    # What was in the way may be a twin's commit, begun or even ended since the record was read.
                    if record.load(self.store) != held:
                        continue
                    contents = self._survey()
                if held and not self._can_join(held.record):
                    commit.finish(self.store, held, cancel=True)
                elif held:
                    self.joined, self.held = True, self._with_uploads(held)
                elif self._is_done(contents):
                    return False
                else:
                    self.require_space()
                    self.held = self._with_uploads(record.save(self.store, self._new_record(), None))
        return True

    def _versions(self) -> dict[str, str]:
        return {"reshard": __version__} | ({"torch": metadata.version("torch")} if self.plan.computes else {})

    def _new_record(self) -> Record:
        plan, identity, options = self.plan, self.job.identity, dict(self.job.options)
        number = os.urandom(8).hex()
        return Record(
            number, "writing", identity, options, self._versions(), _boundaries(plan), plan.task_memory, self.waves
        )

    def _can_join(self, other: Record) -> bool:
        if other.identity != self.job.identity or other.versions != self._versions():
            return False
        plan = self.plan
        if other.task_memory != plan.task_memory:
            plan = plan_files(self.files, self.store, self.budget, other.task_memory)
        if plan.peak_memory > self.budget or _boundaries(plan) != other.boundaries:
            return False
        self.plan = plan
        return True

    def _with_uploads(self, held: Held) -> Held:
        """The record comes before its uploads, so that whoever closes it knows the names to abort."""
        if held.record.tokens is not None:
            return held
        self.held = held
        try:
            uploads = concurrently(
                lambda name: self.store.begin(name, self.plan.sizes.get(name, 0), held.record.staging),
                held.record.names,
                self.store.remote,
            )
            return record.save(self.store, held.record._replace(tokens=dict(uploads)), held)
        except ConflictError:
            self.held, now = None, record.load(self.store)
            if now is None or now.record.tokens != dict(uploads):
                concurrently(self.store.abort, uploads, self.store.remote)
            if now is None or now.record.id != held.record.id:
                commit.sweep(self.store, held.record.staging)
            raise

    def watch(self) -> None:
        """Now and then, make sure that this driver's work is still wanted."""
        if time.monotonic() - self._watched_at > _WATCH_EVERY_S:
            self._watched_at = time.monotonic()
            if self.taken_over():
                raise TakenOverError("another driver has taken the job over")

    def taken_over(self) -> bool:
        assert self.held is not None
        try:
            self.held.check(self.store)
        except ConflictError:
            return True
        return False

    def commit(self, receipts: Mapping[str, Sequence[Receipt]]) -> None:
        """Check that every byte is stored and no input has changed, then pass the commit point and finish."""
        store, held = self.store, self.held
        assert held is not None
        parts = {name: sorted(found) for name, found in receipts.items()}
        files = {name: (self.plan.sizes[name], combined_crc((p.crc, p.size) for p in parts[name])) for name in parts}
        small = {GUARD: f"reshard is replacing this folder's files ({held.record.id})\n".encode()}
        small |= {MANIFEST: self.job.manifest(files)} if self.files else {}

        def make_sure(name: str) -> None:
            if name in small:
                parts[name] = [receipt := store.put_part(held.record.upload(name), small[name])]
                files[name] = (receipt.size, receipt.crc)
            if store.intact(held.record.upload(name), parts[name], reread=False) != parts[name]:
                raise UploadGoneError(f"parts of {store.location.shown}/{name} were lost after they were written")

        _, _, contents = side_by_side(
            store.remote,
            lambda: concurrently(make_sure, held.record.names),
            lambda: check_unchanged(self.job.inputs),
            self._survey,
        )
        listed = {name: list(entry) for name, entry in sorted(files.items())}
        with suppress(ConflictError):
            self.held = record.save(store, held.record._replace(state="clearing", files=listed, old=contents.old), held)
        self.conclude()

    def conclude(self) -> None:
        """Help the record that this driver joined to its end, and succeed only if the output is this job's."""
        joined = self.record
        held = self.held if joined.state != "writing" else record.load(self.store)
        if held and held.record.id == joined.id:
            commit.finish(self.store, held)
        if joined.state == "writing" and not (held and held.record.id == joined.id and held.record.state == "writing"):
            # This driver's workers may have staged more after the record was closed.
            commit.sweep(self.store, joined.staging)
        manifest = read_manifest(self.store)
        if self.files and (manifest is None or manifest.identity != self.job.identity):
            raise RunError(
                f"the job at {self.store.location.shown} was cancelled or replaced by another process, or lost its parts"
            )

    def abandon(self) -> None:
        """Remove what a job that cannot succeed has staged."""
        if self.held and self.record.state == "writing":
            commit.finish(self.store, self.held, cancel=True)
            commit.sweep(self.store, self.record.staging)


def _boundaries(plan: Plan) -> str:
    return digest([task.parts for task in plan.tasks])
