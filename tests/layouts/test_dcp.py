"""DCP, judged by the samples of the real tools and by PyTorch's own saver and loader."""

import json
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import reshard
from reshard.errors import InputError, RunError
from tests.support import deepseek, models
from tests.support.outside import sample

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@pytest.fixture
def fsdp2(tmp_path):
    return shutil.copytree(sample("dcp-fsdp2-4-ranks") / "native", tmp_path / "native", copy_function=shutil.copyfile)


def unpacked(folder):
    dcp_to_torch_save(folder, folder.with_suffix(".pt"))
    return torch.load(folder.with_suffix(".pt"), weights_only=False)


@pytest.mark.parametrize("name", ["dcp-fsdp2-4-ranks", "torchtitan-llama3"])
def test_samples_read_bit_for_bit(name, tmp_path):
    report = reshard.convert(sample(name) / "native", tmp_path, config=sample(name) / "hf")
    models.assert_same(models.tensors(tmp_path), models.tensors(sample(name) / "hf"))
    assert {drop["rule"] for drop in report.as_dict()["dropped"] if "exp_avg" in drop["name"]} == {"optimizer state"}


def test_hugging_face_names_need_no_config(fsdp2, tmp_path):
    reshard.convert(fsdp2, tmp_path / "out")
    models.assert_same(models.tensors(tmp_path / "out"), models.tensors(sample("dcp-fsdp2-4-ranks") / "hf"))


def test_the_optimizer_is_not_fetched(tmp_path):
    weights = {f"w{n}": torch.randn(300, 200) for n in range(4)}
    moments = {name: {"exp_avg": -t, "exp_avg_sq": t * t} for name, t in weights.items()}
    dcp.save({"adam": {"state": moments, "param_groups": [{"lr": 1.0}]}, "net": weights}, checkpoint_id=tmp_path / "in")
    report = reshard.convert(tmp_path / "in", tmp_path / "out")
    models.assert_same(models.tensors(tmp_path / "out"), weights)
    assert report.bytes_read < 1.05 * report.bytes_written


WEIGHTS = {"a.weight": torch.arange(6.0).reshape(2, 3).T, "b.scalar": torch.tensor(3), "c.empty": torch.zeros(0, 4)}
EMA = {"a.weight": torch.ones(3, 2)}


@pytest.mark.parametrize(
    ("saved", "options", "expected"),
    [
        (WEIGHTS | {"rng": {"cpu": torch.ones(2)}, "epoch": 3}, {}, WEIGHTS),
        ({"app": {"model": WEIGHTS, "optim": {"momentum": torch.ones(2)}}}, {}, WEIGHTS),
        ({"state_dict": {f"_orig_mod.{k}": v for k, v in WEIGHTS.items()}, "optimizer_0": EMA}, {}, WEIGHTS),
        ({"model": WEIGHTS, "ema": EMA}, {}, WEIGHTS),
        ({"model": WEIGHTS, "ema": EMA}, {"select": "ema"}, EMA),
        ({"left": EMA, "right": EMA}, {}, {f"{side}.a.weight": EMA["a.weight"] for side in ("left", "right")}),
    ],
)
def test_the_model_is_found_in_a_nested_state(saved, options, expected, tmp_path):
    dcp.save(saved, checkpoint_id=tmp_path / "in")
    reshard.convert(tmp_path / "in", tmp_path / "out", **options)
    models.assert_same(models.tensors(tmp_path / "out"), expected)


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gpt2", "phi3", "mixtral", "qwen3_moe"])
def test_dcp_load_fills_a_live_model(model_type, tiny, tmp_path):
    reshard.convert(tiny(model_type), tmp_path, to="dcp", max_shard_size="100kB")
    model = models.build(model_type, models.CONFIGS[model_type], seed=1)
    dcp.load({"model": model.state_dict()}, checkpoint_id=tmp_path)
    models.assert_same(model.state_dict(), models.load(tiny(model_type)).state_dict())
    assert len(list(tmp_path.glob("*.distcp"))) > 1


@pytest.mark.parametrize("key", ["", "app.model"])
def test_large_tensors_are_written_in_chunks(key, tmp_path, monkeypatch):
    monkeypatch.setattr("reshard.containers.dcp.CHUNK_NBYTES", 100)
    state = WEIGHTS | {"rows": torch.randn(37, 5), "long": torch.randn(2, 3, 61).bfloat16()}
    reshard.convert(models.write(tmp_path / "in", state), tmp_path / "out", to="dcp", set={"key": key})
    loaded = unpacked(tmp_path / "out")
    models.assert_same(loaded["app"]["model"] if key else loaded, state)
    entries = dcp.FileSystemReader(tmp_path / "out").read_metadata().state_dict_metadata
    assert len(entries[f"{key}.long".lstrip(".")].chunks) == 12


def test_we_write_what_torchtitan_saved(tmp_path):
    root = sample("torchtitan-llama3")
    reshard.convert(root / "hf", tmp_path / "ours", to="dcp", set={"names": "torchtitan"})
    dcp_to_torch_save(root / "native/step-2", tmp_path / "theirs.pt")
    theirs = torch.load(tmp_path / "theirs.pt", weights_only=False)
    models.assert_same(unpacked(tmp_path / "ours"), {k: v for k, v in theirs.items() if torch.is_tensor(v)})


@pytest.mark.parametrize("names", ["torchtitan", "torchtitan-0.2"])
def test_torchtitan_stacks_qwen3_experts_and_permutes_nothing(names, tiny, tmp_path):
    reshard.convert(tiny("qwen3_moe"), tmp_path / "dcp", to="dcp", set={"names": names})
    state, hf = unpacked(tmp_path / "dcp"), models.tensors(tiny("qwen3_moe"))
    new = names == "torchtitan"
    up = state["layers.1.moe.routed_experts.inner_experts.w3_EFD" if new else "layers.1.moe.experts.w3"]
    assert torch.equal(up[2], hf["model.layers.1.mlp.experts.2.up_proj.weight"])
    query = state[f"layers.1.attention.{'qkv_linear.' * new}wq.weight"]
    assert torch.equal(query, hf["model.layers.1.self_attn.q_proj.weight"])
    reshard.convert(tmp_path / "dcp", tmp_path / "back")
    models.assert_same(models.tensors(tmp_path / "back"), hf)

    state["layers.1.moe.expert_bias" + "_E" * new][3] += 1e-3
    dcp.save(state, checkpoint_id=tmp_path / "balanced")
    with pytest.raises(InputError, match="load-balancing bias"):
        reshard.inspect(tmp_path / "balanced", config=tiny("qwen3_moe"))
    reshard.inspect(tmp_path / "balanced", config=tiny("qwen3_moe"), drop=["*.moe.expert_bias*"])


def test_torchtitan_needs_the_right_config(tiny, tmp_path):
    with pytest.raises(InputError, match=r"torchtitan's names.*--config"):
        reshard.inspect(sample("torchtitan-llama3") / "native")
    reshard.convert(tiny("qwen3"), tmp_path, to="dcp", set={"names": "torchtitan"})
    with pytest.raises(InputError, match=r"no place for these tensors:\s+layers.*k_norm"):
        reshard.inspect(tmp_path, family="llama")
    with pytest.raises(InputError, match="not for gemma2"):
        reshard.inspect(tmp_path, family="gemma2")


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def chunks(metadata):
    return metadata.state_dict_metadata["model.lm_head.weight"].chunks


def forget_place(metadata):
    del metadata.storage_data[next(i for i in metadata.storage_data if i.fqn == "model.lm_head.weight")]


def compress(metadata):
    next(iter(metadata.storage_data.values())).transform_descriptors = ["stream.zstd/1"]


def grow(path, nbytes):
    path.write_bytes((path.read_bytes() + b"\0")[: path.stat().st_size + nbytes])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "__2_0.distcp").unlink(), "__2_0.distcp is missing"),
        (lambda f: (f / ".metadata").unlink(), "has not finished"),
        (lambda f: grow(f / "__1_0.distcp", -1), "__1_0.distcp has .* cut short"),
        (lambda f: grow(f / "__1_0.distcp", 1), "__1_0.distcp has .* another save"),
        (lambda f: grow(f / ".metadata", -9), "damaged pickle"),
        (lambda f: (f / ".metadata").write_bytes(pickle.dumps([1])), "not the metadata"),
        (lambda f: edit_metadata(f, lambda m: chunks(m).pop(1)), r"lm_head.weight \[101, 12\] has a hole"),
        (
            lambda f: edit_metadata(f, lambda m: chunks(m).append(chunks(m)[0])),
            "lm_head.weight has chunks that overlap",
        ),
        (lambda f: edit_metadata(f, forget_place), "lacks the chunk of model.lm_head.weight"),
        (lambda f: edit_metadata(f, compress), "compressed"),
    ],
)
def test_damage_is_refused(damage, message, fsdp2, tmp_path):
    damage(fsdp2)
    with pytest.raises(InputError, match=message):
        reshard.convert(fsdp2, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_file_of_the_same_size_from_another_save_publishes_nothing(tmp_path):
    dcp.save({"w": torch.ones(2, 3)}, checkpoint_id=tmp_path / "a")
    dcp.save({"w": torch.ones(3, 2)}, checkpoint_id=tmp_path / "b")
    shutil.copy(tmp_path / "b/__0_0.distcp", tmp_path / "a")
    with pytest.raises((InputError, RunError), match="different saves"):
        reshard.convert(tmp_path / "a", tmp_path / "out")
    assert not (tmp_path / "out/model.safetensors").exists()


def test_a_config_that_contradicts_the_shapes_is_refused(fsdp2):
    config = models.config_of(sample("dcp-fsdp2-4-ranks") / "hf") | {"intermediate_size": 16}
    (fsdp2 / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="other shapes than the config"):
        reshard.inspect(fsdp2)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"model": {"module.decoder.layers.0.self_attention.linear_qkv.weight": torch.ones(2)}}, "Megatron's names"),
        ({"optimizer": {"state": WEIGHTS}}, "no weights"),
    ],
)
def test_what_is_no_model_of_ours_is_refused(saved, message, tmp_path):
    dcp.save(saved, checkpoint_id=tmp_path)
    with pytest.raises(InputError, match=message):
        reshard.inspect(tmp_path)


def test_torchtitan_refuses_latent_attention_that_turns_halves(tmp_path):
    hf = sample("deepseek-fp8-mp2") / "hf"
    config = models.config_of(hf) | {"rope_interleave": False}
    source = models.write(tmp_path / "in", models.tensors(hf), config)
    with pytest.raises(InputError, match=r"torchtitan's .* rope_interleave false"):
        reshard.convert(source, tmp_path / "out", to="dcp", dtype="bf16", set={"names": "torchtitan"})


def test_torchtitan_lists_the_layers_that_predict_further_tokens_as_dropped(tmp_path):
    config = models.config_of(sample("deepseek-fp8-mp2") / "hf") | {"num_nextn_predict_layers": 1}
    source, out = models.write(tmp_path / "in", deepseek.random_state(config), config), tmp_path / "out"
    report = reshard.convert(source, out, to="dcp", dtype="bf16", set={"names": "torchtitan"})
    assert "a multi-token-prediction layer" in str(report.dropped)
    assert models.config_of(out)["num_nextn_predict_layers"] == 0
    layers = {int(name.split(".")[1]) for name in unpacked(out) if name.startswith("layers.")}
    assert layers == set(range(config["num_hidden_layers"]))


@pytest.mark.parametrize("setting", [{"experts": "separate"}, {"key": "app"}])
def test_torchtitan_refuses_settings_that_it_would_ignore(tiny, tmp_path, setting):
    with pytest.raises(InputError, match=f"takes no --set {min(setting)}"):
        reshard.convert(tiny("qwen3_moe"), tmp_path, to="dcp", set={"names": "torchtitan"} | setting)
