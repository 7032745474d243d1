"""`--ckpt-format torch`: a file per rank, with that rank's slices under layer and expert numbers of its own."""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from reshard.containers.torch_files import TorchFile, flattened
from reshard.errors import InputError, listed
from reshard.families.model import OPTIMIZER_STATE, TRAINER_STATE, Model
from reshard.families.schema import Axes
from reshard.layouts.base import Named
from reshard.layouts.megatron.dist import NOT_WEIGHTS
from reshard.layouts.megatron.names import EXPERTS, IN_LAYER, LAYERS, rules, unfused
from reshard.layouts.megatron.settings import from_args
from reshard.layouts.rules import members
from reshard.layouts.source import Source
from reshard.layouts.spread import CUTS
from reshard.layouts.trainers.fields import Fields
from reshard.options import MAX_RANKS
from reshard.storage.base import File
from reshard.tensors.tensor import Tensor, concat

RANK_FOLDER = re.compile(r"mp_rank_\d{2,4}(_\d{3,4}){0,2}")

_FILE = "model_optim_rng.pt"
_EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.(\d{1,9})\.(.*)|(linear_fc\d\.(?:weight|bias))(\d{1,9}))")
# The names from before Megatron-Core.
_OLD_NAMES = {
    "language_model.encoder.final_norm.": "decoder.final_layernorm.",
    "language_model.encoder.": "decoder.",
    "language_model.": "",
    "word_embeddings_for_head.": "output_layer.",
    ".input_norm.": ".input_layernorm.",
    ".post_attention_norm.": ".pre_mlp_layernorm.",
    ".query_key_value.": ".linear_qkv.",
    ".dense.": ".linear_proj.",
    ".dense_h_to_4h.": ".linear_fc1.",
    ".dense_4h_to_h.": ".linear_fc2.",
}


class Place(NamedTuple):
    tp: int
    pp: int
    ep: int


class Sizes(NamedTuple):
    """`etp` ranks share each expert."""

    tp: int
    pp: int
    ep: int
    etp: int

    def folder(self, place: Place) -> str:
        return f"mp_rank_{place.tp:02}" + f"_{place.pp:03}" * (self.pp > 1) + f"_{place.ep:03}" * (self.ep > 1)

    def place(self, folder: str) -> Place | None:
        """The rank that a folder is for, if it belongs to a save of these sizes."""
        numbers = map(int, folder.split("_")[2:])
        place = Place(next(numbers), *(next(numbers, 0) if size > 1 else 0 for size in (self.pp, self.ep)))
        return place if self.folder(place) == folder and all(n < size for n, size in zip(place, self)) else None

    def needed(self) -> set[Place]:
        """Ranks count through tp, and equally through etp and then ep. These hold every slice once or more."""
        ranks = range(max(self.tp, self.etp * self.ep))
        return {Place(r % self.tp, pp, r // self.etp % self.ep) for r in ranks for pp in range(self.pp)}


class _RankFile:
    def __init__(self, file: File) -> None:
        saved = TorchFile(file)
        self.value: dict[str, Any] = saved.value if isinstance(saved.value, dict) else {}
        self.args = from_args(self.value, file.shown)
        # With virtual pipelines a rank has several runs of layers.
        keys = ["model"] if "model" in self.value else [f"model{n}" for n in range(len(self.value))]
        runs = [flattened(self.value[key], file.shown) for key in keys if isinstance(self.value.get(key), dict)]
        if not runs:
            raise InputError(f"{file.shown} holds no model")
        self.unwanted = {name: rule for rule, fits in NOT_WEIGHTS.items() for run in runs for name in filter(fits, run)}
        self.unwanted |= {"optimizer": OPTIMIZER_STATE} if self.value.get("optimizer") else {}
        self.unwanted |= {key: TRAINER_STATE for key in ("opt_param_scheduler", "rng_state") if key in self.value}
        self.runs = [
            saved.tensors({name: item for name, item in run.items() if item is not None and name not in self.unwanted})
            for run in runs
        ]

    def save(self) -> str:
        """What all files of one save agree on."""
        sizes = self.args and _sizes(self.args)
        return repr((self.value.get("iteration"), self.value.get("checkpoint_version"), len(self.runs), sizes))


def _sizes(args: Fields) -> Sizes:
    tp, pp, ep = (args.size(f"{kind}_model_parallel_size", default=1) for kind in ("tensor", "pipeline", "expert"))
    etp = args.size("expert_tensor_parallel_size", default=tp) if args.get("num_experts") else tp
    if tp % etp or args.get("moe_extended_tp") or max(tp, etp * ep) * pp > 16 * MAX_RANKS:
        raise InputError(f"the megatron layout does not cover mp_rank files at tp {tp}, expert tp {etp}, ep {ep}")
    return Sizes(tp, pp, ep, etp)


def _modern(name: str) -> str:
    if name.startswith(("language_model.", "word_embeddings_for_head.")):
        for old, new in _OLD_NAMES.items():
            name = name.replace(old, new)
    return name


class Ranks:
    """Every rank's file of one save."""

    def __init__(self, source: Source) -> None:
        self.source, folder = source, source.folder
        names = sorted(filter(RANK_FOLDER.fullmatch, folder.folders))
        files = dict(zip(names, folder.read_each([f"{name}/{_FILE}" for name in names], _RankFile).values()))
        first = files[names[0]]
        if first.args is None:
            raise InputError(f"{folder}/{names[0]}/{_FILE} has no args, which say what its folder's numbers mean")
        self.args, self.sizes = first.args, _sizes(first.args)
        places = {name: place for name in names if (place := self.sizes.place(name))}
        if others := [name for name, file in files.items() if name not in places or file.save() != first.save()]:
            raise InputError(f"{folder} mixes files of different saves; these do not fit {names[0]}:{listed(others)}")
        if missing := sorted(set(map(self.sizes.folder, self.sizes.needed())) - set(names)):
            raise InputError(f"{folder} lacks ranks:{listed(missing)}")
        version = first.value.get("checkpoint_version", 0)
        if not isinstance(version, int | float) or version < 2:
            raise InputError(f"the megatron layout does not cover the QKV order of checkpoint_version {version}")
        if self.args.get("moe_grouped_gemm") and self.args.get("moe_use_legacy_grouped_gemm"):
            raise InputError("the megatron layout does not cover mp_rank files with moe_use_legacy_grouped_gemm")
        self.files = {places[name]: file for name, file in files.items()}
        for name, file in files.items():
            source.findings.dropped |= file.unwanted
            if folder.peek(path := f"{name}/distrib_optim.pt"):
                source.findings.drop([path], OPTIMIZER_STATE)
        # By name and then by slice number, the copies of each slice.
        self.slices: dict[str, dict[int, list[Tensor]]] = {}
        for name, number, tensor in self._renumbered():
            self.slices.setdefault(name, {}).setdefault(number, []).append(tensor)

    def _renumbered(self) -> Iterator[tuple[str, int, Tensor]]:
        """Layers run through the stages, and then through them again for each virtual pipeline.

        Counting those that a stage holds serves even, uneven and custom splits alike.
        """
        first_layer, per_rank = 0, self.args.size("num_experts", default=0, least=0) // self.sizes.ep
        for run, stage in product(range(len(next(iter(self.files.values())).runs)), range(self.sizes.pp)):
            depth = 0
            for place in (place for place in self.files if place.pp == stage):
                for stored, tensor in self.source.sift(self.files[place].runs[run]).items():
                    name, number = _modern(stored), place.tp
                    if (match := IN_LAYER.fullmatch(name)) and match[1]:
                        depth, rest = max(depth, int(match[1]) + 1), unfused(match[2])
                        if expert := _EXPERT.fullmatch(rest):
                            rest = (
                                f"{EXPERTS}{place.ep * per_rank + int(expert[1] or expert[4])}.{expert[2] or expert[3]}"
                            )
                            number %= self.sizes.etp
                        name = f"{LAYERS}{first_layer + int(match[1])}.{rest}"
                    yield name, number, tensor
            first_layer += depth

    def rows(self, name: str) -> int:
        """The length of a tensor that is cut along its first axis."""
        return sum(sum(copies[0].shape[:1]) for copies in self.slices.get(name, {}).values())

    def joined(self, model: Model) -> Named:
        """Whole tensors, as `torch_dist` has them. One that the model has no place for is given as its first slice."""
        slots = {name: groups[0][0] for name, (_, groups) in members(model, rules(model), model.axes).items()}
        return {
            name: self._whole(name, slices, model.axes[slots[name]]) if name in slots else slices[min(slices)][0]
            for name, slices in self.slices.items()
        }

    def _whole(self, name: str, slices: dict[int, list[Tensor]], axes: Axes) -> Tensor:
        count = self.sizes.etp if EXPERTS in name else self.sizes.tp
        if len(slices) != count:
            raise InputError(f"{name} is in only {len(slices)} of the {count} tensor ranks of {self.source.folder}")
        shape = slices[0][0].shape
        if len(shape) != len(axes) or any(copies[0].shape != shape for copies in slices.values()):
            raise InputError(f"the ranks of {self.source.folder} hold {name} in shapes that do not fit together")
        cut = [number for number, axis in enumerate(axes) if axis.name in CUTS]
        # Some layer specs cut latent attention's down projections by rows, and others repeat them.
        if name.endswith("_down_proj.weight") and shape[0] != axes[0].size:
            cut = [0]
        if not cut:
            return self.source.combine(name, [copy for copies in slices.values() for copy in copies])
        parts: Sequence[Tensor] = [self.source.combine(name, slices[number]) for number in range(count)]
        if ".linear_fc1." in name and shape[0] % 2 == 0:
            # Each rank has its gate rows and then its up rows.
            parts = [half for halves in zip(*(part.split(0, 2) for part in parts)) for half in halves]
        return concat(parts, cut[0])
