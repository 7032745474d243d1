"""Exporting the newest complete step of a training run."""

import time

from reshard.errors import InputError, OccupiedError, StaleError
from reshard.options import PathLike, Retention
from reshard.service.convert import Outputs, destination_of, plan_all, run_all
from reshard.service.export_root import LATEST, ExportRoot, step_name
from reshard.service.reading import planning
from reshard.service.reports import JobReport, Report
from reshard.service.shaping import target_layout
from reshard.service.steps import newest_complete
from reshard.storage.location import Location
from reshard.storage.stores import open_store


def export(run: PathLike, outputs: Outputs, retention: Retention) -> list[Report]:
    """All outputs take the same step, and no `LATEST` moves until all are complete."""
    started = time.monotonic()
    with planning():
        for _, options in outputs:
            target_layout(options)
        roots = [ExportRoot(destination_of(path, options), Location.parse(run).shown) for path, options in outputs]
        for root in roots:
            if root.store.resolve("") == open_store(Location.parse(run, outputs[0][1].src_option)).resolve(""):
                raise InputError(
                    f"{root.store.location.shown} is the run itself, where an export would pass for one of its steps; "
                    "choose another folder"
                )
        # Read before the run is: an export that overtakes this one must not look like a rollback.
        before = [root.latest() for root in roots]
        step = newest_complete(run, outputs[0][1])
        if retention.max_age is not None and not step.saved_at:
            raise InputError(f"--max-age: the store of {step.folder} does not tell when its files were written")
        for root, latest, (_, options) in zip(roots, before, outputs):
            if latest.number > step.number and not options.overwrite:
                raise InputError(
                    f"{root.store.location.shown}/{LATEST} is at step {latest.number}, ahead of the run's newest complete "
                    f"step, {step.number}. If the run was rolled back, --overwrite exports that and moves {LATEST} there"
                )
        name = step_name(step.number)
        steps = [(root.store.location.child(name).url, options) for root, (_, options) in zip(roots, outputs)]
        try:
            conversions = plan_all(step.opened, {"source": str(step.folder), **roots[0].mark(step.number)}, steps)
        except OccupiedError as error:
            raise OccupiedError(f"step {step.number} is there already; was the run rolled back? {error}") from None
    reports = run_all(conversions, started)
    for root, latest, report in zip(roots, before, reports):
        report.step, report.skipped = step.number, step.skipped
        if not outputs[0][1].dry_run:
            root.point_at(step.number, latest if latest.number > step.number else None)
    for root, report in zip(roots, [] if outputs[0][1].dry_run else reports):
        report.pruned = root.tidy(retention.keep)
    if retention.max_age is not None and (age := time.time() - step.saved_at) > float(retention.max_age):
        stale = StaleError(
            f"the newest complete step, {step.number}, is {age / 3600:.1f} h old, and --max-age allows "
            f"{float(retention.max_age) / 3600:.1f} h; has the training run stopped?"
        )
        stale.report = JobReport(reports).as_dict()
        raise stale
    return reports
