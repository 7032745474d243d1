"""Where a family's tensors lie among the stored names: at the top, without their prefix, or inside a wrapper."""

import re
import shlex
from collections.abc import Collection

from reshard.families.model import Model
from reshard.families.schema import HEAD, Config, Family

_HEAD = "lm_head.weight"
_ANY_EMBEDDING = re.compile(
    r"(?:^|(?<=\.))(?:embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|shared)\.weight$"
)


def is_wrapper(config: Config) -> bool:
    """Whether the config is of a text model with more around it, such as a vision tower."""
    return any(isinstance(config.get(key), dict) for key in ("text_config", "vision_config"))


def _embedding(family: Family) -> str:
    return family.embedding.template.format(param="weight")


def _starts(names: Collection[str], end: str) -> list[str]:
    """What comes before `end`, in the names that end so."""
    return [name.removesuffix(end) for name in names if name == end or name.endswith("." + end)]


def _head_beside(start: str, prefix: str, head: str, names: Collection[str]) -> str:
    """The head is beside the text model (`language_model.lm_head`), or else at the top."""
    beside = start.removesuffix(prefix) + head if start.endswith("." + prefix) else head
    return head if head in names and beside not in names else beside


def find_prefixes(model: Model, names: Collection[str]) -> dict[str, str] | None:
    """`Model.prefixes` for these names. None for a wrapper that does not hold exactly one such text model."""
    family = model.family
    assert family is not None
    bare = _embedding(family).removeprefix(family.prefix)
    if not is_wrapper(model.config):
        is_bare = family.prefix and bare in names and not any(name.startswith(family.prefix) for name in names)
        return {family.prefix: ""} if is_bare else {}
    if len(starts := _starts(names, bare)) != 1:
        return None
    prefixes = {family.prefix: starts[0]}
    if HEAD in model.axes:
        head = family.name_of(HEAD)
        prefixes = {
            head.removesuffix("weight"): _head_beside(starts[0], family.prefix, head, names).removesuffix("weight")
        } | prefixes
    return {ours: theirs for ours, theirs in prefixes.items() if ours != theirs}


def is_around(model: Model, name: str) -> bool:
    """Whether a tensor is a wrapper's own, outside the text model. Every rank gets those whole."""
    inside = model.as_stored(model.family.prefix) if model.family else ""
    return is_wrapper(model.config) and not (inside and name.startswith(inside))


def ends_of(model: Model, names: Collection[str]) -> tuple[str, str]:
    """The stored names of the embedding and of the head, which may be absent. With no family, by convention."""
    if family := model.family:
        heads = [model.name_of(HEAD)] if HEAD in model.axes else [""]
        heads += [model.as_stored(f"{name}.weight") for role, name in family.other_names.items() if role == HEAD.role]
        return model.as_stored(_embedding(family)), next((head for head in heads if head in names), heads[0])
    found = [match for match in map(_ANY_EMBEDDING.search, names) if match]
    if len(found) != 1:
        return "", _HEAD
    embed = found[0].string
    return embed, _head_beside(embed[: found[0].start()], "model.", _HEAD, names)


def ways_in(family: Family, names: Collection[str]) -> list[str]:
    """The flags that would each bring the embedding to where the family has it."""
    embed = _embedding(family)
    if starts := _starts(names, embed):
        return [f"--select {shlex.quote(start[:-1])}" for start in sorted(starts) if start]
    bare = embed.removeprefix(family.prefix)
    return [f"--rename {shlex.quote(f'{start}={family.prefix}')}" for start in _starts(names, bare) if start]
