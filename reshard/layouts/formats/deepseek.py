"""The rank files of DeepSeek's own inference code: whole experts by rank, and everything else cut or copied."""

import re

from reshard.containers.files import json_file
from reshard.containers.safetensors import read_header, safetensors_file
from reshard.errors import DoesNotFitError, InputError, listed
from reshard.families.model import Model
from reshard.families.mtp import without_mtp
from reshard.families.quantisation import quantisation_of, with_block_fp8, without_quantisation
from reshard.families.schema import Config
from reshard.families.tables.deepseek import FAMILIES
from reshard.layouts.base import Layout, Named, Output, Parallel, Target
from reshard.layouts.deepseek.config import from_inference_config, is_inference_config, to_inference_config
from reshard.layouts.derive import read_back, skeleton
from reshard.layouts.refusals import refuse_unclaimed, require_ranks
from reshard.layouts.rules import Rule, arrange
from reshard.layouts.scales import scales_apart, with_scales
from reshard.layouts.source import Source
from reshard.layouts.spread import Spread
from reshard.storage.folder import read_json
from reshard.tensors.dtypes import FP8, U8
from reshard.tensors.fp8 import ScalesInF32
from reshard.tensors.quantised import is_block_fp8
from reshard.tensors.tensor import Tensor

_FILE = r"model(0|[1-9]\d{0,5})-mp([1-9]\d{0,5})\.safetensors"
_INFERENCE_CONFIG = "inference-config.json"
_SCALE = "scale"
_FAMILIES = tuple(family.name for family in FAMILIES)

_IN_LAYER = {
    "attn_norm": "attn_norm",
    "mlp_norm": "ffn_norm",
    **{f"attn.{x}": f"attn.w{x}" for x in ("q", "q_a", "q_b", "kv_a", "kv_b", "o")},
    "attn.q_a_norm": "attn.q_norm",
    "attn.kv_a_norm": "attn.kv_norm",
    "indexer.q_b": "attn.indexer.wq_b",
    "indexer.k": "attn.indexer.wk",
    "indexer.weights": "attn.indexer.weights_proj",
    "router": "ffn.gate",
    **{
        f"{role}.{part}": f"{module}.{matrix}"
        for role, module in (("mlp", "ffn"), ("shared", "ffn.shared_experts"), ("expert", "ffn.experts.{expert}"))
        for part, matrix in (("gate", "w1"), ("down", "w2"), ("up", "w3"))
    },
}
_RULES = (
    *(Rule(f"{role}.weight", role) for role in ("embed", "norm", "head")),
    *(Rule(f"layers.{{layer}}.{name}.weight", role) for role, name in _IN_LAYER.items()),
    Rule("layers.{layer}.ffn.gate.bias", "router_bias"),
    Rule("layers.{layer}.attn.indexer.k_norm.{param}", "indexer.k_norm"),
)
_SPREAD = Spread()


def _ranks(model: Model, count: int) -> dict[str, Named]:
    """Each file's tensors, still with their scales."""
    experts = model.sizes["experts"].count
    if experts % count:
        valid = ", ".join(map(str, _SPREAD.valid_tp(model, Parallel(count, 1, count))))
        raise DoesNotFitError(f"--tp {count} does not divide {experts} experts\nvalid sizes: {valid}")
    shares = _SPREAD.shares(model, Parallel(count, 1, count))
    return {_file_name(rank.tp, count): arrange(model, _RULES, parts) for rank, parts in shares.items()}


def _file_name(rank: int, count: int) -> str:
    return f"model{rank}-mp{count}.safetensors"


def _check_fp8(model: Model) -> bool:
    """Whether the model is FP8. The inference code then takes every linear layer to be, in its own blocks."""
    if not any(tensor.dtype in FP8 for tensor in model.tensors.values()):
        return False
    marked = {row.role for row in model.need_family("the deepseek layout").rows if row.fp8}
    unfit = [
        slot
        for slot, tensor in model.tensors.items()
        if (not is_block_fp8(tensor) if slot.role in marked and slot.param == "weight" else tensor.dtype in FP8)
    ]
    if unfit:
        raise InputError(
            "the deepseek layout holds FP8 only if exactly the linear layers are E4M3 in blocks of 128 x 128. These differ:"
            f"{listed(map(model.name_of, unfit))}\n--dtype bf16 dequantises them, and --dtype fp8 redoes other blocks"
        )
    return True


def _stored(named: Named) -> Named:
    """The inference code loads scales by value, so those kept as bare exponents become numbers."""
    return {
        name: Tensor.of(ScalesInF32(tensor)) if tensor.dtype == U8 and name.endswith(_SCALE) else tensor
        for name, tensor in scales_apart(named, _SCALE).items()
    }


def write(model: Model, target: Target) -> Output:
    count, with_config = target.parallel.tp, target.settings["inference_config"].lower()
    if target.parallel.ep not in (1, count):
        raise InputError(f"the deepseek layout gives every rank whole experts, so --ep is {count}; leave it out")
    if with_config not in ("yes", "no", "true", "false"):
        raise InputError("--set inference_config takes yes or no")
    if quantisation_of(model.config).get("activation_scheme") == "static":
        raise InputError("the deepseek layout has no place for static activation scales; --dtype bf16 dequantises it")
    model = without_mtp(model).with_head()
    is_fp8 = _check_fp8(model)
    states = {name: _stored(named) for name, named in _ranks(model, count).items()}
    files = [safetensors_file(name, state) for name, state in states.items()]
    loader = f"DeepSeek's inference/generate.py on {count} rank{'s' * (count > 1)}: --ckpt-path {target.destination}"
    if with_config in ("yes", "true"):
        files.append(json_file(_INFERENCE_CONFIG, to_inference_config(model, is_fp8)))
        loader += f" --config {target.destination}/{_INFERENCE_CONFIG}"
    return Output(files, list(states.values()), loader, model)


def _rank_files(source: Source) -> list[str]:
    """The files of one whole set: the folder's only one, or that of the file given as the source."""
    names = [source.file] if source.file else source.folder.files
    counts = sorted({int(match[2]) for name in names if (match := re.fullmatch(_FILE, name))})
    if not counts:
        raise InputError(f"{source.folder} has no rank files such as {_file_name(0, 8)}")
    if len(counts) > 1:
        raise InputError(
            f"{source.folder} holds rank files for {' and '.join(map(str, counts))} ranks; "
            f"name one file of a set, such as {_file_name(0, counts[0])}, as SRC"
        )
    [count] = counts
    present = [name for name in source.folder.files if (match := re.fullmatch(_FILE, name)) and int(match[2]) == count]
    return require_ranks(source.folder, present, count, lambda rank: _file_name(rank, count))


def _config(source: Source, first: Named) -> Config:
    """A Hugging Face config, from either kind, that agrees with the files on whether they are FP8."""
    config = source.config() or (read_json(file) if (file := source.folder.find(_INFERENCE_CONFIG)) else {})
    if not config:
        raise InputError(
            f"{source.folder} has no config; --config names the model's config.json, or the inference config "
            "that generate.py is given"
        )
    if is_inference_config(config):
        has_bias, has_indexer = (any(part in name for name in first) for part in (".gate.bias", ".indexer."))
        config = from_inference_config(config, has_bias, has_indexer)
    if not any(tensor.dtype in FP8 for tensor in first.values()):
        return without_quantisation(config)
    return config if quantisation_of(config) else with_block_fp8(config)


def read(source: Source) -> Model:
    names = _rank_files(source)
    headers = source.folder.read_each(names, read_header)
    stored = {name: source.sift(headers[name].tensors) for name in names}
    model = source.model(_config(source, stored[names[0]]))
    model.need_family_among(_FAMILIES, "the deepseek layout")
    stored = {name: with_scales(tensors, model.config, _SCALE) for name, tensors in stored.items()}
    model = read_back(source, skeleton(model, head=True), lambda slots: _ranks(slots, len(names)), stored)
    refuse_unclaimed(model, source.folder)
    return model.but(parallel={"tp": len(names), "ep": len(names)})


LAYOUT = Layout(
    "deepseek",
    (_FILE,),
    read,
    write,
    markers=(re.escape(_INFERENCE_CONFIG),),
    priority=10,
    sizes=("tp", "ep"),
    settings={"inference_config": "yes"},
    families=_FAMILIES,
)
