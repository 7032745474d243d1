"""mesh-transformer-jax: each shard is a list of unnamed arrays, its leaves, cut into 16 npz files."""

import re
from itertools import islice
from typing import NamedTuple

import numpy as np

from reshard.containers.fetch import Fetcher, materialise
from reshard.containers.npz import npz_file, read_npz
from reshard.errors import InputError, listed
from reshard.families.model import OPTIMIZER_STATE, Model
from reshard.families.schema import EMBED, Slot
from reshard.layouts.base import Layout, Named, Output, Parallel, Target
from reshard.layouts.derive import read_back, skeleton
from reshard.layouts.gptj.config import check_expressible, gptj_outline
from reshard.layouts.gptj.order import in_jax_order
from reshard.layouts.rules import Rule, arrange
from reshard.layouts.source import Source
from reshard.layouts.spread import Spread, first_stages_longer
from reshard.layouts.tying import untied
from reshard.tensors.dtypes import BF16, F16, F32, I32
from reshard.tensors.floats import bits_of, values_of
from reshard.tensors.ops import Addend, Literal, Sum, full
from reshard.tensors.sources import Constant
from reshard.tensors.tensor import Tensor

_PIECES = 16
_SHARD = r"shard_(0|[1-9]\d{0,3})"
_EMBEDDING_BIAS, _EMBEDDING = "embedding_shard.linear.b", "embedding_shard.linear.w"
_NORMS = ("attn_norm", "norm")


def _linear(name: str, role: str, bias: bool = False) -> list[Rule]:
    return [Rule(f"{name}.b", role, param="bias")] * bias + [Rule(f"{name}.w", role, transposed=True)]


def _norm(module: str, role: str) -> list[Rule]:
    name = f"{module}.replicated_layer_norm"
    return [Rule(f"{name}.offset", role, param="bias"), Rule(f"{name}.scale", role)]


# In the order of the files. The names are haiku's, and are not stored.
_LAYER_RULES = (
    *_linear("layer.{layer}.linear", "attn.q"),
    *_linear("layer.{layer}.linear_1", "attn.v"),
    *_linear("layer.{layer}.linear_2", "attn.k"),
    *_linear("layer.{layer}.linear_3", "attn.o"),
    *_linear("layer.{layer}.linear_4", "mlp.up", bias=True),
    *_linear("layer.{layer}.linear_5", "mlp.down", bias=True),
    *_norm("layer.{layer}", "attn_norm"),
)
_HEAD_RULES = (*_linear("projection_shard.linear", "head", bias=True), *_norm("projection_shard", "norm"))
_RULES = (Rule(_EMBEDDING, "embed"), *_LAYER_RULES, *_HEAD_RULES)


class _Fold(NamedTuple):
    """An embedding with its bias folded in, and the two apart, so that this layout gets them back unrounded."""

    folded: Tensor
    embedding: Tensor
    bias: Tensor


def _parameter_names(layers: int) -> list[str]:
    inner = in_jax_order(_LAYER_RULES, layers)
    return [_EMBEDDING_BIAS, _EMBEDDING, *inner, *(rule.name for rule in _HEAD_RULES)]


def _addend(bias: Tensor, shard: int, count: int) -> Tensor:
    return Tensor.of(Addend(bias, shard, count)) if count > 1 else bias


def _held(slot: Slot, part: Tensor, shard: int, count: int) -> Tensor:
    if slot.role in _NORMS and shard:
        # Only shard 0's norms are used. True copies would be taken for a bias by the project's own merge.
        return full(float(slot.param == "weight"), part.dtype, part.shape)
    # Every shard adds this bias before the all-reduce.
    return _addend(part, shard, count) if (slot.role, slot.param) == ("mlp.down", "bias") else part


def _shards(model: Model, count: int) -> dict[str, Named]:
    """Each shard's parameters, but for the embedding bias, which is no slot of the family."""
    return {
        f"shard_{rank.tp}": arrange(model, _RULES, {slot: _held(slot, t, rank.tp, count) for slot, t in parts.items()})
        for rank, parts in Spread().shares(model, Parallel(count)).items()
    }


def write(model: Model, target: Target) -> Output:
    check_expressible(model)
    model, count = untied(model), target.parallel.tp
    if others := {tensor.dtype.name for tensor in model.tensors.values() if tensor.dtype not in (F32, F16, BF16)}:
        raise InputError(f"the mesh-jax layout holds no {min(others)} tensors; choose --dtype bf16, fp16 or fp32")
    step = target.counter("step", model.training.get("jax_step", 0), bits=31)
    embedding, fold = model.tensors[EMBED], model.training.get("jax_fold")
    if not fold or fold.folded is not embedding:
        fold = _Fold(embedding, embedding, Tensor.zeros(embedding.dtype, embedding.shape[1:]))
    names, files, states = _parameter_names(model.sizes["layers"].count), [], []
    shards = _shards(model.but(tensors={**model.tensors, EMBED: fold.embedding}), count)
    for number, (folder, named) in enumerate(shards.items()):
        named[_EMBEDDING_BIAS] = _addend(fold.bias, number, count)
        states.append({name: named[name] for name in names})
        leaves = iter([*states[-1].values(), Tensor.filled(Constant(I32, step), ())])
        for piece, length in enumerate(first_stages_longer(len(names) + 1, _PIECES)):
            arrays = {f"arr_{index}": leaf for index, leaf in enumerate(islice(leaves, length))}
            files.append(npz_file(f"{folder}/{piece}.npz", arrays))
    return Output(files, states, f"mesh-transformer-jax's read_ckpt, with cores_per_replica {count}", model)


def _leaves(source: Source) -> dict[str, list[Tensor]]:
    numbers = [int(found[1]) for name in source.folder.folders if (found := re.fullmatch(_SHARD, name))]
    shards = [f"shard_{number}" for number in range(max(numbers, default=0) + 1)]
    if missing := [shard for shard in shards if shard not in source.folder.folders]:
        raise InputError(f"{source.folder} lacks shards:{listed(missing)}")
    paths = {shard: [f"{shard}/{piece}.npz" for piece in range(_PIECES)] for shard in shards}
    pieces = source.folder.read_each([path for shard in shards for path in paths[shard]], read_npz)
    count = sum(len(pieces[path]) for path in paths[shards[0]])
    leaves: dict[str, list[Tensor]] = {shard: [] for shard in shards}
    for shard in shards:
        for path, length in zip(paths[shard], first_stages_longer(count, _PIECES)):
            members = [f"arr_{index}" for index in range(length)]
            if pieces[path].keys() != set(members):
                raise InputError(
                    f"{source.folder}/{path} should hold the {length} arrays arr_0 and so on, and holds "
                    f"{', '.join(islice(pieces[path], 8)) or 'none'}; are the pieces from different saves?"
                )
            leaves[shard] += [pieces[path][member] for member in members]
    return leaves


def _leaf_names(source: Source, leaves: list[Tensor]) -> tuple[int, list[str]]:
    """The number of layers, and a name for each leaf. A full checkpoint starts with Adam's scalar count."""
    is_full = bool(leaves) and not leaves[0].shape
    layers, rest = divmod(len(leaves) - 21, 30) if is_full else divmod(len(leaves) - 7, 10)
    if rest or layers < 1:
        raise InputError(
            f"a shard of {source.folder} has {len(leaves)} arrays, but a GPT-J of L layers has 10L + 7, or 30L + 21 "
            'with its optimizer; only norm "layernorm" with pe "rotary" has a Hugging Face equivalent'
        )
    names = _parameter_names(layers)
    moments = [f"opt_state.{moment}.{name}" for moment in ("mu", "nu") for name in names]
    return layers, ["opt_state.count", *moments, "opt_state.schedule_count"] * is_full + [*names, "step"]


def _check_shard_count(source: Source, first: Named, count: int) -> None:
    query = first[_LAYER_RULES[0].name.format(layer=0)].shape
    if len(query) != 2 or first[_EMBEDDING].shape[1:] != query[:1] or 0 in query or query[0] % query[1]:
        raise InputError(f"the arrays in {source.folder} are not shaped as a GPT-J's; was it trained with other norms?")
    if (saved := query[0] // query[1]) != count:
        fault = f"shard_{count} is missing" if count < saved else f"shard_{saved} is left from another save"
        raise InputError(f"{source.folder} has {count} shards, but was saved with {saved}: {fault}")


def _step(source: Source, steps: list[Tensor]) -> int:
    if any(step.shape or step.dtype != I32 for step in steps):
        raise InputError(f"the shards of {source.folder} do not end with a step count")
    if len(values := sorted({int(array) for array in Fetcher().arrays(steps)})) > 1:
        raise InputError(f"{source.folder} mixes shards of different saves: steps {values[0]} and {values[-1]}")
    return values[0]


def _folded(source: Source, model: Model, biases: list[Tensor]) -> Model:
    """Hugging Face's GPT-J has no embedding bias, so the shards' sum of it is added to every row."""
    embedding, name = model.tensors[EMBED], model.name_of(EMBED)
    if any(bias.shape != embedding.shape[1:] for bias in biases):
        raise InputError(f"{_EMBEDDING_BIAS} in {source.folder} is not as wide as the embedding")
    bits = materialise(Tensor.of(Sum(_EMBEDDING_BIAS, biases, F32))) if biases else np.zeros(0, "u4")
    if not values_of(bits, F32).any():
        return model
    rows = Tensor.of(Literal(bits, F32)).expand(0, embedding.shape[0])
    folded = Tensor.of(Sum(name, [embedding, rows], embedding.dtype))
    model = model.but(tensors={**model.tensors, EMBED: folded})
    source.findings.note(
        f"as a Hugging Face model, {name} includes the embedding bias; --dtype fp32 keeps the sum precise"
    )
    narrow = bits_of(_EMBEDDING_BIAS, values_of(bits, F32), embedding.dtype)
    if not np.array_equal(values_of(narrow, embedding.dtype), values_of(bits, F32)):
        return model
    return model.but(training={"jax_fold": _Fold(folded, embedding, Tensor.of(Literal(narrow, embedding.dtype)))})


def read(source: Source) -> Model:
    leaves = _leaves(source)
    layers, names = _leaf_names(source, leaves["shard_0"])
    stored = {shard: dict(zip(names, arrays)) for shard, arrays in leaves.items()}
    count = len(stored)
    _check_shard_count(source, stored["shard_0"], count)
    rows, hidden = stored["shard_0"][_EMBEDDING].shape
    model = gptj_outline(source, {"n_layer": layers, "n_embd": hidden, "vocab_size": rows * count})
    check_expressible(model)
    if model.sizes["heads"].count % count:
        raise InputError(f"the config's {model.sizes['heads'].count} heads cannot be those of {count} shards")
    step = _step(source, [named.pop("step") for named in stored.values()])
    stored = {
        shard: source.discard(source.sift(named), lambda name: name.startswith("opt_state."), OPTIMIZER_STATE)
        for shard, named in stored.items()
    }
    biases = [named.pop(_EMBEDDING_BIAS) for named in stored.values() if _EMBEDDING_BIAS in named]
    model = read_back(source, skeleton(model, head=True), lambda slots: _shards(slots, count), stored)
    if count > 1:
        unused = (f"{name} (shards after the first)" for name in stored["shard_0"] if "_norm." in name)
        source.findings.drop(unused, "the model computes with shard 0's norms alone")
    model = _folded(source, model, biases)
    return model.but(training={**model.training, "jax_step": step}, parallel={"tp": count})


LAYOUT = Layout(
    "mesh-jax",
    (rf"{_SHARD}/\d+\.npz",),
    read,
    write,
    sizes=("tp",),
    settings={"step": ""},
    families=("gptj",),
)
