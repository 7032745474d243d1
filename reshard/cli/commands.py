"""The commands."""

import json
import os
from typing import Annotated, Any

import typer

from reshard import api
from reshard.cli.flags import app, command
from reshard.options import Checking, Comparing, ExportOptions, Options, Overrides, Reading, Submitting
from reshard.version import __version__

Source = Annotated[str, typer.Argument(metavar="SRC", help="A folder or weights file: a path, s3://, gs://, hf://...")]
Destination = Annotated[str, typer.Argument(metavar="DST", help="A local, s3:// or gs:// folder.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"reshard {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@command(Options)
def convert(src: Source, dst: Destination, **options: Any) -> object:
    """Convert a checkpoint to another layout, parallel size or dtype."""
    return api.convert(src, dst, **options)


@command(Reading)
def inspect(src: Source, **options: Any) -> object:
    """Describe a checkpoint from its headers: layout, family, dtypes, tensors and the --tp values that fit."""
    return api.inspect(src, **options)


@command(Checking)
def verify(dst: Destination, **options: Any) -> object:
    """Read an output again and check it against its reshard.json. Exits 1 if it is damaged."""
    return api.verify(dst, **options)


@command(Comparing)
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A checkpoint, as convert's SRC.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another, in any layout.")],
    **options: Any,
) -> object:
    """Compare two checkpoints as models, across layouts. Exits 1 if they differ."""
    return api.diff(a, b, **options)


@command(Checking)
def clean(dst: Destination, **options: Any) -> object:
    """Cancel an unfinished job and remove its leftovers, or finish a commit that had begun."""
    return api.clean(dst, **options)


@command(ExportOptions)
def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A training run: a folder of step folders.")],
    dst_root: Annotated[str, typer.Argument(metavar="DST_ROOT", help="The folder that gets step-<N>/ and LATEST.")],
    **options: Any,
) -> object:
    """Convert the newest complete step of a training run, then point DST_ROOT/LATEST at it."""
    return api.export(run, dst_root, **options)


@command(Overrides)
def run(
    job_file: Annotated[
        str, typer.Argument(metavar="JOB.yaml", help="A path or URL. `reshard schema` describes its keys.")
    ],
    **options: Any,
) -> object:
    """Run a job file: one source, one or several outputs. Flags take precedence over its keys."""
    return api.run(job_file, **options)


@command(Submitting, context_settings={"ignore_unknown_options": True})
def submit(
    arguments: Annotated[list[str], typer.Argument(metavar="ARGS", help="The command, such as: run job.yaml")],
    **options: Any,
) -> object:
    """Run another command as a Ray job on a cluster, follow its progress, and exit with its status."""
    return api.submit(arguments, **{"address": os.environ.get("RAY_API_SERVER_ADDRESS", ""), **options})


@app.command()
def schema() -> None:
    """Print the JSON Schema of job files, for editors."""
    from reshard.service.job_file import JobFile

    print(json.dumps(JobFile.model_json_schema(), indent=1))
