"""Fresh checkpoints from the real PyTorch and DeepSpeed, and the real `dcp.load` on ours."""

import sys

import pytest
import torch

import reshard
from tests.peers.launching import DEEPSPEED_PYTHON, launch
from tests.peers.training_kinds import LLAMA, UNIVERSAL, ZERO_KINDS
from tests.support import models
from tests.support.outside import require

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def fsdp(tmp_path_factory):
    root = tmp_path_factory.mktemp("fsdp")
    models.build("llama", LLAMA, seed=2).save_pretrained(root / "start")
    reshard.convert(root / "start", root / "ours", to="dcp", max_shard_size="20kB")
    launch(sys.executable, "tests.peers.fsdp_ranks", 4, root)
    return root


@pytest.fixture(scope="module")
def zero(tmp_path_factory):
    require(DEEPSPEED_PYTHON.exists(), "DeepSpeed (make test-deepspeed)")
    root = tmp_path_factory.mktemp("zero")
    launch(DEEPSPEED_PYTHON, "tests.peers.zero_ranks", 4, root)
    return root


@pytest.mark.parametrize("saved", ["dcp", "ranks"])
@pytest.mark.parametrize("kind", ["fsdp2", "hsdp", "tp", "moe", "fsdp1", "fsdp1-mesh"])
def test_fsdp_reads_to_its_full_tensors(fsdp, tmp_path, kind, saved):
    report = reshard.convert(fsdp / kind / saved, tmp_path, config=fsdp / kind / "hf", set={"experts": "fused"})
    expected = models.tensors(fsdp / kind / "hf")
    if kind == "hsdp":
        assert torch.equal(expected.pop("lm_head.weight"), expected["model.embed_tokens.weight"])
    models.assert_same(models.tensors(tmp_path), expected)
    assert report.source_layout == {"dcp": "dcp", "ranks": "dtensor"}[saved]


def test_fsdp_save_without_collectives(fsdp, tmp_path):
    assert not (fsdp / "fsdp2/uncoordinated/.metadata").exists()
    reshard.convert(fsdp / "fsdp2/uncoordinated", tmp_path)
    models.assert_same(models.tensors(tmp_path), models.tensors(fsdp / "fsdp2/hf"))


def test_fsdp_over_tp_loads_our_dcp(fsdp):
    models.assert_same(models.tensors(fsdp / "loaded"), models.tensors(fsdp / "start"))


@pytest.mark.parametrize(
    ("kind", "saved"),
    [*((kind, "run") for kind in ZERO_KINDS), *((kind, "universal") for kind in UNIVERSAL)],
)
def test_deepspeed_reads_to_its_masters(zero, tmp_path, kind, saved):
    reshard.convert(zero / kind / saved, tmp_path, config=zero / kind / "hf")
    models.assert_same(models.tensors(tmp_path), models.tensors(zero / kind / "hf"))
