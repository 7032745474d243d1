"""The real Megatron loads what we write, under the flags that we print, and we read what it then saves."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

import reshard
from tests.support import models
from tests.support.megatron import DEEPSEEK, save_model
from tests.support.servers import TOOLS, free_port

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1500)]

TOKENS = [1, 5, 99, 17, 42, 3, 64, 8]
_PLAIN = models.DECODER | {"num_hidden_layers": 4, "num_attention_heads": 8, "head_dim": 10}
_MOE = _PLAIN | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 28}
_LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 8192, "rope_theta": 5e5}
_V2 = {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "rope_parameters": None}
_TP, _PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
_EP, _ETP = "--expert-model-parallel-size", "--expert-tensor-parallel-size"
CASES = {
    "llama3-tp4": ("llama", _PLAIN | {"rope_parameters": _LLAMA3, "max_position_embeddings": 131072}, f"{_TP} 4"),
    "biased-llama-uneven": (
        "llama",
        _PLAIN | {"attention_bias": True, "mlp_bias": True},
        f"{_TP} 2 {_PP} 2 --decoder-first-pipeline-num-layers 1",
    ),
    "tied-qwen2-virtual": (
        "qwen2",
        _PLAIN | {"tie_word_embeddings": True},
        f"{_TP} 2 {_PP} 2 --num-layers-per-virtual-pipeline-stage 1",
    ),
    "phi3-tp2": ("phi3", models.CONFIGS["phi3"], f"{_TP} 2"),
    "qwen3-pp4": ("qwen3", _PLAIN, f"{_PP} 4"),
    "mixtral-ep2-pp2": ("mixtral", _PLAIN | {"num_local_experts": 6}, f"{_EP} 2 {_PP} 2"),
    "qwen2-moe-ep2-tp2": (
        "qwen2_moe",
        _MOE | {"shared_expert_intermediate_size": 36, "mlp_only_layers": [1]},
        f"{_TP} 2 {_EP} 2",
    ),
    "qwen3-moe-ep4-tp2": ("qwen3_moe", _MOE | {"norm_topk_prob": True}, f"{_TP} 2 {_EP} 4 {_ETP} 1"),
    "deepseek-v2-tp2": ("deepseek_v2", DEEPSEEK | _V2, f"{_TP} 2"),
    "deepseek-v3-ep2-tp2": ("deepseek_v3", DEEPSEEK, f"{_TP} 2 {_EP} 2"),
}
# Under this flag the same weights are another model, which only Megatron's logits describe.
_LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}}
INTERLEAVED = {"interleaved": ("qwen2", _PLAIN | _LINEAR, f"{_TP} 2 --rotary-interleaved")}
ON_A_CPU = """
    --transformer-impl local --use-cpu-initialization --distributed-backend gloo --micro-batch-size 1 --seq-length 8
    --vocab-size 101 --make-vocab-size-divisible-by 8 --no-save-optim --no-save-rng --no-gradient-accumulation-fusion
    --no-rope-fusion --no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-persist-layer-norm
    --disable-jit-fuser --no-one-logger
"""


def cases(*steps):
    """0.19 cannot build DeepSeek-V2-Lite, whose full-rank queries have no norm."""
    return [(case, step) for case in CASES for step in steps if step == "core" or case != "deepseek-v2-tp2"]


def launch(root, step, **environment):
    command = [TOOLS / "megatron/bin/python", "-m", "torch.distributed.run", "--nproc-per-node", "4"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command += [Path(__file__).with_name("megatron_rank.py"), step, root / "jobs.json"]
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_DEVICE_MAX_CONNECTIONS": "1", "TORCHDYNAMO_DISABLE": "1"}
    with open(root / f"{step}.log", "w") as log:
        status = subprocess.run(command, env=os.environ | environment, stdout=log, stderr=log).returncode
    assert status == 0, (root / f"{step}.log").read_text()[-5000:]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Imports take most of the time, so one launch of each release serves every case."""
    root, jobs = tmp_path_factory.mktemp("megatron"), []
    for case, (family, config, sizes) in (CASES | INTERLEAVED).items():
        save_model(root / case / "hf", family, config)
        loader = reshard.convert(root / case / "hf", root / case / "ours", to="megatron").loader
        flags = shlex.split(f"{loader.partition(': ')[2]} {sizes} {ON_A_CPU}")
        jobs.append({"folder": str(root / case), "flags": flags, "tokens": TOKENS})
    (root / "jobs.json").write_text(json.dumps(jobs))
    launch(root, "lm", PYTHONPATH=str(TOOLS / "megatron/0.19"))
    launch(root, "core", PYTHONPATH="")
    return root


@pytest.mark.parametrize(("case", "step"), cases("lm", "core"))
def test_megatron_gives_transformers_logits(root, case, step):
    assert not (failures := list((root / case).glob(f"failure-{step}-*"))), failures[0].read_text()
    logits = torch.load(root / case / f"{step}.pt")[..., :101]
    torch.testing.assert_close(logits, models.logits(root / case / "hf"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("case", "saved"), cases("torch_dist", "torch", "core"))
def test_what_megatron_saves_is_read(root, tmp_path, case, saved):
    """Megatron-Core alone records no args, and args alone never spell Phi-3."""
    hf = root / case / "hf"
    reshard.convert(
        root / case / saved,
        tmp_path,
        config=hf if saved == "core" or CASES[case][0] == "phi3" else None,
    )
    models.assert_same(models.tensors(tmp_path), models.tensors(hf))
    assert torch.equal(models.logits(tmp_path), models.logits(hf))


@pytest.mark.parametrize("saved", ["torch_dist", "torch"])
def test_rope_on_adjacent_channels(root, tmp_path, saved):
    folder = root / "interleaved"
    reshard.convert(folder / saved, tmp_path)
    logits = torch.load(folder / "lm.pt")[..., :101]
    torch.testing.assert_close(models.logits(tmp_path), logits, atol=1e-4, rtol=0)
    assert not torch.allclose(models.logits(folder / "hf"), logits, atol=1e-2)
