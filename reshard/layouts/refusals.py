"""The refusals that several layouts make."""

from collections.abc import Callable, Collection

from reshard.errors import InputError, by_pattern, listed
from reshard.families.model import Model
from reshard.families.tables.deepseek import is_latent
from reshard.storage.folder import Folder
from reshard.tensors.dtypes import FP8


def require_ranks(folder: Folder, found: Collection[str], count: int, name_of: Callable[[int], str]) -> list[str]:
    """The names of a save's `count` rank files, which must be exactly those `found`."""
    present = set(found)
    # A damaged file may give any count, so only a few more are named than are there.
    names = [name_of(number) for number in range(min(count, len(present) + 20))]
    if missing := [name for name in names if name not in present]:
        raise InputError(
            f"{folder} lacks rank files:{listed(missing)}\nIts save has {count}; is it still being written?"
        )
    if strays := sorted(present - set(names)):
        raise InputError(
            f"{folder} holds more rank files than the {count} of its save; are they from different saves?{listed(strays)}"
        )
    return names


def refuse_fp8(model: Model, holder: str) -> None:
    if any(tensor.dtype in FP8 for tensor in model.every_tensor()):
        raise InputError(f"{holder} has no place for FP8 weights; use --dtype bf16")


def refuse_unclaimed(model: Model, folder: Folder) -> None:
    """Under a layout's own name a tensor means nothing to any loader, and it shows that the config is another model's."""
    if names := sorted(model.extras):
        raise InputError(
            f"{folder} does not match its config, which has no place for these tensors:{listed(names)}\n"
            f"--config names another, and --drop '{next(iter(by_pattern(names)))}' leaves them out"
        )


def refuse_rope_in_halves(model: Model, trainer: str) -> None:
    if is_latent(model) and not model.settings.get("rope_interleave", True):
        raise InputError(
            f"{trainer}'s latent attention turns adjacent channels, and the config has rope_interleave false"
        )
