"""Megatron-Core's names for whole tensors, layer by layer and expert by expert, and its other spellings of them."""

import re
from collections.abc import Sequence

from reshard.families.model import Model
from reshard.families.schema import Slot
from reshard.families.tables.deepseek import is_latent
from reshard.layouts.meta.names import rope_pairs
from reshard.layouts.rules import Rule
from reshard.tensors.tensor import Tensor, interleave

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
LAYERS, EXPERTS = "decoder.layers.", "mlp.experts.experts."
ROUTER = "mlp.router.weight"
# Transformer Engine folds a norm into the linear module after it. `rules` has the plain names.
FUSED_NORMS = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
    "self_attention.q_layernorm.weight": "self_attention.linear_q_up_proj.layer_norm_weight",
    "self_attention.kv_layernorm.weight": "self_attention.linear_kv_up_proj.layer_norm_weight",
}
# A tensor in a layer: the layer's number, unless layers are stacked, and the rest of its name.
IN_LAYER = re.compile(r"decoder\.layers\.(?:(\d{1,9})\.)?(.*)", re.DOTALL)

_PLAIN_NORMS = {fused: plain for plain, fused in FUSED_NORMS.items()}


def unfused(rest: str) -> str:
    return _PLAIN_NORMS.get(rest, rest)


def _by_group(model: Model, slots: Sequence[Slot], parts: Sequence[Tensor]) -> Tensor:
    """Rows are grouped by KV head: [q0 q1 k0 v0 | q2 q3 k1 v1]."""
    return interleave(parts, model.sizes["kv_heads"].count)


def _by_group_in_pairs(model: Model, slots: Sequence[Slot], parts: Sequence[Tensor]) -> Tensor:
    query, key = (rope_pairs(model, [slot], [part]) for slot, part in zip(slots[:2], parts))
    return _by_group(model, slots, [query, key, parts[2]])


def rules(model: Model, stacked_layers: bool = False, stacked_experts: bool = False, pairs: bool = False) -> list[Rule]:
    """With `pairs`, RoPE turns adjacent channels (`rotary_interleaved`), as Meta's does."""
    layer = LAYERS if stacked_layers else LAYERS + "{layer}."
    attention = layer + "self_attention."
    mlps = {
        "mlp": layer + "mlp.",
        "expert": layer + EXPERTS + ("" if stacked_experts else "{expert}."),
        "shared": layer + "mlp.shared_experts.",
    }
    qkv = Rule(
        attention + "linear_qkv.{param}", ("attn.q", "attn.k", "attn.v"), _by_group_in_pairs if pairs else _by_group
    )
    return [
        Rule(EMBEDDING, "embed"),
        Rule(layer + "input_layernorm.weight", "attn_norm"),
        Rule(attention + "linear_q_proj.weight", "attn.q") if is_latent(model) else qkv,
        Rule(attention + "q_layernorm.weight", "attn.q_norm"),
        Rule(attention + "k_layernorm.weight", "attn.k_norm"),
        Rule(attention + "linear_q_down_proj.weight", "attn.q_a"),
        Rule(attention + "q_layernorm.weight", "attn.q_a_norm"),
        Rule(attention + "linear_q_up_proj.weight", "attn.q_b"),
        Rule(attention + "linear_kv_down_proj.weight", "attn.kv_a"),
        Rule(attention + "kv_layernorm.weight", "attn.kv_a_norm"),
        Rule(attention + "linear_kv_up_proj.weight", "attn.kv_b"),
        Rule(attention + "linear_proj.{param}", "attn.o"),
        Rule(layer + "pre_mlp_layernorm.weight", "mlp_norm"),
        *(Rule(name + "linear_fc1.{param}", (f"{role}.gate", f"{role}.up")) for role, name in mlps.items()),
        *(Rule(name + "linear_fc2.{param}", f"{role}.down") for role, name in mlps.items()),
        Rule(layer + ROUTER, "router"),
        Rule(layer + "mlp.router.expert_bias", "router_bias"),
        Rule(layer + "mlp.shared_experts.gate_weight", "shared_gate"),
        Rule("decoder.final_layernorm.weight", "norm"),
        Rule(OUTPUT, "head"),
    ]
