"""Changes to stored names before any rule sees them: wrappers, `--select`, `--drop` and `--rename`."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from reshard.errors import InputError, by_pattern, listed
from reshard.families.model import Findings
from reshard.layouts.base import Named
from reshard.layouts.scales import weight_of
from reshard.options import Reading
from reshard.tensors.tensor import Tensor

# DistributedDataParallel and peft wrap only the whole model; torch.compile, FSDP and checkpointing wrap any module.
_ANY_MODULE = r"(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
_WRAPPERS = re.compile(rf"^(?:module\.|base_model\.(?:{_ANY_MODULE})*model\.|{_ANY_MODULE})+|(?<=\.){_ANY_MODULE}")


def _unwrapped(name: str, findings: Findings) -> str:
    if "_mod" not in name and not name.startswith("module."):
        return name
    for wrapper in _WRAPPERS.findall(name):
        findings.note(f"removed the wrapper {wrapper!r} from tensor names")
    return _WRAPPERS.sub("", name)


def renamed(name: str, renames: Mapping[str, str]) -> tuple[str, str] | None:
    """The longest old prefix that fits a name, and the new name."""
    old = max((old for old in renames if name.startswith(old)), key=len, default=None)
    return None if old is None else (old, renames[old] + name[len(old) :])


def operate(
    tensors: Mapping[str, Tensor], options: Reading, matched: set[tuple[str, str]], findings: Findings
) -> Named:
    """A pattern may use a name as it is stored, or as the steps before have left it."""
    origins: dict[str, str] = {}
    collisions = []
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
        if options.rename and (change := renamed(name, options.rename) or renamed(stored, options.rename)):
            matched.add(("--rename", change[0]))
            name = _unwrapped(change[1], findings)
        if origins.setdefault(name, stored) != stored:
            collisions.append(f"{origins[name]} and {stored} would both be named {name}")
    if collisions:
        raise InputError(f"names collide; --drop leaves one side out, and --select takes one:{listed(collisions)}")
    if tensors and options.select is not None and ("--select", options.select) not in matched:
        starts = ", ".join(sorted({name.partition(".")[0] for name in tensors})[:12])
        raise InputError(f"--select {options.select!r} matches no tensor; the names start with {starts}")
    if options.drop:
        kept = set(origins.values())
        orphans = [name for name, stored in origins.items() if weight_of(stored, tensors) not in kept]
        findings.drop(map(origins.pop, orphans), "the scale of a dropped weight")
    return {name: tensors[stored] for name, stored in origins.items()}


def flags_for(flag: str, names: Iterable[str], others: Collection[str]) -> str:
    """Flags to paste, whose globs match all of the `names` and none of the `others`."""
    taken = {pattern[: dot.end()] for pattern in by_pattern(others) for dot in re.finditer(r"\.", pattern)}
    globs: dict[str, None] = {}
    for pattern, found in by_pattern(sorted(names)).items():
        starts = (pattern[: dot.end()] for dot in re.finditer(r"\.", pattern))
        glob = next((start + "*" for start in starts if start not in taken), pattern)
        if glob not in globs and any(fnmatchcase(other, glob) for other in others):
            # Others differ from these only in a number, as with a layer too many.
            starts = (name[: dot.end()] for name in found for dot in re.finditer(r"\.\d+\.", name))
            free = [start for start in dict.fromkeys(starts) if not any(other.startswith(start) for other in others)]
            covered = all(name.startswith(tuple(free)) for name in found)
            globs |= dict.fromkeys([start + "*" for start in free] if covered else found)
        else:
            globs[glob] = None
    return " ".join(f"{flag} {shlex.quote(glob)}" for glob in globs)
