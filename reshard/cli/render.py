"""Reports as text."""

from functools import singledispatch

from reshard.service.reports import Cleaning, Comparison, Inspection, JobReport, Report, Submission, Verification
from reshard.units import show_size


@singledispatch
def render(report: object) -> str:
    raise NotImplementedError(type(report))


@render.register
def _(report: Report) -> str:
    step = "" if report.step is None else f"Step {report.step}. "
    read, written = show_size(report.bytes_read), show_size(report.bytes_written)
    pruned = "".join(f"\nDeleted {name}" for name in report.pruned)
    if report.status == "unchanged":
        return f"{step}{report.destination} holds this job's output already; nothing to do.{pruned}"
    workers = f"{report.workers or 'all available'} {'Ray actors' if report.executor == 'ray' else 'threads'}"
    workers = workers.removesuffix("s") if report.workers == 1 else workers
    if report.status == "planned":
        return (
            f"{step}Would read {read} in {report.requests:,} requests and write {written}: {report.tasks:,} tasks in "
            f"{report.stages} stages on {workers}, at most {show_size(report.peak_task_memory)} a task. Nothing was written."
        )
    return f"{step}Done in {report.seconds:.1f} s on {workers}: read {read}, wrote {written} to {report.destination}{pruned}"


@render.register
def _(report: JobReport) -> str:
    return "\n".join(map(render, report.outputs))


@render.register
def _(report: Submission) -> str:
    return report.text


@render.register
def _(report: Inspection) -> str:
    facts = {
        "layout": ", ".join([report.layout, *(f"{key} {size}" for key, size in report.parallel.items())]),
        "family": report.family or f"none known (model type {report.model_type})",
        "size": f"{show_size(report.source_bytes)}, {report.parameters:,} parameters in {report.tensors:,} tensors",
        "dtypes": ", ".join(f"{name} {count / max(1, report.parameters):.1%}" for name, count in report.dtypes.items()),
        "--tp": ", ".join(map(str, report.valid_tp)),
    }
    lines = [f"{key:8}{value}" for key, value in facts.items()]
    lines += [f"note    {note}" for note in report.notes]
    rules = [entry["rule"] for entry in report.dropped]
    lines += [f"dropped {rules.count(rule)} tensors: {rule}" for rule in dict.fromkeys(rules)]
    width = max(len(group["pattern"]) for group in report.groups)
    rows = [f"{g['count']:>6} x {g['pattern']:{width}}  {g['dtype']:7} {g['shape']}" for g in report.groups]
    return "\n".join([*lines, "", *rows])


@render.register
def _(report: Verification) -> str:
    if report.ok:
        return f"OK: {report.files} files, {show_size(report.bytes_read)}, match reshard.json."
    return "\n".join(f"{name} {fault}" for name, fault in report.faults.items())


@render.register
def _(report: Comparison) -> str:
    if report.equal:
        return f"Equal: all {report.tensors:,} tensors are the same, bit for bit."
    lines = [
        f"{d.name}: {d.reason}" + ("" if d.max_abs_difference is None else f", by at most {d.max_abs_difference:.6g}")
        for d in report.differences
    ]
    return "\n".join([*lines, f"{len(lines):,} of {report.tensors:,} tensors differ."])


@render.register
def _(report: Cleaning) -> str:
    return {
        "cancelled": "Cancelled the unfinished job at {}, and removed what it had staged.",
        "finished": "Finished the commit that had begun at {}.",
        "swept": "Removed an ended job's leftovers at {}.",
        "nothing": "Nothing to clean at {}.",
    }[report.status].format(report.destination)
