"""YAML files that people write, checked against a model, with each fault named by its line."""

import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from reshard.errors import InputError, suggestion
from reshard.options import PathLike, keys_of
from reshard.storage.base import File
from reshard.storage.folder import open_path, read_text
from reshard.storage.location import Option
from reshard.units import MIB

M = TypeVar("M", bound=BaseModel)

MAX_NBYTES = 4 * MIB
MAX_VALUES = 200_000
_MOST_FAULTS = 5


class _Loader(yaml.SafeLoader):
    """Leaves a number as text where reading it would change what was meant: version 0.30, or step 0100."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_number = isinstance(node, yaml.ScalarNode) and node.tag.endswith((":int", ":float"))
        if is_number and re.fullmatch(r"\d+\.\d+0|0\d+|\d+(:\d+)+", node.value):
            return node.value
        return super().construct_object(node, deep)


def read_yaml(
    path: PathLike, model: type[M], storage_options: Mapping[str, Option] | None = None, inputs: set[File] | None = None
) -> tuple[M, str]:
    """The checked content of the file at a path or URL, and its text. The file is added to `inputs`."""
    folder, name = open_path(path, storage_options, inputs)
    if name is None:
        raise InputError(f"{folder} is a folder, not a YAML file")
    if (file := folder.need(name)).size > MAX_NBYTES:
        raise InputError(f"{file.shown} is larger than the limit of {MAX_NBYTES // MIB} MiB for a YAML file")
    text = read_text(file)
    return parse_yaml(text, model, file.shown), text


def parse_yaml(text: str, model: type[M], shown: str) -> M:
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            example = "source" if "source" in model.model_fields else keys_of(model)[0]
            raise InputError(f"{shown} must hold keys and values, such as `{example}: ...`")
        _refuse_repeats(root, shown)
        return model.model_validate(yaml.load(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{shown}, line {line}: not valid YAML: {problem}{_unseen(text, line)}") from None
    except ValidationError as error:
        assert root is not None
        faults = {_line(root, fault["loc"]): _explained(fault, model) for fault in reversed(error.errors())}
        faults |= {
            _line(root, f["loc"]): _explained(f, model) for f in error.errors() if f["type"] == "extra_forbidden"
        }
        lines = [f"{shown}, line {line}: {faults[line]}" for line in sorted(faults)]
        more = [f"and {len(lines) - _MOST_FAULTS} more lines"] if len(lines) > _MOST_FAULTS else []
        raise InputError("\n".join(lines[:_MOST_FAULTS] + more)) from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{shown} is not valid YAML: {error}") from None


def _unseen(text: str, line: int) -> str:
    """Text pasted from a web page brings spaces that YAML does not take for spaces. The parser may stop a line late."""
    for number, content in list(enumerate(text.split("\n"), 1))[max(0, line - 2) : line]:
        if found := re.search(r"[^\S \t\r]", content):
            return f"; line {number} has the character U+{ord(found[0]):04X} in place of a space"
    return ""


def _refuse_repeats(root: yaml.Node, shown: str) -> None:
    """PyYAML would keep the last of two equal keys. Walking every alias also bounds what they expand to."""
    pending = [root]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value in seen:
                    raise InputError(f"{shown}, line {key.start_mark.line + 1}: the key {key.value!r} is given twice")
                seen.add(key.value if isinstance(key, yaml.ScalarNode) else key)
                pending += [key, value]
    raise InputError(f"{shown} expands to more than the limit of {MAX_VALUES:,} values")


def _line(node: yaml.Node, path: Sequence[int | str]) -> int:
    line = node.start_mark.line
    for step in path:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
            node = node.value[step]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode) and (found := [pair for pair in node.value if pair[0].value == step]):
            line, node = found[0][0].start_mark.line, found[0][1]
    return int(line) + 1


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in typing.get_args(annotation):
        yield from _models_in(inner)


def _explained(fault: Mapping[str, Any], model: type[BaseModel]) -> str:
    key = ""
    for step in fault["loc"]:
        if field := model.model_fields.get(key):
            model = next(_models_in(field.annotation), model)
        key = step if step in keys_of(model) or fault["type"] == "extra_forbidden" else key
    if fault["type"] == "extra_forbidden":
        return f"unknown key {key!r}{suggestion(str(key), keys_of(model))}"
    if fault["type"] == "missing":
        return f"the key {key!r} is missing"
    if key and fault["input"] is None:
        return f"the key {key!r} has no value"
    if fault["type"] in ("model_type", "dict_type"):
        return f"{key}: expected keys and values, not {fault['input']!r}"
    return f"{key}{': ' * bool(key)}{fault['msg'].removeprefix('Value error, ')}"
