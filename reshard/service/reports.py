"""What the commands return. `as_dict` gives the object that `--json` prints."""

from dataclasses import asdict, dataclass, field
from typing import Any

# `submit` sets this variable in its job, which then puts its result on one marked line of the job's log.
SUBMITTED = "RESHARD_SUBMITTED"
RESULT_MARK = "reshard-result: "


class _Reported:
    def as_dict(self) -> dict[str, Any]:
        return asdict(self)  # type: ignore[call-overload,no-any-return]


@dataclass
class Report(_Reported):
    """One output. Under `dry_run`, bytes are projected; otherwise they are counted in this run."""

    # "done", "unchanged" (the output was there already), "planned" or "failed".
    status: str
    source: str
    destination: str
    source_layout: str
    layout: str
    family: str | None
    loader: str
    source_bytes: int
    bytes_read: int
    bytes_written: int
    bytes_resumed: int
    tensors: int
    files: int
    tasks: int
    stages: int
    requests: int
    peak_task_memory: int
    executor: str
    workers: int
    # On Ray, by the start of each node's id.
    tasks_by_node: dict[str, int]
    device: str
    retries: int
    seconds: float
    starting_seconds: float
    moving_seconds: float
    dropped: list[dict[str, str]]
    left_behind: list[str]
    notes: list[str]
    step: int | None = None
    # The newer steps that an export passed over, each with the reason; and the exports that it deleted.
    skipped: dict[str, str] = field(default_factory=dict)
    pruned: list[str] = field(default_factory=list)


@dataclass
class JobReport:
    """The outputs of a job file."""

    outputs: list[Report]

    @property
    def status(self) -> str:
        return next(s for s in ("planned", "done", "unchanged") if any(output.status == s for output in self.outputs))

    def as_dict(self) -> dict[str, Any]:
        """The last output's report, with the counts summed over all outputs, and each one's own under `outputs`."""
        each = [output.as_dict() for output in self.outputs]
        counts = ("bytes_read", "bytes_written", "bytes_resumed", "files", "tasks", "stages", "requests", "retries")
        totals = {key: sum(report[key] for report in each) for key in counts}
        return {**each[-1], **totals, "status": self.status, "outputs": each}


@dataclass
class Submission:
    # "submitted", or the status of the command's own report.
    status: str
    job_id: str
    exit_code: int
    # What the command printed, and its report.
    text: str
    report: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        return {**self.report, "status": self.status, "job_id": self.job_id}


@dataclass
class Inspection(_Reported):
    source: str
    layout: str
    family: str | None
    model_type: str | None
    parallel: dict[str, int]
    # Elements by dtype.
    dtypes: dict[str, int]
    source_bytes: int
    parameters: int
    tensors: int
    # For each name pattern: its count, dtype and shape.
    groups: list[dict[str, Any]]
    valid_tp: list[int]
    dropped: list[dict[str, str]]
    notes: list[str]


@dataclass
class Verification(_Reported):
    # "ok" or "damaged".
    status: str
    destination: str
    files: int
    bytes_read: int
    # What is wrong, by file.
    faults: dict[str, str]

    @property
    def exit_code(self) -> int:
        return int(not self.ok)

    @property
    def ok(self) -> bool:
        return not self.faults


@dataclass
class Difference:
    name: str
    reason: str
    max_abs_difference: float | None = None


@dataclass
class Comparison(_Reported):
    # "equal" or "different".
    status: str
    tensors: int
    differences: list[Difference]

    @property
    def exit_code(self) -> int:
        return int(not self.equal)

    @property
    def equal(self) -> bool:
        return not self.differences


@dataclass
class Cleaning(_Reported):
    # "cancelled", "finished" (a commit that had begun), "swept" or "nothing".
    status: str
    destination: str


def listed_drops(dropped: dict[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "rule": rule} for name, rule in dropped.items()]
