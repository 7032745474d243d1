"""Messages and progress on stderr, the result on stdout, and the exit status."""

import json
import logging
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import typer

from reshard.cli.render import render
from reshard.errors import ReshardError
from reshard.service.reports import RESULT_MARK, SUBMITTED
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


def _outcome(call: Callable[[], Any]) -> tuple[int, str, dict[str, Any]]:
    """A command's exit status, its text and its report."""
    handler, log = _Stderr(), logging.getLogger("reshard")
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    try:
        report = call()
        return getattr(report, "exit_code", 0), render(report), _finite(report.as_dict())
    except ReshardError as error:
        status, message, figures = error.exit_code, without_secrets(str(error)), error.report or {}
    except KeyboardInterrupt:
        status, message, figures = INTERRUPTED, "interrupted; the same command finishes the job", {}
    finally:
        handler.end_bar()
        log.removeHandler(handler)
    print(f"error: {message}", file=sys.stderr, flush=True)
    return status, "", {**figures, "status": "failed", "error": message}


def finish(call: Callable[[], Any], as_json: bool) -> None:
    """Run a command, print its result, and exit."""
    status, text, report = _outcome(call)
    if SUBMITTED in os.environ:
        print(RESULT_MARK + json.dumps({"exit_code": status, "text": text, "report": report}))
    elif as_json or text:
        print(json.dumps(report) if as_json else text)
    raise typer.Exit(status)
