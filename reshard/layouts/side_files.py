"""The files that travel beside the weights: by an allow-list, since training folders also hold tokens and logs."""

import json
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from reshard.containers.files import OutputFile, copied, json_file
from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.quantisation import QUANTISATION_FILES, quantisation_of
from reshard.layouts.source import Source
from reshard.storage.base import STAGING, File
from reshard.storage.folder import Folder
from reshard.tensors.quantised import is_scaled

_VOCABULARIES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    "*.model",
    "tokenizer.model.v[0-9]*",
    "*.tiktoken",
)
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_MODEL_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
_PAPERS = ("readme", "readme.*", "license*", "licence*", "notice", "notice.*", "use_policy.*")
# What the job writes itself, or would mistake for its own.
_OURS: tuple[str, ...] = ("config.json", "reshard.json", "*.index.json", "INCOMPLETE.safetensors")
# Beside merged weights, these would make transformers apply the adapter again.
_OURS += ("adapter_config.json", "adapter_model.*")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".distcp", ".npz")
_DEEPEST = 8


def _paths(folder: Folder, patterns: Sequence[str], above: str = "") -> Iterator[str]:
    """Every file at the top, and those in the subfolders that a pattern names."""
    yield from (above + name for name in folder.files)
    depth, nested = above.count("/"), [pattern.split("/") for pattern in patterns if "/" in pattern]
    for name in folder.folders:
        wanted = any(fnmatchcase(name, parts[min(depth, len(parts) - 1)]) for parts in nested)
        if wanted and name != STAGING and depth < _DEEPEST:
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
    return any(_fits(name, _VOCABULARIES) for name in model.side_files)


def _left_behind(home: Folder) -> list[str]:
    used = {file.shown for file in home.inputs}
    files = [name for name, file in home.files.items() if file.shown not in used and name != "reshard.json"]
    return files + [f"{name}/" for name in home.folders if not any(url.startswith(f"{home}/{name}/") for url in used)]


def gather_side_files(source: Source, model: Model) -> Model:
    """A tokenizer comes whole from the first folder that has one; any other file from the first that has it.

    An adapter's folder is the first, since training may have added tokens or a chat template.
    """
    adapter = source.adapter_homes
    config = [source.given_config[0]] if source.given_config else []
    patterns = [*_MODEL_FILES, *QUANTISATION_FILES, *(["*.py"] if model.config.get("auto_map") else [])]
    weights = {file for file in source.folder.inputs if file.name.endswith(_WEIGHTS)}
    for home in [*adapter, *source.homes, *config]:
        papers = [name for name in home.files if home in source.homes and _fits(name.lower(), _PAPERS)]
        wanted = [*patterns, *papers, *(() if home in config else source.options.include)]
        found = allowed_files(home, wanted if has_tokenizer(model) else [*wanted, *TOKENIZER_FILES])
        found = {path: file for path, file in found.items() if file not in weights}
        model = model.but(side_files={**found, **model.side_files})
    for pattern in source.options.include:
        if not any(_fits(path, [pattern]) for path in model.side_files):
            raise InputError(f"--include {pattern!r} matches no side file in {source.folder}")
    if file := source.config_file():
        model = model.but(side_files={**model.side_files, "config.json": source.text_of(file).encode()})
    source.findings.left_behind += dict.fromkeys(
        name for home in [*source.homes, *adapter] for name in _left_behind(home)
    )
    return model


def _says(text: File | bytes | None, config: object) -> bool:
    try:
        return isinstance(text, bytes) and json.loads(text) == config
    except ValueError:  # A trainer's own config need not be JSON.
        return False


def side_outputs(model: Model) -> list[OutputFile]:
    """The side files and the config, which keeps its bytes unless the job has changed what it says."""
    files = dict(model.side_files)
    original = files.pop("config.json", None)
    if model.family and not quantisation_of(model.config) and not any(map(is_scaled, model.every_tensor())):
        files = {name: content for name, content in files.items() if name not in QUANTISATION_FILES}
    outputs = [
        OutputFile(n, [item]) if isinstance(item, bytes) else copied(n, item) for n, item in sorted(files.items())
    ]
    if isinstance(original, bytes) and _says(original, model.config):
        return [*outputs, OutputFile("config.json", [original], marker=True)]
    return [*outputs, json_file("config.json", model.config)] if model.config else outputs
