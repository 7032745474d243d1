"""The Python API. Each keyword is the command line's flag of the same name; `--from` is `from_`."""

from reshard.api.checkpoints import clean, convert, diff, inspect, verify
from reshard.api.loading import load
from reshard.api.operations import export, run, submit
from reshard.api.upcycling import moe
from reshard.service.reports import (
    Cleaning,
    Comparison,
    Difference,
    Inspection,
    JobReport,
    Report,
    Submission,
    Verification,
)

__all__ = [
    "Cleaning",
    "Comparison",
    "Difference",
    "Inspection",
    "JobReport",
    "Report",
    "Submission",
    "Verification",
    "clean",
    "convert",
    "diff",
    "export",
    "inspect",
    "load",
    "moe",
    "run",
    "submit",
    "verify",
]
