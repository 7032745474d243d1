"""The checkpoints that are made and then read."""

from tests.support.models import DECODER

LLAMA = DECODER | {"vocab_size": 107, "hidden_size": 28, "intermediate_size": 38, "head_dim": 10}
MOE = LLAMA | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 14}

FROZEN = ("model.layers.1.mlp.up_proj.weight", "model.layers.0.input_layernorm.weight")
# The `zero_optimization` block, other settings, and whether the head is tied.
ZERO_KINDS = {
    "stage1": ({"stage": 1}, {}, True),
    "stage1-f32-gradients": ({"stage": 1}, {"data_types": {"grad_accum_dtype": "fp32"}}, False),
    "stage2": ({"stage": 2}, {}, True),
    "stage2-round-robin": ({"stage": 2, "round_robin_gradients": True}, {}, False),
    "stage2-aligned": ({"stage": 2, "parameter_alignment": True}, {}, False),
    "stage3": ({"stage": 3}, {}, True),
    "stage3-subgroups": ({"stage": 3, "sub_group_size": 1500}, {}, False),
}
UNIVERSAL = ("stage2", "stage3")
