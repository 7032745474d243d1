"""mergekit-moe and `reshard moe` on the same configs, for every output and gate mode."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from torch.distributions import Normal, Uniform

import reshard
from tests.support import models
from tests.support.models import assert_same, config_of, tensors
from tests.support.outside import require
from tests.support.upcycling import SHARED_PROMPTS, dense, distance, write_recipe  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.peers

TOOLS = Path(__file__).parents[2] / ".tools"
SOURCES = {"mixtral": "llama", "deepseek": "mistral", "qwen2_moe": "qwen2", "qwen3_moe": "qwen3"}
MODES = ("random", "uniform_random", "cheap_embed", "hidden", "hidden_last", "hidden_avg")
DTYPES = {"random": "float32", "cheap_embed": "float32", "hidden_last": "float16"}
CASES = [*product(SOURCES, MODES), ("llama to qwen2_moe", "random")]
NOISE = 0.1
# Both forward passes round to BF16, but add in different orders.
HIDDEN_TOLERANCE = 0.006

# Its real command, many times in one process: importing it takes longer than all the jobs.
RUN_MERGEKIT = """
import sys
from importlib.metadata import entry_points
[command] = entry_points(group="console_scripts", name="mergekit-moe")
for folder in sys.argv[1:]:
    command.load()([f"{folder}/moe.yml", f"{folder}/theirs", "--random-seed", "1"], standalone_mode=False)
"""
RUN_TRANSFORMERS = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.")
for folder in sys.argv[1:]:
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    print(json.dumps(model(torch.tensor([[1, 5, 99, 17, 42, 3, 64, 8]])).logits.tolist()))
"""


@pytest.fixture(scope="module")
def outputs(dense, tmp_path_factory):
    require((python := TOOLS / "mergekit/bin/python").exists(), "mergekit (make mergekit)")
    folders = {}
    for output, mode in CASES:
        base, *experts = (dense(SOURCES.get(output, "llama"), seed) for seed in range(4))
        entries = [experts[0], {"source_model": experts[1], "residual_scale": 0.3}]
        entries.append({"source_model": experts[2], "noise_scale": NOISE})
        shared = {"source_model": base, "residual_scale": 0.0 if mode == "random" else 0.7}
        shared |= SHARED_PROMPTS if output == "qwen2_moe" else {}
        keys = {"gate_mode": mode, "dtype": DTYPES.get(mode)} | ({} if output in SOURCES else {"architecture": "qwen"})
        folder = folders[output, mode] = tmp_path_factory.mktemp(mode)
        recipe = write_recipe(folder, base, entries, None if output in ("mixtral", "qwen3_moe") else shared, **keys)
        fused = {"experts": "fused"} if output in ("mixtral", "qwen3_moe") else {}
        reshard.moe(recipe, folder / "ours", set=fused)
    subprocess.run([python, "-c", RUN_MERGEKIT, *folders.values()], check=True)
    return folders


def apart(folder):
    """The routers and the noisy expert, each as one tensor; and everything else."""
    rest, routers, noisy = {}, [], []
    for name, tensor in sorted(tensors(folder).items()):
        if name.endswith("gate.weight"):
            routers.append(tensor)
        elif ".experts.2." in name:
            noisy.append(tensor.flatten())
        elif ".experts." in name and tensor.ndim == 3:
            rest[name] = tensor[:2]
            noisy.append(tensor[2].flatten())
        else:
            rest[name] = tensor
    return torch.cat(routers), torch.cat(noisy), rest


@pytest.mark.parametrize(("output", "mode"), CASES)
def test_the_same_model(outputs, output, mode):
    folder = outputs[output, mode]
    (routers, noisy, rest), (their_routers, their_noisy, their_rest) = apart(folder / "ours"), apart(folder / "theirs")
    assert_same(rest, their_rest)
    assert (routers.dtype, routers.shape, noisy.dtype) == (their_routers.dtype, their_routers.shape, their_noisy.dtype)
    # The weights cancel, and two independent noises remain.
    assert distance(noisy.float() - their_noisy.float(), Normal(0, NOISE * 2**0.5)) < 2.5
    if "random" in mode:
        bound = routers.shape[1] ** -0.5
        law = Normal(0, 1) if mode == "random" else Uniform(-bound, bound, validate_args=False)
        assert distance(routers, law) < 1.95 and distance(their_routers, law) < 1.95
    else:
        tolerance = 1e-6 if mode == "cheap_embed" else HIDDEN_TOLERANCE
        torch.testing.assert_close(routers.float(), their_routers.float(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("output", SOURCES)
def test_the_same_config(outputs, output):
    from transformers import PreTrainedConfig

    ours, theirs = (config_of(outputs[output, "hidden"] / side) for side in ("ours", "theirs"))
    theirs["num_experts" if output == "qwen3_moe" else "num_local_experts"] = theirs.pop("num_local_experts", None)
    # mergekit drops the window, and spells out what every transformers config assumes.
    skipped = {"transformers_version", "sliding_window", "max_window_layers", "layer_types", "_name_or_path"}
    keys = theirs.keys() - skipped - (PreTrainedConfig().to_dict().keys() - ours.keys())
    assert {key: ours.get(key) for key in keys} == {key: theirs[key] for key in keys}


def test_transformers_4_reads_the_same_model_as_5(dense, tmp_path):
    require((TOOLS / "transformers4").exists(), "transformers 4 (make test-mergekit)")
    window, folders = {"sliding_window": 3, "rope_theta": 300.0}, []
    for model_type, changes, has_shared in [
        ("llama", {"rope_theta": 300.0, "head_dim": 16}, False),
        ("mistral", window, False),
        ("mistral", window, True),
        ("qwen2", {"rope_theta": 300.0}, True),
        ("qwen3", window | {"use_sliding_window": True, "max_window_layers": 0}, False),
    ]:
        base, *experts = (dense(model_type, seed, **changes) for seed in range(4))
        shared = {"source_model": base} if has_shared else None
        folders.append(tmp_path / str(len(folders)))
        reshard.moe(write_recipe(tmp_path, base, experts, shared, architecture="qwen" * has_shared), folders[-1])
    environment = os.environ | {"PYTHONPATH": str(TOOLS / "transformers4")}
    lines = subprocess.check_output([sys.executable, "-c", RUN_TRANSFORMERS, *folders], env=environment).splitlines()
    for folder, line in zip(folders, lines, strict=True):
        torch.testing.assert_close(torch.tensor(json.loads(line)), models.logits(folder), atol=3e-5, rtol=1e-5)
