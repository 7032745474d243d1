"""Finding the newest complete step of a training run."""

import logging
import re
from typing import NamedTuple

from reshard.errors import InputError
from reshard.options import PathLike, Reading
from reshard.service.reading import Opened, open_model
from reshard.storage.folder import Folder, open_path

log = logging.getLogger("reshard")

_STEP = re.compile(r"(?:checkpoint[-_]|step[-_]|global_step_?|iter_)?([0-9]{1,18})")
# What Hugging Face's Trainer writes besides the weights. A step that lacks what the one before it has is unfinished.
_WRITTEN_APART = ("config.json", "trainer_state.json")


class Step(NamedTuple):
    number: int
    folder: Folder
    opened: Opened
    # The newer steps, each with the reason why it was passed over.
    skipped: dict[str, str]

    @property
    def saved_at(self) -> float:
        """When the last of its files was written."""
        inside = f"{self.folder}/"
        return max((file.mtime for file in self.opened.inputs if file.shown.startswith(inside)), default=0)


def newest_complete(run: PathLike, options: Reading) -> Step:
    """A step is complete when its headers account for the whole model, and for every byte of its files."""
    root, _ = open_path(run, options.src_option)
    steps = sorted(((int(match[1]), name) for name in root.folders if (match := _STEP.fullmatch(name))), reverse=True)
    if not steps:
        raise InputError(
            f"{root} has no step folder (checkpoint-N, step-N, step_N, global_step_N, iter_N or N); "
            "`reshard convert` takes a single checkpoint"
        )
    skipped: dict[str, str] = {}
    for position, (number, name) in enumerate(steps):
        folder = root.sub(name)
        try:
            for _, earlier in steps[position + 1 : position + 2]:
                for lacking in (set(_WRITTEN_APART) & root.sub(earlier).files.keys()) - folder.files.keys():
                    raise InputError(f"it has no {lacking} yet, which {earlier} has")
            return Step(number, folder, open_model(folder.location.url, options), skipped)
        except InputError as error:
            skipped[name] = " ".join(str(error).split())
            log.info("Skipped  %s: %s", name, skipped[name])
    newest = steps[0][1]
    raise InputError(f"{root} has no complete step among its {len(steps)}. The newest, {newest}: {skipped[newest]}")
