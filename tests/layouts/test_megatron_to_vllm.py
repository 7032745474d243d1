"""One command from a sharded Megatron checkpoint in a bucket to vLLM's rank files in another."""

import json

import fsspec
import pytest
import torch
from safetensors.torch import load

from tests.support import models
from tests.support.outside import sample


def filesystem(bucket):
    if bucket.url.startswith("s3://"):
        return fsspec.filesystem("s3", skip_instance_cache=True, **bucket.options)
    endpoint = bucket.options["endpoint_url"]
    return fsspec.filesystem("gs", endpoint_url=endpoint, token="anon", skip_instance_cache=True)


def vllm_rank(hf, rank):
    """What vLLM 0.36 holds on one of two tensor ranks."""
    state, config = models.tensors(hf), models.config_of(hf)

    def rows(module, *names):
        return torch.cat([state[f"{module}.{name}_proj.weight"].chunk(2)[rank] for name in names])

    def columns(name):
        return state[f"{name}_proj.weight"].chunk(2, 1)[rank]

    held = {name: tensor for name, tensor in state.items() if "norm" in name}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        held[name] = torch.nn.functional.pad(state[name], (0, 0, 0, 128 - 101)).chunk(2)[rank]
    for layer in range(config["num_hidden_layers"]):
        attention, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
        held[f"{attention}.qkv_proj.weight"] = rows(attention, "q", "k", "v")
        held[f"{attention}.o_proj.weight"] = columns(f"{attention}.o")
        held |= {f"{attention}.attn._{x}_scale": torch.tensor(1.0) for x in ("q", "k", "v", "prob")}
        if experts := [f"{mlp}.experts.{number}" for number in range(config.get("num_local_experts", 0))]:
            held[f"{mlp}.experts.gate.weight"] = state[f"{mlp}.gate.weight"]
            held[f"{mlp}.experts.routed_experts.w13_weight"] = torch.stack([rows(e, "gate", "up") for e in experts])
            held[f"{mlp}.experts.routed_experts.w2_weight"] = torch.stack([columns(f"{e}.down") for e in experts])
        else:
            held[f"{mlp}.gate_up_proj.weight"] = rows(mlp, "gate", "up")
            held[f"{mlp}.down_proj.weight"] = columns(f"{mlp}.down")
    return held


@pytest.mark.parametrize(
    ("name", "from_s3"),
    [("megatron-dist-tp2-pp2", True), ("megatron-dist-moe-ep2", False), ("megatron-legacy-tp2-pp2", False)],
)
def test_bucket_to_bucket(cli, s3, gcs, tmp_path, name, from_s3):
    (source, destination), native = (s3, gcs) if from_s3 else (gcs, s3), sample(name) / "native"
    for path in filter(lambda path: path.is_file(), native.rglob("*")):
        filesystem(source).pipe_file(source / f"run/{path.relative_to(native)}", path.read_bytes())
    flags = ["--to", "vllm", "--tp", 2, "--json", *source.flags("src"), *destination.flags("dst")]
    report = json.loads(cli("convert", source / "run", destination / "served", *flags, cwd=tmp_path).stdout)
    assert "vllm serve" in report["loader"]
    assert not any(tmp_path.iterdir())
    stored, ranks = filesystem(destination), [f"model-rank-{rank}-part-0.safetensors" for rank in range(2)]
    found = [path.rpartition("/")[2] for path in stored.find(destination.url)]
    assert sorted(found) == ["config.json", *ranks, "reshard.json"]
    for rank, file in enumerate(ranks):
        models.assert_same(load(stored.cat_file(destination / f"served/{file}")), vllm_rank(sample(name) / "hf", rank))
