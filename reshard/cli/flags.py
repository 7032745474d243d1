"""Commands whose flags are made from an options model."""

import inspect
import re
import typing
from collections.abc import Callable
from typing import Annotated, Any

import typer
from pydantic import BaseModel

from reshard.cli.console import finish

app = typer.Typer(
    help="Convert model checkpoints between parallel layouts, formats and dtypes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _parameter(name: str, kind: Any, option: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=Annotated[kind, option], default=default)


def _flags(model: type[BaseModel]) -> list[inspect.Parameter]:
    """Every value arrives as text, and the model checks it, so flags, job files and calls fail alike."""
    flags = []
    for name, field in model.model_fields.items():
        repeats = typing.get_origin(field.annotation) in (list, dict)
        kind = bool if field.annotation is bool else list[str] | None if repeats else str | None
        text = f"{field.description}{' Repeats.' if repeats else ''}"
        flag = "--" + name.removesuffix("_").replace("_", "-")
        option = typer.Option(flag, metavar=field.title, help=text, show_default=False)
        flags.append(_parameter(name, kind, option, False if kind is bool else None))
    return flags


def command(model: type[BaseModel] | None = None, **settings: Any) -> Callable[[Callable[..., Any]], None]:
    """Register a function that returns a report. Flags that were given reach it as `**options`."""

    def register(function: Callable[..., Any]) -> None:
        def run(json: bool, **values: Any) -> None:
            given = {k: v for k, v in values.items() if k in own or (v is not None and v is not False and v != [])}
            finish(lambda: function(**given), json)

        declared = inspect.signature(function).parameters.values()
        own = {parameter.name: parameter for parameter in declared if parameter.kind != parameter.VAR_KEYWORD}
        as_json = _parameter("json", bool, typer.Option("--json", help="Print one JSON object on stdout."), False)
        parameters = [*own.values(), *(_flags(model) if model else ()), as_json]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        summary = re.split(r"[.:] ", function.__doc__ or "")[0].rstrip(".") + "."
        app.command(function.__name__, help=function.__doc__, short_help=summary, **settings)(run)

    return register
