"""Conversions: each is planned whole, from headers, before any is run."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from reshard.engine.driver import Outcome, choose_device, drive, project
from reshard.engine.manifest import Job
from reshard.engine.record import RECORD
from reshard.engine.transaction import Transaction
from reshard.errors import InputError, ReshardError, by_pattern
from reshard.layouts.registry import checkpoint_files
from reshard.options import Options, PathLike, Reading, Shaping
from reshard.service.reading import Opened, open_model, planning
from reshard.service.reports import SUBMITTED, Report, listed_drops
from reshard.service.shaping import lay_out, layout_settings, target_layout
from reshard.storage.location import Location
from reshard.storage.stores import open_writable
from reshard.units import show_size

log = logging.getLogger("reshard")

# Each destination, with its options.
Outputs = Sequence[tuple[PathLike, Options]]


def _byte_changing(options: Options) -> dict[str, Any]:
    """The options that change the output, spelt one way, with none that has its default."""
    fields = {*Reading.model_fields, *Shaping.model_fields} - {"src_option"}
    given = options.model_dump(include=fields, exclude_defaults=True) | {"to": target_layout(options).name}
    given |= {key: Location.parse(given[key]).shown for key in ("config", "adapter") if key in given}
    return given | ({"set": {key: str(value) for key, value in options.set.items()}} if options.set else {})


def destination_of(path: PathLike, options: Options) -> Location:
    location = Location.parse(path, options.dst_option)
    if SUBMITTED in os.environ and not location.scheme and not os.path.isabs(os.path.expanduser(path)):
        raise InputError(f"a submitted job runs in a temporary folder, so give {path} as an absolute path or a URL")
    return location


class Conversion:
    """One output, planned. `origin` names where the model came from, as part of the job's identity."""

    def __init__(self, opened: Opened, origin: Mapping[str, Any], destination: PathLike, options: Options) -> None:
        self.opened, self.origin, self.options = opened, origin, options
        self.layout, self.outcome = target_layout(options), Outcome()
        store = open_writable(destination_of(destination, options))
        self.output = lay_out(opened.model, options, store.location.shown)
        self.findings = self.output.model.findings
        family = self.output.model.family
        facts = {
            "family": family and family.name,
            "settings": layout_settings(options),
            "dropped": listed_drops(self.findings.dropped),
        }
        job = Job.of({**origin, **_byte_changing(options)}, opened.inputs, facts)
        budget = int(options.memory)
        self.transaction = Transaction(store, job, self.output.files, checkpoint_files, budget, options.overwrite)
        if self.transaction.plan.rereads:
            self.findings.note("some source bytes are read in several passes; a larger --memory would avoid that")
        self.is_done = self.transaction.check()
        if not self.is_done and not store.remote and not store.stat(RECORD):
            try:
                self.transaction.require_space()
            except InputError as error:
                if not options.dry_run:
                    raise
                self.findings.note(str(error))

    def report(self, status: str, started: float) -> Report:
        plan, outcome, model = self.transaction.plan, self.outcome, self.output.model
        return Report(
            status=status,
            source=str(self.origin["source"]),
            destination=self.transaction.store.location.shown,
            source_layout=self.opened.layout.name,
            layout=self.layout.name,
            family=model.family.name if model.family else None,
            loader=self.output.loader,
            source_bytes=sum(file.size for file in self.transaction.job.inputs),
            bytes_read=plan.nbytes_read if status == "planned" else outcome.bytes_read,
            bytes_written=plan.nbytes if status == "planned" else outcome.bytes_written,
            bytes_resumed=outcome.bytes_resumed,
            tensors=len(model.every_tensor()),
            files=len(plan.files),
            tasks=len(plan.tasks),
            stages=plan.stages,
            requests=plan.requests,
            peak_task_memory=plan.peak_memory,
            executor=outcome.executor,
            workers=outcome.workers,
            tasks_by_node=outcome.tasks_by_node,
            device=outcome.device,
            retries=outcome.retries,
            seconds=round(time.monotonic() - started, 3),
            starting_seconds=round(outcome.starting_seconds, 3),
            moving_seconds=outcome.moving_seconds,
            dropped=listed_drops(self.findings.dropped),
            left_behind=self.findings.left_behind,
            notes=self.findings.notes,
        )

    def announce(self) -> None:
        options, report = self.options, self.report("planned", 0)
        sizes = "".join(f", {size} {n}" for size in ("tp", "pp", "ep") if (n := getattr(options, size)) > 1)
        family = self.opened.model.family
        log.info("Found    %s (%s), %s at %s", family.name if family else "a model of no known family",
                 report.source_layout, show_size(report.source_bytes), report.source)  # fmt: skip
        log.info("Writing  %s%s%s: %d files, %s to %s", report.layout, sizes, f", {options.dtype}" * bool(options.dtype),
                 report.files, show_size(report.bytes_written), report.destination)  # fmt: skip
        log.info("Loads in %s", report.loader)
        for rule in dict.fromkeys(self.findings.dropped.values()):
            patterns = list(by_pattern(name for name, why in self.findings.dropped.items() if why == rule))
            log.info("Dropped  %s (%s)", _some(patterns), rule)
        if report.left_behind:
            log.info("Left     %s (--include takes more)", _some(report.left_behind))
        for note in report.notes:
            log.info("Note     %s", note)

    def run(self, session: ExitStack, started: float) -> Report:
        self.announce()
        mode = project(self.transaction, self.options, self.outcome)
        if self.is_done:
            return self.report("unchanged", started)
        if self.options.dry_run:
            if mode in ("off", "local"):
                self.outcome.device = choose_device(self.options, self.transaction.plan.computes, on_ray=False)
            return self.report("planned", started)
        try:
            drive(self.transaction, self.options, self.outcome, session)
        except ReshardError as error:
            error.report = self.report("failed", started).as_dict()
            raise
        return self.report("unchanged" if self.outcome.unchanged else "done", started)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def plan_all(opened: Opened, origin: Mapping[str, Any], outputs: Outputs) -> list[Conversion]:
    conversions = [Conversion(opened, origin, destination, options) for destination, options in outputs]
    places = [conversion.transaction.store.resolve("") for conversion in conversions]
    for conversion, place in zip(conversions, places):
        if places.count(place) > 1:
            raise InputError(f"two outputs go to {conversion.transaction.store.location.shown}")
    return conversions


def run_all(conversions: Sequence[Conversion], started: float) -> list[Report]:
    with ExitStack() as session:
        return [conversion.run(session, started) for conversion in conversions]


def convert(source: PathLike, destination: PathLike, options: Options) -> Report:
    started = time.monotonic()
    with planning():
        target_layout(options)
        origin = {"source": Location.parse(source).shown}
        conversion = Conversion(open_model(source, options), origin, destination, options)
    return run_all([conversion], started)[0]
