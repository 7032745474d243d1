"""What a layout's reader is given: the folder, the config, and the user's instructions about names and copies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from reshard.errors import InputError
from reshard.families.config import refuse_quoted_numbers, with_both_rope_spellings
from reshard.families.model import Findings, Model
from reshard.families.registry import find_family
from reshard.families.schema import Config
from reshard.layouts.base import Named
from reshard.layouts.surgery import operate
from reshard.options import Reading
from reshard.storage.base import File
from reshard.storage.folder import Folder, open_path, parse_json, read_text
from reshard.storage.location import Location
from reshard.tensors.assemble import replicas
from reshard.tensors.tensor import Tensor


@dataclass
class Source:
    folder: Folder
    # The one weights file that the user named, if any.
    file: str | None
    options: Reading
    findings: Findings = field(default_factory=Findings)
    # Where to look for config.json and the side files, best first. A reader may add to these.
    homes: list[Folder] = field(default_factory=list)
    # The (flag, pattern) pairs that have matched a tensor. One that never does is refused.
    matched: set[tuple[str, str]] = field(default_factory=set)
    # The folders of an adapter that lies apart from the model; and whether one lies among the model's tensors.
    adapter_homes: list[Folder] = field(default_factory=list)
    holds_adapter: bool = False
    _texts: dict[File, str] = field(default_factory=dict)

    def open_other(self, path: str) -> tuple[Folder, str | None]:
        """Another input of the job. It shares the source's storage options if it is on the same kind of store."""
        same_kind = Location.parse(path).scheme == self.folder.location.scheme
        return open_path(path, self.options.src_option if same_kind else None, self.folder.inputs)

    @cached_property
    def given_config(self) -> tuple[Folder, File] | None:
        """The file that `--config` names, which may be a trainer's own, with its folder."""
        if self.options.config is None:
            return None
        folder, name = self.open_other(str(self.options.config))
        return folder, folder.need(name or "config.json")

    @cached_property
    def given_adapter(self) -> tuple[Folder, str | None] | None:
        """The folder that `--adapter` names, and the file if it names one."""
        return None if self.options.adapter is None else self.open_other(str(self.options.adapter))

    def config_file(self) -> File | None:
        if self.given_config:
            return self.given_config[1]
        return next((file for home in self.homes if (file := home.find("config.json"))), None)

    def text_of(self, file: File) -> str:
        """A text file, which is fetched once."""
        if file not in self._texts:
            self._texts[file] = read_text(file)
        return self._texts[file]

    def config(self) -> Config:
        """The config as it is stored; empty if there is none."""
        file = self.config_file()
        return parse_json(file, self.text_of(file)) if file else {}

    def model(self, config: Config, names: Iterable[str] = ()) -> Model:
        """A model with no tensors yet, of the family that a Hugging Face config and the options give."""
        family = find_family(config, self.options.family)
        if family and not config:
            raise InputError(f"{self.folder} has no config.json, which --family needs; give one with --config")
        config = {key: value for key, value in config.items() if key != "transformers_weights"}
        if family:
            refuse_quoted_numbers(config)
            config = family.adapt(with_both_rope_spellings(config), set(names))
        return Model(family, config, findings=self.findings)

    def matches(self, flag: str, patterns: Sequence[str], name: str) -> bool:
        found = [(flag, pattern) for pattern in patterns if pattern == name or fnmatchcase(name, pattern)]
        self.matched.update(found)
        return bool(found)

    def sift(self, tensors: Mapping[str, Tensor]) -> Named:
        """Stored tensors without wrapper prefixes, and after `--select`, `--drop` and `--rename`."""
        return operate(tensors, self.options, self.matched, self.findings)

    def discard(self, tensors: Mapping[str, Tensor], unwanted: Callable[[str], object], rule: str) -> Named:
        """Leave tensors out by a rule that the report names."""
        names = [name for name in tensors if unwanted(name)]
        self.findings.drop(names, rule)
        gone = set(names)
        return {name: tensor for name, tensor in tensors.items() if name not in gone}

    def combine(self, name: str, copies: Sequence[Tensor]) -> Tensor:
        """One tensor for copies that should be equal."""
        if len(copies) > 1 and self.matches("--trust-first-copy", self.options.trust_first_copy, name):
            self.findings.drop([f"{name} (copies after the first)"], "--trust-first-copy")
            return copies[0]
        if len({copy.shape for copy in copies}) > 1:
            raise InputError(f"the copies of {name} have different shapes; --drop '{name}' leaves it out")
        return replicas(name, copies)

    def refuse_idle_options(self) -> None:
        options = self.options
        if options.lora_alpha is not None and not (self.holds_adapter or self.adapter_homes):
            raise InputError(f"--lora-alpha is given, and {self.folder} holds no LoRA tensors; --adapter names some")
        given = {
            "--select": [] if options.select is None else [options.select],
            "--drop": options.drop,
            "--rename": list(options.rename),
            "--replicate": options.replicate,
            "--trust-first-copy": options.trust_first_copy,
        }
        if idle := [
            f"{flag} {p!r}" for flag, patterns in given.items() for p in patterns if (flag, p) not in self.matched
        ]:
            raise InputError(
                f"{' and '.join(idle)} matches no tensor that it applies to; `reshard inspect` lists the names"
            )
