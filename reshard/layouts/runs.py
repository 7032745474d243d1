"""From the folder that people have, such as a run's root, to the one that holds the weights."""

from reshard.errors import StorageError, StoreUnavailableError
from reshard.layouts.source import Source
from reshard.storage.folder import Folder
from reshard.storage.stores import read

ITERATION_TRACKER = "latest_checkpointed_iteration.txt"
TAG_TRACKERS = ("latest", "latest_universal")
# Where verl keeps the config and the tokenizer, and on request whole weights.
HF_FOLDER = "huggingface"

_MAX_TRACKER_NBYTES = 1024


def tracked(folder: Folder, tracker: str) -> str | None:
    """What a tracker file says. A running job rewrites it, so it is not an input of ours."""
    file = folder.peek(tracker)
    return read(file, 0, min(file.size, _MAX_TRACKER_NBYTES)).decode("utf-8-sig", "replace").strip() if file else None


def below(folder: Folder, name: str | None) -> Folder:
    """The subfolder of that name if there is one, and otherwise the folder itself."""
    return folder.sub(name) if name and name in folder.folders else folder


def verl_actor(folder: Folder) -> Folder:
    """The policy's folder, from a verl run's root or one of its steps; any other folder is itself."""
    step = tracked(folder, ITERATION_TRACKER)
    return below(below(folder, step and f"global_step_{step}"), "actor")


def tracker_hint(folder: Folder) -> str:
    """For the message about a folder in which no checkpoint was found."""
    texts = {tracker: tracked(folder, tracker) for tracker in (ITERATION_TRACKER, *TAG_TRACKERS)}
    stale = [f"{tracker} names {text[:80]!r}" for tracker, text in texts.items() if text is not None]
    return f"Its {stale[0]}, which is missing or holds no weights. " if stale else ""


def note_followed(source: Source) -> bool:
    """Say so if the folder that is read lies below the one that was given."""
    if followed := source.homes[-1] is not source.folder:
        source.findings.note(f"took the checkpoint in {source.folder}")
    return followed


def add_homes(source: Source, part_of_parent: bool = False) -> None:
    """Look for the config and the tokenizer where trainers leave them.

    With `part_of_parent` the folder is one that transformers' Trainer makes inside a checkpoint of its own.
    """
    folder = source.folder
    parent = open_parent(folder) if not note_followed(source) and part_of_parent else None
    if parent and _is_trainer_checkpoint(parent):
        source.homes.append(parent)
    if HF_FOLDER in folder.folders:
        source.homes.insert(0, folder.sub(HF_FOLDER))


def open_parent(folder: Folder) -> Folder | None:
    """The folder above, if it can be listed: access may have been granted to the source alone."""
    try:
        return parent if (parent := folder.parent) and parent.folders else None
    except StoreUnavailableError:
        raise
    except StorageError:
        return None


def _is_trainer_checkpoint(folder: Folder) -> bool:
    return "config.json" in folder.files and not {"trainer_state.json", *TAG_TRACKERS}.isdisjoint(folder.files)
