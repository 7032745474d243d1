"""Upcycling: a mergekit-moe config to the models that it names, and those to one conversion."""

import hashlib
import logging
import os
import re
import time
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any

from reshard.errors import InputError
from reshard.families.model import Model
from reshard.layouts.side_files import TOKENIZER_FILES
from reshard.options import PathLike, Reading
from reshard.service.convert import Conversion, run_all
from reshard.service.mergekit_flags import MergekitFlags, MoeOptions
from reshard.service.reading import Opened, open_model, planning
from reshard.service.reports import Report
from reshard.service.shaping import target_layout
from reshard.service.yaml_files import read_yaml
from reshard.storage.base import File
from reshard.storage.folder import read_json
from reshard.storage.location import Location, without_secrets
from reshard.transforms.upcycle.mixture import Dense, upcycle
from reshard.transforms.upcycle.recipe import Recipe, Reference

RECIPE_FILE = "mergekit_moe_config.yml"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")


class _Models:
    """Opens each model that a config names, once. Paths count from the working folder, or else from the config's."""

    def __init__(self, config: Location, options: Reading) -> None:
        self.home = "" if config.scheme else os.path.dirname(config.url)
        self.options, self.inputs = options, set[File]()
        self._opened: dict[tuple[str, str], tuple[Dense, Opened]] = {}

    def _local(self, name: str) -> str | None:
        paths = (os.path.expanduser(name), os.path.join(self.home, name))
        return next((path for path in paths if os.path.exists(path)), None)

    def _located(self, name: str) -> str:
        if "://" in name:
            return name
        return self._local(name) or (f"hf://{name}" if _HUB_ID.fullmatch(name) else name)

    def open(self, reference: Reference) -> tuple[Dense, Opened]:
        own = reference.model_dump(exclude_unset=True, by_alias=False)
        name = own.pop("model")
        if "+" in name and "?" not in name and not self._local(name):
            name, _, own["adapter"] = name.partition("+")
        own |= {key: self._located(str(own[key])) for key in ("config", "adapter") if own.get(key)}
        path = self._located(name)
        given = {key: getattr(self.options, key) for key in Reading.model_fields}
        reading = Reading(**given | _storage(path, self.options) | own)
        key = Location.parse(path).url, repr(reading)
        if key not in self._opened:
            try:
                opened = open_model(path, reading, self.inputs)
            except InputError as error:
                if path != f"hf://{name}":
                    raise
                raise InputError(f"{name} is not a local path, so it was taken for a hub id: {error}") from None
            shown = without_secrets(name + (f"+{reading.adapter}" if reading.adapter else ""))
            self._opened[key] = Dense(shown, opened.model), opened
        return self._opened[key]

    def described(self, reference: Reference) -> str:
        return self.open(reference)[1].source.folder.location.shown


def _storage(path: PathLike, options: Reading) -> dict[str, Any]:
    """A bucket's options mean nothing to a disk or the hub."""
    return {"src_option": {} if Location.parse(path).scheme in ("", "hf") else options.src_option}


def _tokenizer_files(model: Model) -> list[str]:
    return [name for name in model.side_files if any(fnmatchcase(name, pattern) for pattern in TOKENIZER_FILES)]


def _has_code(base: Model) -> bool:
    tokenizer = base.side_files.get("tokenizer_config.json")
    return "auto_map" in base.config or (isinstance(tokenizer, File) and "auto_map" in read_json(tokenizer))


def _with_side_files(model: Model, text: str, flags: MergekitFlags) -> Model:
    unwanted = [] if flags.copy_tokenizer else _tokenizer_files(model)
    unwanted += [name for name in model.side_files if not flags.write_model_card and name.lower().startswith("readme")]
    kept = {name: file for name, file in model.side_files.items() if name not in unwanted}
    return model.but(side_files=kept | {RECIPE_FILE: without_secrets(text).encode()})


def open_upcycled(
    config_path: PathLike, options: Reading, random_seed: int, flags: MergekitFlags | None = None
) -> tuple[Opened, dict[str, Any]]:
    """The mixture, from headers alone, and the origin of a `Conversion` of it. `options` apply to every model."""
    if options.adapter:
        raise InputError("--adapter does not say which model it is for; write MODEL+ADAPTER in the config")
    location = Location.parse(config_path)
    recipe, text = read_yaml(config_path, Recipe, _storage(config_path, options)["src_option"])
    models = _Models(location, options)
    base, opened = models.open(recipe.base_model)
    references = [entry.source_model for entry in (*recipe.experts, *recipe.shared_experts)]
    experts = [models.open(reference)[0] for reference in references]
    if recipe.prompted and len(recipe.experts) > 1 and all(e is experts[0] for e in experts[: len(recipe.experts)]):
        caveat = "all experts come from one model, so the mixture is no better than it until it is trained"
        if flags and not flags.i_understand_this_is_not_useful_without_training:
            raise InputError(f"{caveat}; --i-understand-this-is-not-useful-without-training makes it anyway")
        base.model.findings.note(caveat)
    flags = flags or MergekitFlags()
    if flags.trust_remote_code and _has_code(base.model):
        raise InputError(
            f"--trust-remote-code: reshard never runs the code in {base.name}; "
            "without the flag it treats the model as transformers' own class"
        )
    model = upcycle(recipe, base, experts, _tokenizer_files(base.model), random_seed)
    for note in flags.notes():
        model.findings.note(note)
    # The config counts by its text, not its place: a submitted job gets a new copy of it each time.
    origin = {
        "source": location.name,
        "config_sha256": hashlib.sha256(without_secrets(text).encode()).hexdigest(),
        "base_model": models.described(recipe.base_model),
        "experts": [models.described(reference) for reference in references],
        "random_seed": random_seed,
    }
    origin |= flags.model_dump(include={"copy_tokenizer", "write_model_card"}, exclude_defaults=True)
    return opened._replace(model=_with_side_files(model, text, flags)), origin


def moe(config_path: PathLike, destination: PathLike, options: MoeOptions) -> Report:
    started, log = time.monotonic(), logging.getLogger("reshard")
    with ExitStack() as restore:
        if options.quiet:
            restore.callback(log.setLevel, log.level)
            log.setLevel(logging.WARNING)
        with planning():
            target_layout(options)
            opened, origin = open_upcycled(config_path, options, options.random_seed, options)
            conversion = Conversion(opened, origin, destination, options)
        return run_all([conversion], started)[0]
