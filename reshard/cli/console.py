"""Messages and progress on stderr, the result on stdout, and the exit status."""

import json
import logging
import math
import sys
from collections.abc import Callable
from typing import Any

import typer

from reshard.cli.render import render
from reshard.errors import ReshardError
from reshard.storage.location import without_secrets

INTERRUPTED = 130


class _Stderr(logging.Handler):
    """A bar on a terminal, and plain lines anywhere else."""

    def __init__(self) -> None:
        super().__init__(logging.DEBUG if sys.stderr.isatty() else logging.INFO)
        self.bar: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.level == logging.DEBUG and hasattr(record, "total"):
            self._draw(record)
        elif record.levelno >= logging.INFO:
            print(record.getMessage(), file=sys.stderr, flush=True)

    def _draw(self, record: Any) -> None:
        if record.done >= record.total:
            self.end_bar()
            return
        if self.bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

            columns = BarColumn(), TextColumn("{task.description}", markup=False)
            self.bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self.bar.add_task("")
            self.bar.start()
        self.bar.update(
            self.bar.task_ids[0], completed=record.done, total=record.total, description=record.getMessage()
        )

    def end_bar(self) -> None:
        if self.bar:
            self.bar.stop()
        self.bar = None


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def finish(call: Callable[[], Any], as_json: bool) -> None:
    """Run a command, print its report, and exit."""
    handler, log = _Stderr(), logging.getLogger("reshard")
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    try:
        report = call()
    except (ReshardError, KeyboardInterrupt) as error:
        handler.end_bar()
        failed = isinstance(error, ReshardError)
        message = without_secrets(str(error)) if failed else "interrupted; the same command finishes the job"
        print(f"error: {message}", file=sys.stderr)
        if as_json:
            print(json.dumps({**(getattr(error, "report", None) or {}), "status": "failed", "error": message}))
        raise typer.Exit(getattr(error, "exit_code", INTERRUPTED)) from None
    finally:
        handler.end_bar()
        log.removeHandler(handler)
    print(json.dumps(_finite(report.as_dict())) if as_json else render(report))
    raise typer.Exit(1 if getattr(report, "status", "") in ("damaged", "different") else 0)
