"""Paths that people give in place of a checkpoint's. Each is understood, or refused with the one that was meant."""

import os
import shlex

from reshard.engine.manifest import MANIFEST
from reshard.engine.record import GUARD
from reshard.errors import InputError, listed
from reshard.families.config import text_config
from reshard.families.model import Model
from reshard.layouts.registry import layouts
from reshard.layouts.runs import ITERATION_TRACKER, TAG_TRACKERS, tracked
from reshard.layouts.source import Source
from reshard.service.export_root import LATEST
from reshard.storage.base import STAGING
from reshard.storage.folder import Folder, read_json

# Files that describe the checkpoint in their folder, and so stand for it.
_DESCRIPTIONS = ("config.json", "config.ini", "params.json", "metadata.json", ".metadata", "common.pt", MANIFEST)
_POINTERS = (LATEST, ITERATION_TRACKER, *TAG_TRACKERS)
_NOT_WEIGHTS = (".md", ".txt", ".yaml", ".yml", ".py", ".jinja", ".model", ".gguf", ".onnx", ".h5", ".msgpack")
_ARCHIVES = (".gz", ".tgz", ".zst", ".nemo")
_MODEL_FILES = (".json", ".safetensors", ".bin", ".pt", ".pth", ".distcp", ".npz", ".model", ".jinja", ".txt")


def meant_source(folder: Folder, file: str | None) -> tuple[Folder, str | None]:
    """The folder and the weights file, if any, that SRC stands for."""
    if file and (file in (*_DESCRIPTIONS, *_POINTERS) or file.endswith(".distcp")):
        file = None
    if file and file.lower().endswith(_NOT_WEIGHTS):
        raise InputError(f"{folder}/{file} is not a safetensors or torch.save file; give one, or a checkpoint's folder")
    if file and file.lower().endswith(_ARCHIVES):
        raise InputError(f"{folder}/{file} is an archive; unpack it, and give the checkpoint's folder")
    _refuse_unfinished(folder)
    refuse_broken_links(folder)
    if not file:
        refuse_collection(folder)
    return folder, file


def _refuse_unfinished(folder: Folder) -> None:
    """A half-published output would otherwise read as a model with no config."""
    if GUARD in folder.files or (STAGING in folder.folders and not {"config.json", MANIFEST} & set(folder.files)):
        raise InputError(
            f"{folder} is being written by reshard; run that job again, or `reshard clean {shlex.quote(str(folder))}`"
        )


def refuse_broken_links(folder: Folder) -> None:
    """A listing leaves them out, so the output would lack its config or tokenizer, and nothing would say so."""
    if folder.location.scheme or not os.path.isdir(folder.location.url):
        return
    unlisted = set(os.listdir(folder.location.url)) - {*folder.files, *folder.folders}
    paths = [f"{folder.location.url}/{name}" for name in sorted(unlisted) if name.endswith(_MODEL_FILES)]
    if broken := [path for path in paths if os.path.islink(path) and not os.path.exists(path)]:
        links = listed(f"{os.path.basename(path)} -> {os.readlink(path)}" for path in broken)
        raise InputError(
            f"{folder} holds links that lead nowhere, as when a Hub snapshot is copied without its blobs "
            f"(`cp -rL` copies those); restore or remove them:{links}"
        )


def refuse_collection(folder: Folder) -> None:
    """A repository in the Hub's cache and the root of an export hold checkpoints, and say which is current."""
    if {"refs", "snapshots"} <= set(folder.folders):
        kind, current = "a repository in the Hub's cache", f"snapshots/{tracked(folder, 'refs/main') or 'COMMIT'}"
    elif LATEST in folder.files:
        kind, current = "the root of an export", tracked(folder, LATEST) or "step-N"
    else:
        return
    if not any(layout.found_in(folder) for layout in layouts().values()):
        raise InputError(f"{folder} is {kind}; give {folder}/{current}")


def refuse_false_config(source: Source, model: Model) -> None:
    """Another JSON file as `--config`, such as the tokenizer's, would become the output's config.json."""
    if not source.given_config or model.family or "model_type" in {**model.config, **text_config(model.config)}:
        return
    if (own := source.folder.peek("config.json")) and "model_type" in read_json(own):
        raise InputError(
            f"--config {source.given_config[1].shown} has no model_type, so it cannot stand for {own.shown}; "
            "give a model's config.json, or leave the flag out"
        )
