"""torchtitan's names, both ways. They began as Meta's, and only its Llama keeps Meta's order of rotary rows."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from reshard.containers.fetch import Fetcher
from reshard.errors import InputError, listed
from reshard.families.model import REBUILT_BUFFER, Model
from reshard.layouts.base import Named
from reshard.layouts.derive import read_whole, skeleton
from reshard.layouts.meta.names import META_RULES
from reshard.layouts.refusals import refuse_fp8, refuse_rope_in_halves, refuse_unclaimed
from reshard.layouts.rules import Rule, arrange, end_to_end
from reshard.layouts.source import Source
from reshard.tensors.dtypes import F32
from reshard.tensors.tensor import Tensor

_ATTN, _MOE = "layers.{layer}.attention.", "layers.{layer}.moe."
_BIAS = "moe.expert_bias"
_MATRICES = {"w1": "gate", "w3": "up", "w2": "down"}
_UNPERMUTED = (
    *(replace(rule, join=end_to_end) for rule in META_RULES),
    Rule(_MOE + "router.gate.weight", "router"),
    *(Rule(f"{_MOE}experts.{name}", f"expert.{role}") for name, role in _MATRICES.items()),
)
_QWEN3 = (*_UNPERMUTED, Rule(_ATTN + "q_norm.weight", "attn.q_norm"), Rule(_ATTN + "k_norm.weight", "attn.k_norm"))
_LATENT = {"wq_a": "q_a", "q_norm": "q_a_norm", "wq_b": "q_b", "wkv_a": "kv_a", "kv_norm": "kv_a_norm", "wkv_b": "kv_b"}
_DEEPSEEK = (
    *_UNPERMUTED,
    *(Rule(f"{_ATTN}{name}.weight", f"attn.{role}") for name, role in _LATENT.items()),
    *(Rule(f"{_MOE}shared_experts.{name}.weight", f"shared.{role}") for name, role in _MATRICES.items()),
    Rule("layers.{layer}." + _BIAS, "router_bias"),
)
_RULES = {"llama": META_RULES, "mistral": META_RULES, "qwen3": _QWEN3, "qwen3_moe": _QWEN3}
_RULES |= {"deepseek_v2": _DEEPSEEK, "deepseek_v3": _DEEPSEEK}

# How names end in 0.2, and in 0.3. Commits in between have some of each.
_RENAMED = {
    "output.weight": "lm_head.weight",
    _BIAS: _BIAS + "_E",
    "moe.experts.w1": "moe.routed_experts.inner_experts.w1_EFD",
    "moe.experts.w2": "moe.routed_experts.inner_experts.w2_EDF",
    "moe.experts.w3": "moe.routed_experts.inner_experts.w3_EFD",
}
_RENAMED_QKV = {f"attention.w{x}.weight": f"attention.qkv_linear.w{x}.weight" for x in "qkv"}
_BUFFERS = ("freqs_cis", "rope_cache", "tokens_per_expert", "tokens_per_expert_E")


def is_titan(names: Collection[str]) -> bool:
    return "tok_embeddings.weight" in names or "layers.0.attention_norm.weight" in names


def _rules(model: Model, is_used: Callable[[str], bool]) -> list[Rule]:
    """`is_used` says whether to take a newer ending."""
    family = model.need_family("a checkpoint under torchtitan's names")
    if family.name not in _RULES:
        raise InputError(f"torchtitan's names are known for {', '.join(_RULES)}, and not for {family.name}")
    refuse_rope_in_halves(model, "torchtitan")
    renamed = _RENAMED if _RULES[family.name] is _DEEPSEEK else _RENAMED | _RENAMED_QKV
    rules = list(_RULES[family.name])
    for old, new in renamed.items():
        if is_used(new):
            rules = [replace(r, name=r.name.removesuffix(old) + new) if r.name.endswith(old) else r for r in rules]
    return rules


def to_titan(model: Model, newer: bool) -> Named:
    """The whole model under the names of 0.2, or with `newer` those of 0.3."""
    rules = _rules(model, lambda ending: newer)
    if model.extras:
        raise InputError(f"torchtitan has no names for these tensors; --drop leaves them out:{listed(model.extras)}")
    refuse_fp8(model, "torchtitan")
    state = arrange(model, rules, model.with_head().tensors)
    # torchtitan balances every MoE layer with a bias, and loads none without. Zeros change no routing.
    bias = "layers.{}." + (_RENAMED[_BIAS] if newer else _BIAS)
    routers = {slot.layer: tensor for slot, tensor in model.tensors.items() if slot.role == "router"}
    return {bias.format(layer): Tensor.zeros(F32, router.shape[:1]) for layer, router in routers.items()} | state


def _without_idle_biases(source: Source, model: Model) -> Model:
    """For a family whose router has no bias. Once training has moved one, tokens go to other experts without it."""
    biases = {name: tensor for name, tensor in model.extras.items() if name.endswith((_BIAS, _RENAMED[_BIAS]))}
    if any(array.any() for array in Fetcher().arrays(list(biases.values()))):
        raise InputError(
            f"{source.folder} was trained with a load-balancing bias on its routers ({min(biases)}), which the "
            f"config's model lacks. Tokens will go to other experts without it; --drop '*.{_BIAS}*' accepts that"
        )
    return model.but(extras=source.discard(model.extras, biases.__contains__, "a router bias of zeros"))


def from_titan(source: Source, stored: Mapping[str, Tensor]) -> Model:
    tensors = source.discard(source.sift(stored), lambda n: n.endswith(_BUFFERS), REBUILT_BUFFER)
    model = source.model(source.config(), tensors)
    rules = _rules(model, lambda ending: any(name.endswith(ending) for name in tensors))
    has_head = "output.weight" in tensors or "lm_head.weight" in tensors
    outline = skeleton(model, has_head or not model.tied)
    model = read_whole(source, outline, lambda slots: arrange(slots, rules, slots.tensors), tensors)
    model = _without_idle_biases(source, model)
    refuse_unclaimed(model, source.folder)
    return model
