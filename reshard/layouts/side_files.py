"""The files that travel beside the weights: by an allow-list, since training folders also hold tokens and logs."""

import json
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from reshard.containers.files import OutputFile, copied
from reshard.errors import InputError
from reshard.families.model import Model
from reshard.layouts.source import Source
from reshard.storage.base import STAGING, File
from reshard.storage.folder import Folder, read_text

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tekken.json",
    "*.model",
    "tokenizer.model.v[0-9]*",
    "*.tiktoken",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_MODEL_FILES = ("generation_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_MODEL_FILES += ("processor_config.json",)  # type: ignore[assignment]
_QUANTISATION_FILES = ("quantize_config.json", "hf_quant_config.json")
_PAPERS = ("readme", "readme.*", "license*", "licence*", "notice", "notice.*", "use_policy.*")
# What the job writes itself, or would mistake for its own.
_OURS = ("config.json", "reshard.json", "*.index.json", "INCOMPLETE.safetensors")


def _paths(folder: Folder, patterns: Sequence[str], above: str = "") -> Iterator[str]:
    """Every file at the top, and those in the subfolders that a pattern names."""
    yield from (above + name for name in folder.files)
    depth = above.count("/")
    for name in folder.folders:
        below = [pattern.split("/") for pattern in patterns if pattern.count("/") > min(depth, pattern.count("/") - 1)]
        wanted = any(len(parts) > 1 and fnmatchcase(name, parts[min(depth, len(parts) - 1)]) for parts in below)
        if wanted and name != STAGING and depth < 8:
            yield from _paths(folder.sub(name), patterns, f"{above}{name}/")


def _fits(path: str, patterns: Sequence[str]) -> bool:
    hidden = any(part.startswith(".") for part in path.split("/"))
    return any(p == path or (fnmatchcase(path, p) and ("/" in p) == ("/" in path) and not hidden) for p in patterns)


def _stays_inside(folder: Folder, path: str) -> bool:
    """A link may leave the folder only for a Hub cache's blobs, or for its namesake in another model's folder."""
    if folder.location.scheme:
        return True
    root = os.path.realpath(folder.location.url)
    home, name = os.path.split(os.path.realpath(os.path.join(root, path)))
    if os.path.commonpath([root, home]) == root:
        return True
    if os.path.basename(home) == "blobs":
        return os.path.isdir(os.path.join(os.path.dirname(home), "snapshots"))
    markers = ("config.json", "tokenizer_config.json")
    return name == os.path.basename(path) and any(os.path.isfile(os.path.join(home, marker)) for marker in markers)


def allowed_files(folder: Folder, patterns: Sequence[str]) -> dict[str, File]:
    """The files of a folder that the patterns let travel. They become inputs of the job."""
    paths = [path for path in _paths(folder, patterns) if _fits(path, patterns) and not _fits(path, _OURS)]
    return {path: folder.need(path) for path in paths if _stays_inside(folder, path)}


def has_tokenizer(model: Model) -> bool:
    return any(_fits(name, TOKENIZER_FILES) for name in model.side_files)


def gather_side_files(source: Source, model: Model) -> Model:
    """A tokenizer comes whole from the first folder that has one; any other file from the first that has it."""
    homes = [*source.homes, *([source.given_config[0]] if source.given_config else [])]
    patterns = [*_MODEL_FILES, *_QUANTISATION_FILES, *(["*.py"] if model.config.get("auto_map") else [])]
    weights = set(source.folder.inputs)
    for home in homes:
        own = home in source.homes
        papers = [name for name in home.files if own and _fits(name.lower(), _PAPERS)]
        wanted = [*patterns, *papers, *(source.options.include if own else ())]
        found = allowed_files(home, wanted if has_tokenizer(model) else [*wanted, *TOKENIZER_FILES])
        found = {
            path: file for path, file in found.items() if file not in weights or not _fits(path, ["*.safetensors"])
        }
        model = model.but(side_files={**found, **model.side_files})
    if idle := [
        pattern for pattern in source.options.include if not any(_fits(p, [pattern]) for p in model.side_files)
    ]:
        raise InputError(f"--include {idle[0]!r} matches no side file in {source.folder}")
    if config := source.config_file():
        model = model.but(side_files={**model.side_files, "config.json": read_text(config).encode()})
    used = {file.shown for file in source.folder.inputs}
    for home in source.homes:
        source.findings.left_behind += [
            name for name, file in home.files.items() if file.shown not in used and name != "reshard.json"
        ]
        inner = {name: f"{home}/{name}/" for name in home.folders}
        source.findings.left_behind += [f"{n}/" for n, url in inner.items() if not any(u.startswith(url) for u in used)]
    return model


def json_file(name: str, value: object, marker: bool = True) -> OutputFile:
    return OutputFile(name, [(json.dumps(value, indent=2) + "\n").encode()], marker)


def _says(text: File | bytes | None, config: object) -> bool:
    try:
        return isinstance(text, bytes) and json.loads(text) == config
    except ValueError:  # A trainer's own config need not be JSON.
        return False


def side_outputs(model: Model) -> list[OutputFile]:
    """The side files and the config, which keeps its bytes unless the job has changed what it says."""
    files = dict(model.side_files)
    original = files.pop("config.json", None)
    if not model.config.get("quantization_config"):
        files = {
            name: content for name, content in files.items() if name not in _QUANTISATION_FILES or not model.family
        }
    outputs = [
        OutputFile(n, [item]) if isinstance(item, bytes) else copied(n, item) for n, item in sorted(files.items())
    ]
    if isinstance(original, bytes) and _says(original, model.config):
        return [*outputs, OutputFile("config.json", [original], marker=True)]
    return [*outputs, json_file("config.json", model.config)] if model.config else outputs
