"""gpt-oss, judged by an independent slicer and by transformers."""

import re

import pytest
import torch
from safetensors.torch import load_file

import reshard
from tests.support import models

CONFIG = models.DECODER | {"head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt_oss")
    models.build("gpt_oss", CONFIG, torch.bfloat16).save_pretrained(folder)
    return folder


def share(name, tensor, tp, ep, t):
    if ".experts." in name:
        tensor = tensor.chunk(ep)[t % ep]
        axis = {"gate_up_proj": 2, "gate_up_proj_bias": 1, "down_proj": 1}.get(name.rpartition(".")[2])
        return tensor if axis is None else tensor.chunk(tp // ep, axis)[t // ep]
    if re.search("[kv]_proj", name):
        return tensor.chunk(2)[t * 2 // tp]
    if name.endswith("o_proj.weight"):
        return tensor.chunk(tp, 1)[t]
    return tensor.chunk(tp)[t] if re.search("q_proj|sinks|embed_tokens|lm_head", name) else tensor


@pytest.mark.parametrize(("tp", "ep"), [(2, 1), (2, 2), (4, 2)])
def test_cut_and_merged(source, tmp_path, tp, ep):
    state = models.tensors(source)
    reshard.convert(source, tmp_path / "ranks", tp=tp, ep=ep)
    for t, file in enumerate(sorted((tmp_path / "ranks").glob("*.safetensors"))):
        models.assert_same(load_file(file), {name: share(name, tensor, tp, ep, t) for name, tensor in state.items()})
    reshard.convert(tmp_path / "ranks", tmp_path / "merged")
    models.assert_same(models.tensors(tmp_path / "merged"), state)
    assert torch.equal(models.logits(tmp_path / "merged"), models.logits(source))


def test_an_expert_size_that_does_not_fit(source, tmp_path):
    with pytest.raises(reshard.InputError, match="--ep 4 does not divide 6 experts"):
        reshard.convert(source, tmp_path, tp=4, ep=4)
