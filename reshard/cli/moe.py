"""The `moe` command."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from reshard import api
from reshard.cli.commands import Destination
from reshard.cli.flags import command
from reshard.options import Options
from reshard.service.mergekit_flags import MergekitFlags

Recipe = Annotated[str, typer.Argument(metavar="CONFIG.yml", help="A mergekit-moe config: a path or URL.")]

_SHORT = {"num_threads": ["-j"], "verbose": ["-v"]}


def _with_mergekit_flags(function: Callable[..., object]) -> Callable[..., object]:
    """Unlike our own switches, mergekit's have a `--no-` form."""
    *parameters, rest = inspect.signature(function).parameters.values()
    for name, field in MergekitFlags.model_fields.items():
        flag, counted = name.replace("_", "-"), name == "verbose"
        kind = bool if field.annotation is bool else int if counted else str | None
        names = [f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}", *_SHORT.get(name, ())]
        hidden = field.description == MergekitFlags.model_fields["verbose"].description
        option = typer.Option(*names, help=field.description, count=counted, show_default=False, hidden=hidden)
        annotation = Annotated[kind, option]  # type: ignore[valid-type]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=field.default)
        )
    function.__signature__ = inspect.Signature([*parameters, rest])  # type: ignore[attr-defined]
    return function


@command(Options)
@_with_mergekit_flags
def moe(recipe: Recipe, dst: Destination, **options: Any) -> object:
    """Make a mixture of experts from dense models, as mergekit-moe does. Its other flags are accepted too."""
    return api.moe(recipe, dst, **options)
