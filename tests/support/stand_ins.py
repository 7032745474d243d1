"""Tiny checkpoints under the names that the manual's examples use. A URL there is a folder here."""

import json
import shutil
from pathlib import Path

import torch

import reshard
from reshard.families.model import Model
from reshard.families.registry import find_family
from reshard.layouts.derive import skeleton
from reshard.layouts.hf_names import to_named
from tests.support import deepseek, models, seq2seq

LLAMA = models.DECODER | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-5}
LLAMA |= {
    "vocab_size": 96,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}
# Eight ranks of whole FP8 blocks.
WIDE = LLAMA | {
    "hidden_size": 128,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 2,
}
MIXTRAL = LLAMA | {
    "model_type": "mixtral",
    "architectures": ["MixtralForCausalLM"],
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
QWEN3 = LLAMA | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "head_dim": 4}
QWEN3_MOE = models.CONFIGS["qwen3_moe"] | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
V3 = deepseek.V3 | {"vocab_size": 96, "hidden_size": 16, "intermediate_size": 128, "moe_intermediate_size": 32}
V3 |= {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0, "n_routed_experts": 32}
V3 |= {"num_attention_heads": 32, "num_key_value_heads": 32, "q_lora_rank": 24, "kv_lora_rank": 12}
V3 |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
T5 = seq2seq.CONFIGS["t5"] | {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
GPTJ = {
    "model_type": "gptj",
    "vocab_size": 96,
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 8,
    "n_positions": 40,
    "rotary_dim": 4,
}
JAX_CONFIG = {"layers": 2, "d_model": 64, "n_heads": 8, "n_vocab": 96, "norm": "layernorm", "pe": "rotary"}
JAX_CONFIG |= {"pe_rotary_dims": 4, "seq": 40, "cores_per_replica": 8}


def local(word):
    return word.replace("://", "-").removeprefix("/")


def checkpoint(config, **layout):
    """What makes a model of this config, in the layout that these options of `convert` give."""

    def make(folder):
        whole = config | {"tie_word_embeddings": False, "torch_dtype": "float32"}
        named = to_named(skeleton(Model(find_family(whole), whole), head=True))
        torch.manual_seed(0)
        plain = f"{folder}.hf" if layout else folder
        models.write(plain, {name: torch.randn(tensor.shape) for name, tensor in named.items()}, whole)
        if layout:
            reshard.convert(plain, folder, **layout)

    return make


def inside(name, make):
    return lambda folder: make(folder / name)


def lora_tensors(folder):
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    models.write(folder, {f"{module}.lora_A.weight": torch.ones(3, 32), f"{module}.lora_B.weight": torch.ones(32, 3)})


def adapter(folder):
    lora_tensors(folder)
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 3, "lora_alpha": 6, "base_model_name_or_path": "base"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def mixture(file):
    checkpoint(LLAMA)(Path("dense"))
    file.write_text(
        json.dumps({"base_model": "dense", "gate_mode": "random", "experts": [{"source_model": "dense"}] * 8})
    )


def wrapped_state(file):
    checkpoint(LLAMA)(file.parent)
    torch.save({"module": models.tensors(file.parent), "global_steps": 500}, file)


def megatron_run(folder):
    checkpoint(LLAMA, to="megatron")(folder)
    (folder / "release").rename(folder / "iter_0009000")
    (folder / "latest_checkpointed_iteration.txt").write_text("9000")


def ppo_step(folder):
    checkpoint(LLAMA)(folder)
    state = {f"pretrained_model.{name}": tensor for name, tensor in models.tensors(folder).items()}
    shutil.rmtree(folder)
    models.write(folder, state | {"v_head.summary.weight": torch.ones(1, 32)})


_LLAMAS = ("base", "base/", "base-model", "hf://org/base-model", "hf://HuggingFaceTB/SmolLM2-1.7B", "s3://bucket/llama")
_MEGATRON = ("runs/llama", "/runs/megatron", "s3://runs/llama/iter_0009000")
STAND_INS = {
    **dict.fromkeys((*_LLAMAS, "hf://meta-llama/Llama-3.1-8B", "hf://meta-llama/Llama-3.1-70B"), checkpoint(LLAMA)),
    **dict.fromkeys(_MEGATRON, checkpoint(LLAMA, to="megatron")),
    **dict.fromkeys(("DeepSeek-V3", "hf://deepseek-ai/DeepSeek-V3"), checkpoint(V3)),
    **dict.fromkeys(("t5", "hf://google/flan-t5-small"), checkpoint(T5)),
    "model": checkpoint(WIDE),
    "llama": checkpoint(LLAMA | {"num_hidden_layers": 32, "hidden_size": 16, "head_dim": 2}),
    "mixtral": checkpoint(MIXTRAL),
    "hf://Qwen/Qwen3-0.6B": checkpoint(QWEN3),
    "hf://Qwen/Qwen3-30B-A3B": checkpoint(QWEN3_MOE),
    "their-mp16": checkpoint(V3, to="deepseek", tp=16),
    "gs://runs/gpt-j/step_383500": checkpoint(GPTJ, to="mesh-jax", tp=8),
    "6B_roto_256.json": lambda file: file.write_text(json.dumps(JAX_CONFIG)),
    "Llama-3.1-70B/original": checkpoint(LLAMA, to="meta", tp=2),
    "ckpt/2000": checkpoint(LLAMA, to="picotron", tp=2, set={"lr": 1e-4}),
    "runs/titan/checkpoint/step-1000": checkpoint(LLAMA, to="dcp"),
    "global_step500/mp_rank_00_model_states.pt": wrapped_state,
    "run": inside("checkpoint-500", checkpoint(LLAMA)),
    "s3://runs/llama": megatron_run,
    **dict.fromkeys(("lora", "my-lora"), adapter),
    "run/step-900": lora_tensors,
    "runs/ppo/step-900": ppo_step,
    "moe.yml": mixture,
}
