"""What each release of vLLM calls a family's tensors in memory. Each entry is checked against that release."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from reshard.families.model import Model
from reshard.families.parts import LAYER
from reshard.families.schema import Slot
from reshard.layouts.base import Parallel, Rank
from reshard.layouts.rules import Rule
from reshard.tensors.tensor import Tensor

Parts = dict[Slot, Tensor]


@dataclass(frozen=True)
class KeySet:
    """A role with no rule here keeps its Hugging Face name, after `renames`. Every matrix is [out, in]."""

    architecture: str
    rules: Sequence[Rule] = ()
    renames: Mapping[str, str] = field(default_factory=dict)
    # The module that holds a layer's KV-cache scales.
    attention: str = LAYER + "self_attn.attn."
    # The roles outside the layers that every pipeline stage builds.
    on_every_stage: Sequence[str] = ()
    # Whether it has a head module. Without one, it reads the logits off the embedding.
    has_head: bool = True
    # Whether it can have fewer KV heads than ranks.
    repeats_kv_heads: bool = True
    # Whether its block-FP8 keys are checked too, and whether attention then holds a second set of scales.
    fp8: bool = True
    fp8_attention: bool = True
    # Switches of the config that vLLM's class does not follow, and whether it takes each to be on.
    assumes: Mapping[str, bool] = field(default_factory=dict)
    # Whether it reads `head_dim`, or takes a head's size to be hidden_size / num_attention_heads.
    reads_head_dim: bool = True
    # Config keys for which vLLM has other defaults than transformers, so that they must be written out.
    spelt_out: Sequence[str] = ()
    # Changes a rank's parts, where they are not what the usual cuts give.
    recut: Callable[[Model, Parallel, Rank, Parts], Parts] = lambda model, parallel, rank, parts: parts


def _qkv(module: str) -> Rule:
    return Rule(module + ".{param}", ("attn.q", "attn.k", "attn.v"))


def _mlp(role: str, module: str) -> tuple[Rule, ...]:
    return (
        Rule(module + "gate_up_proj.{param}", (f"{role}.gate", f"{role}.up")),
        Rule(module + "down_proj.{param}", f"{role}.down"),
    )


def _routed(experts: str) -> tuple[Rule, ...]:
    return (
        Rule(experts + "routed_experts.w13_{param}", ("expert.gate", "expert.up")),
        Rule(experts + "routed_experts.w2_{param}", "expert.down"),
    )


def _gate_up_as_one(model: Model, parallel: Parallel, rank: Rank, parts: Parts) -> Parts:
    """The Transformers backend cuts Phi-3's [gate; up] as one matrix: at tp 2, rank 0 has all of gate."""
    width = model.sizes["ffn"].size
    edges = [2 * width * edge // parallel.tp for edge in (rank.tp, rank.tp + 1)]
    starts = {"mlp.gate": 0, "mlp.up": width}
    return parts | {
        slot: model.tensors[slot].narrow(0, *(min(max(edge - starts[slot.role], 0), width) for edge in edges))
        for slot in parts
        if slot.role in starts
    }


def _down_bias_once(model: Model, parallel: Parallel, rank: Rank, parts: Parts) -> Parts:
    """Each slice of an expert adds its bias before the ranks' outputs are summed, so only the first holds it."""
    later = [slot for slot in parts if slot.role == "experts.down_bias" and rank.tp >= parallel.ep]
    return parts | {slot: Tensor.zeros(parts[slot].dtype, parts[slot].shape) for slot in later}


# Of several names for one module, vLLM expects the first in string order. That explains the odd ones below.
_EXPERTS = LAYER + "mlp.experts."
_SHARED = _EXPERTS + "_shared_experts._layer."
_MLA = LAYER + "self_attn.mla_attn."
_DENSE = (_qkv(LAYER + "self_attn.qkv_proj"), *_mlp("mlp", LAYER + "mlp."))
_ROUTER = Rule(_EXPERTS + "gate.weight", "router")
_NO_BIAS = {"attention_bias": False}
_UNTIED = {"tie_word_embeddings": False}
_ENDS = ("embed", "positions", "norm", "head")

_DEEPSEEK = KeySet(
    "DeepseekV3ForCausalLM",
    (
        Rule(LAYER + "self_attn.fused_qkv_a_proj.weight", ("attn.q_a", "attn.kv_a")),
        Rule(_MLA + "q_a_layernorm.weight", "attn.q_a_norm"),
        Rule(_MLA + "q_b_proj.weight", "attn.q_b"),
        Rule(_MLA + "q_proj.weight", "attn.q"),
        Rule(_MLA + "o_proj.weight", "attn.o"),
        _ROUTER,
        Rule(_EXPERTS + "gate.e_score_correction_bias", "router_bias"),
        *_mlp("mlp", LAYER + "mlp."),
        *_mlp("shared", _SHARED),
        *_routed(_EXPERTS),
    ),
    attention=_MLA + "mla_attn.",
    assumes=_NO_BIAS | _UNTIED | {"mlp_bias": False},
    fp8_attention=False,
    spelt_out=("topk_method", "scoring_func"),
)
_GPT_OSS = KeySet(
    "GptOssForCausalLM",
    (
        _qkv(LAYER + "attn.qkv_proj"),
        Rule(_EXPERTS + "routed_experts.w13_weight", "experts.gate_up"),
        Rule(_EXPERTS + "routed_experts.w13_bias", "experts.gate_up_bias"),
        Rule(_EXPERTS + "routed_experts.w2_weight", "experts.down"),
        Rule(_EXPERTS + "routed_experts.w2_bias", "experts.down_bias"),
    ),
    renames={"embed_tokens": "embedding", "self_attn": "attn"},
    attention=LAYER + "attn.attn.",
    assumes=_UNTIED | {"attention_bias": True},
    repeats_kv_heads=False,
    fp8=False,
    recut=_down_bias_once,
)

_V30 = {
    "llama": KeySet("LlamaForCausalLM", _DENSE),
    "mistral": KeySet("MistralForCausalLM", _DENSE),
    "qwen2": KeySet("Qwen2ForCausalLM", _DENSE, reads_head_dim=False),
    "qwen3": KeySet("Qwen3ForCausalLM", _DENSE, assumes=_NO_BIAS),
    "gemma2": KeySet(
        "Gemma2ForCausalLM", _DENSE, on_every_stage=_ENDS, has_head=False, assumes={"tie_word_embeddings": True}
    ),
    "gemma3_text": KeySet("Gemma3ForCausalLM", _DENSE),
    "phi3": KeySet("Phi3ForCausalLM", _DENSE),
    "gpt2": KeySet("GPT2LMHeadModel", attention="transformer.h.{layer}.attn.attn.", on_every_stage=_ENDS, fp8=False),
    "gptj": KeySet(
        "GPTJForCausalLM",
        (_qkv("transformer.h.{layer}.attn.qkv_proj"),),
        attention="transformer.h.{layer}.attn.attn.",
        fp8=False,
        assumes=_UNTIED,
    ),
    "gpt_neox": KeySet(
        "GPTNeoXForCausalLM",
        (_qkv("gpt_neox.layers.{layer}.attention.query_key_value"),),
        attention="gpt_neox.layers.{layer}.attention.attn.",
        fp8=False,
    ),
    "mixtral": KeySet(
        "MixtralForCausalLM", (*_DENSE, *_routed(LAYER + "block_sparse_moe.experts.")), on_every_stage=_ENDS
    ),
    "qwen2_moe": KeySet(
        "Qwen2MoeForCausalLM",
        (*_DENSE, *_routed(_EXPERTS), *_mlp("shared", _SHARED), Rule(_SHARED + "expert_gate.weight", "shared_gate")),
        assumes={"qkv_bias": True},
        reads_head_dim=False,
    ),
    "qwen3_moe": KeySet("Qwen3MoeForCausalLM", (*_DENSE, *_routed(_EXPERTS), _ROUTER), assumes=_NO_BIAS),
    "deepseek_v2": replace(_DEEPSEEK, architecture="DeepseekV2ForCausalLM"),
    "deepseek_v3": _DEEPSEEK,
    "gpt_oss": _GPT_OSS,
}
# 0.36 refuses even the GPT-J files that it saves itself.
_V36 = {name: keys for name, keys in _V30.items() if name != "gptj"} | {
    "qwen2": replace(_V30["qwen2"], reads_head_dim=True),
    "phi3": replace(_V30["phi3"], recut=_gate_up_as_one),
    "gpt_neox": KeySet(
        "GPTNeoXForCausalLM",
        renames={"gpt_neox.": "model.", "embed_out.": "lm_head."},
        attention=LAYER + "attention.attn.",
        fp8=False,
    ),
    "qwen2_moe": KeySet(
        "Qwen2MoeForCausalLM",
        (
            *_DENSE,
            *_routed(_EXPERTS),
            _ROUTER,
            *_mlp("shared", _SHARED + "shared_experts."),
            Rule(_SHARED + "gate.weight", "shared_gate"),
        ),
    ),
}

# By release, newest first, and then by family.
KEY_SETS: Mapping[str, Mapping[str, KeySet]] = {"0.36": _V36, "0.30": _V30}
