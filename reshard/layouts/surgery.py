"""Changes to stored names before any rule sees them: wrappers, `--select`, `--drop` and `--rename`."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from reshard.errors import InputError
from reshard.families.model import Findings
from reshard.layouts.base import Named
from reshard.options import Reading
from reshard.tensors.tensor import Tensor

# DistributedDataParallel wraps only the whole model; torch.compile, FSDP and checkpointing wrap any module.
_WRAPPERS = re.compile(
    r"^(?:module\.|_orig_mod\.)+|(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


def _unwrapped(name: str, findings: Findings) -> str:
    if "mod" not in name.replace("model", ""):
        return name
    for wrapper in _WRAPPERS.findall(name):
        findings.note(f"removed the wrapper {wrapper!r} from tensor names")
    return _WRAPPERS.sub("", name)


def operate(
    tensors: Mapping[str, Tensor], options: Reading, matched: set[tuple[str, str]], findings: Findings
) -> Named:
    """A pattern may use a name as it is stored, or as the steps before have left it."""
    origins: dict[str, str] = {}
    for stored in tensors:
        name = _unwrapped(stored, findings)
        if options.select is not None:
            prefix = options.select.removesuffix(".") + "."
            if not (selected := [text for text in (stored, name) if text.startswith(prefix)]):
                findings.drop([stored], "--select")
                continue
            matched.add(("--select", options.select))
            name = _unwrapped(selected[0][len(prefix) :], findings)
        if globs := [p for p in options.drop if any(p == text or fnmatchcase(text, p) for text in (stored, name))]:
            matched.update(("--drop", glob) for glob in globs)
            findings.drop([stored], f"--drop {globs[0]}")
            continue
        if old := max((old for old in options.rename if name.startswith(old)), key=len, default=None):
            matched.add(("--rename", old))
            name = options.rename[old] + name[len(old) :]
        if name in origins:
            raise InputError(f"{origins[name]} and {stored} would both be named {name}")
        origins[name] = stored
    if tensors and not origins and options.select is not None and ("--select", options.select) not in matched:
        starts = ", ".join(sorted({name.partition(".")[0] for name in tensors})[:12])
        raise InputError(f"--select {options.select!r} matches no tensor; the names start with {starts}")
    return {name: tensors[stored] for name, stored in origins.items()}
