"""Job files, nightly exports, and clusters."""

import shlex
from collections.abc import Sequence
from typing import Any

from reshard.api.entry import one_path, two_paths
from reshard.options import ExportOptions, Overrides, PathLike, Submitting, validated
from reshard.service.reports import JobReport, Report, Submission


@two_paths(ExportOptions)
def export(run: PathLike, dst_root: PathLike, **options: Any) -> Report:
    """Convert a training run's newest complete step into `dst_root/step-<N>`, then point `dst_root/LATEST` at it.

    Raises `StaleError`, after exporting, if that step is older than `max_age`.
    """
    from reshard.service.export import export

    checked = validated(ExportOptions, options)
    return export(run, [(dst_root, checked)], checked)[0]


@one_path(Overrides)
def run(job_file: PathLike, **options: Any) -> JobReport:
    """Run a job file. The keywords take precedence over its keys."""
    from reshard.service.job_file import run_job

    return run_job(job_file, validated(Overrides, options).model_dump(exclude_unset=True))


def submit(arguments: Sequence[str], *, address: str, no_wait: bool = False, install: bool = False) -> Submission:
    """Run a command line, such as `["run", "job.yaml"]`, as a Ray job. A job that fails has an `exit_code` above 0."""
    from reshard.service.submit import submit

    words = shlex.split(arguments) if isinstance(arguments, str) else [str(argument) for argument in arguments]
    return submit(words, validated(Submitting, {"address": address, "no_wait": no_wait, "install": install}))
