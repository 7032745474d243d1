"""The vllm layout, judged by files that vLLM itself saved. tests/peers/test_vllm.py runs the real thing."""

import pytest

import reshard
from tests.support import models
from tests.support.outside import sample


@pytest.mark.parametrize(("name", "ep"), [("vllm-llama-tp2", 1), ("vllm-qwen3-moe-tp2", 1)])
def test_samples_are_written_byte_for_byte(tmp_path, name, ep):
    reshard.convert(sample(name) / "hf", tmp_path, to="vllm", tp=2, ep=ep)
    ours, theirs = models.contents(tmp_path), models.contents(sample(name) / "native")
    assert ours.keys() - {"generation_config.json"} == theirs.keys()
    assert all(ours[file] == theirs[file] for file in theirs if file != "config.json")
    assert models.config_of(tmp_path).items() >= models.config_of(sample(name) / "native").items()
