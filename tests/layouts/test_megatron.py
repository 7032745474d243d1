"""The megatron layout, judged by Megatron-LM's own files, by an independent slicer and by transformers."""

import json
import re
import shutil

import pytest
import torch
import yaml

import reshard
from reshard.errors import InputError, ValuesError
from tests.support import megatron, models
from tests.support.megatron import TRACKER, args_of, dist_tensors, fused_norms, load_dist, save_dist, save_legacy
from tests.support.outside import sample

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

DENSE, MOE, LEGACY = "megatron-dist-tp2-pp2", "megatron-dist-moe-ep2", "megatron-legacy-tp2-pp2"
FAMILIES = ["llama", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe"]
UNBIASED = {"attention_bias": False, "mlp_bias": False}


def copy_of(name, tmp_path):
    """A sample's run folder, and its iteration's."""
    run = shutil.copytree(sample(name) / "native", tmp_path / "run", copy_function=shutil.copyfile)
    return run, next(run.glob("iter_*"))


def edit(file, change):
    saved = torch.load(file, weights_only=False)
    change(saved)
    torch.save(saved, file)


def check_read(source, hf, out, **options):
    """The same bits, and a config under which they give the same logits."""
    report = reshard.convert(source, out, **options)
    models.assert_same(models.tensors(out), models.tensors(hf))
    assert torch.equal(models.logits(out), models.logits(hf))
    return report


def rules_of(report):
    return {entry["name"]: entry["rule"] for entry in report.as_dict()["dropped"]}


@pytest.mark.parametrize("name", [DENSE, MOE, LEGACY])
def test_the_samples_are_read(name, tmp_path):
    native, hf = sample(name) / "native", sample(name) / "hf"
    report = check_read(native, hf, tmp_path / "a")
    assert report.source_layout == "megatron"
    assert "vocabulary padding" in rules_of(report).values()
    assert models.config_of(tmp_path / "a")["model_type"] == models.config_of(hf)["model_type"]
    check_read(next(native.glob("iter_*")), hf, tmp_path / "b", config=hf)
    assert models.config_of(tmp_path / "b")["eos_token_id"] == 2


@pytest.mark.parametrize("name", [DENSE, MOE])
def test_the_samples_are_written(name, tmp_path):
    report = reshard.convert(sample(name) / "hf", tmp_path, to="megatron")
    assert (tmp_path / TRACKER).read_text() == "release"
    assert f"--load {tmp_path} --num-layers" in report.loader
    (ours, our_items), (theirs, their_items) = map(
        load_dist, (tmp_path / "release", *sample(name).glob("native/iter_*"))
    )
    theirs = {key: tensor[:101] if re.match("embedding|output", key) else tensor for key, tensor in theirs.items()}
    if name == MOE:  # Transformer Engine's name for this norm.
        theirs["decoder.layers.pre_mlp_layernorm.weight"] = theirs["decoder.layers.mlp.linear_fc1.layer_norm_weight"]
    models.assert_same(ours, theirs)
    assert our_items >= their_items
    assert torch.load(tmp_path / "release/common.pt")["checkpoint_version"] == 3


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tiny, tmp_path, family):
    hf, stacked = tiny(family), family != "qwen2_moe"
    expected = dist_tensors(hf, stacked)
    check_read(save_dist(tmp_path / "theirs", expected, args_of(hf)), hf, tmp_path / "hf")
    reshard.convert(hf, tmp_path / "ours", to="megatron")
    ours = {fused_norms(key): tensor for key, tensor in load_dist(tmp_path / "ours/release")[0].items()}
    models.assert_same(ours, {key: t[:101] if len(t) == megatron.PADDED else t for key, t in expected.items()})
    check_read(tmp_path / "ours/release", hf, tmp_path / "back")


def test_layers_can_be_written_apart(tiny, tmp_path):
    reshard.convert(tiny("qwen3"), tmp_path, to="megatron", set={"layers": "separate"})
    ours, items = load_dist(tmp_path / "release")
    assert ours.keys() == dist_tensors(tiny("qwen3"), stacked=False).keys()
    assert "decoder.layers.2.mlp.linear_fc1._extra_state/shard_0_1" in items


def grouped_experts(name):
    return re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name if "pre_mlp" in name else fused_norms(name))


def before_core(name):
    renames = {"decoder.final_layernorm": "encoder.final_norm", "decoder": "encoder", "input_layernorm": "input_norm"}
    renames |= {"pre_mlp_layernorm": "post_attention_norm", "linear_qkv": "query_key_value", "linear_proj": "dense"}
    for new, old in (renames | {"linear_fc1": "dense_h_to_4h", "linear_fc2": "dense_4h_to_h"}).items():
        name = name.replace(new, old)
    return "language_model." + name


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", {}),
        ("llama", {"tp": 4, "pp": 3, "rename": fused_norms}),
        ("llama", {"tp": 2, "pp": 2, "runs": [1, 2], "rename": before_core}),
        ("qwen2", {"tp": 2, "pp": 2, "runs": [0, 1, 1, 1]}),
        ("qwen3", {"pp": 3}),
        ("mixtral", {"ep": 2}),
        ("mixtral", {"tp": 4, "ep": 2, "etp": 1}),
        ("qwen2_moe", {"tp": 2, "pp": 3, "ep": 2}),
        ("qwen3_moe", {"tp": 4, "ep": 4, "etp": 2, "rename": grouped_experts}),
    ],
)
def test_a_file_per_rank(tiny, tmp_path, family, sizes):
    check_read(save_legacy(tmp_path / "run", tiny(family), **sizes), tiny(family), tmp_path / "out")


def test_deepseek(tmp_path):
    hf = megatron.save_model(tmp_path / "hf", "deepseek_v3", megatron.DEEPSEEK)
    check_read(save_legacy(tmp_path / "run", hf, tp=2, pp=3, ep=2), hf, tmp_path / "a")
    reshard.convert(hf, tmp_path / "ours", to="megatron")
    ours, expected = load_dist(tmp_path / "ours/release")[0], dist_tensors(hf, stacked=False)
    assert {key for key in ours if "layers.1." in key and "norm" in key} == {
        f"decoder.layers.1.{name}weight"
        for name in ["input_layernorm.", "pre_mlp_layernorm."]
        + [f"self_attention.{n}" for x in ("q", "kv") for n in (f"{x}_layernorm.", f"linear_{x}_up_proj.layer_norm_")]
    }
    ours = {fused_norms(key): tensor for key, tensor in ours.items() if "up_proj.layer_norm" not in key}
    models.assert_same(ours, {key: t[:101] if len(t) == megatron.PADDED else t for key, t in expected.items()})
    check_read(tmp_path / "ours", hf, tmp_path / "b")

    halves = models.write(tmp_path / "halves", models.tensors(hf), models.config_of(hf) | {"rope_interleave": False})
    for source, options in ((halves, {"to": "megatron"}), (tmp_path / "run", {"config": halves})):
        with pytest.raises(InputError, match="rope_interleave"):
            reshard.convert(source, tmp_path / "c", **options)


def test_args_inside_the_dcp(tiny, tmp_path):
    """As Megatron-Core saves them from 0.19 on."""
    folder = save_dist(tmp_path / "in", dist_tensors(tiny()) | {"common_state/shard_0_1": [{"args": args_of(tiny())}]})
    (folder / "common.pt").unlink()
    check_read(folder, tiny(), tmp_path / "out")


def test_export_takes_the_newest_whole_iteration_with_the_runs_config(tmp_path):
    run, iteration = copy_of(LEGACY, tmp_path)
    shutil.copyfile(sample(LEGACY) / "hf/config.json", run / "config.json")
    shutil.copytree(iteration, run / "iter_0000040", ignore=shutil.ignore_patterns("mp_rank_01_001"))
    reshard.export(run, tmp_path / "out")
    models.assert_same(models.tensors(tmp_path / "out/step-30"), models.tensors(sample(LEGACY) / "hf"))
    assert models.config_of(tmp_path / "out/step-30")["eos_token_id"] == 2


def test_a_config_json_of_another_kind_is_passed_over(tmp_path):
    run, _ = copy_of(DENSE, tmp_path)
    (run / "config.json").write_text('{"lr": 0.1}')
    check_read(run, sample(DENSE) / "hf", tmp_path / "out")


def test_a_config_that_computes_otherwise_is_reported(tmp_path):
    changes = {"norm_topk_prob": False, "rms_norm_eps": 0.1, "rope_parameters": {"rope_theta": 5.0}}
    (tmp_path / "config.json").write_text(json.dumps(models.config_of(sample(MOE) / "hf") | changes))
    notes = str(reshard.convert(sample(MOE) / "native", tmp_path / "out", config=tmp_path).notes)
    assert all(f"the config gives {key}" in notes for key in ("norm_topk_prob", "rms_norm_eps", "rope_theta"))
    notes = reshard.convert(sample(MOE) / "native", tmp_path / "true", config=sample(MOE) / "hf").notes
    assert "the config gives" not in str(notes)


def test_writing_does_not_move_a_runs_tracker_unasked(tiny, tmp_path):
    run, _ = copy_of(DENSE, tmp_path)
    with pytest.raises(InputError, match="--overwrite"):
        reshard.convert(tiny(), run, to="megatron")
    reshard.convert(tiny(), run, to="megatron", overwrite=True)
    check_read(run / "release", tiny(), tmp_path / "out")
    assert reshard.diff(run / "iter_0000020", sample(DENSE) / "hf", config=sample(DENSE) / "hf").equal


def test_gate_and_up_stored_apart(tiny, tmp_path):
    hf, tensors = tiny("qwen3_moe"), {}
    for name, tensor in megatron.whole_tensors(hf).items():
        name = name.replace("experts.", "experts.experts.")
        tensors |= dict(zip((name + "_w", name + "_v"), tensor.chunk(2))) if "fc1" in name else {name: tensor}
    check_read(save_dist(tmp_path / "in", tensors, args_of(hf)), hf, tmp_path / "out")


def test_norms_centred_on_zero(tiny, tmp_path):
    hf = tiny("qwen3")
    tensors = {key: tensor - 1 if "norm" in key else tensor for key, tensor in dist_tensors(hf).items()}
    reshard.convert(save_dist(tmp_path / "in", tensors, args_of(hf, apply_layernorm_1p=True)), tmp_path / "out")
    expected = {name: tensor - 1 + 1 if "norm" in name else tensor for name, tensor in models.tensors(hf).items()}
    models.assert_same(models.tensors(tmp_path / "out"), expected)


def test_rope_on_adjacent_channels(tiny, tmp_path):
    state = models.tensors(tiny())
    for name in filter(re.compile("[qk]_proj").search, state):
        state[name] = state[name].unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
    paired = models.write(tmp_path / "paired", state, models.config_of(tiny()))
    check_read(save_legacy(tmp_path / "run", paired, tp=2, rotary_interleaved=True), tiny(), tmp_path / "out")


def test_optimizer_state_is_listed_and_not_fetched(tiny, tmp_path):
    moments = {"optimizer.state.exp_avg.output_layer.weight": torch.ones(1 << 20)}
    moments["chained_1.optimizer.distributed.dp_group_idx_0.gbuf_idx_0.param"] = torch.ones(1 << 20)
    others = {"rng_state/shard_0.0_1.1": "state", "mtp.layers.0.enorm.weight": torch.ones(48)}
    report = check_read(
        save_dist(tmp_path / "in", dist_tensors(tiny()) | moments | others, args_of(tiny())), tiny(), tmp_path / "a"
    )
    assert (
        rules_of(report).items() >= (dict.fromkeys(moments, "optimizer state") | {"rng_state": "trainer state"}).items()
    )
    assert report.bytes_read < 1 << 20

    file = save_legacy(tmp_path / "run", tiny()) / "iter_0000007/mp_rank_00/model_optim_rng.pt"
    edit(file, lambda saved: saved.update(optimizer=moments))
    torch.save(moments, file.with_name("distrib_optim.pt"))
    report = check_read(tmp_path / "run", tiny(), tmp_path / "b")
    assert rules_of(report)["optimizer"] == rules_of(report)["mp_rank_00/distrib_optim.pt"] == "optimizer state"
    assert report.bytes_read < 1 << 20


def test_megatron_bridges_run_config(tiny, tmp_path):
    scaling = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = models.config_of(tiny(**UNBIASED))
    config["rope_parameters"] |= scaling | {"original_max_position_embeddings": 8192, "rope_theta": 5e5}
    hf = models.write(tmp_path / "hf", models.tensors(tiny(**UNBIASED)), config)
    fields = {
        "_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider",
        "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
        "gated_linear_unit": True,
        "share_embeddings_and_output_weights": False,
        "layernorm_epsilon": "1e-6",
        "rope_scaling": True,
        "rope_scaling_factor": 32.0,
        "seq_length": 64,
    }
    same = "num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels vocab_size"
    fields |= {key: getattr(args_of(hf), key) for key in [*same.split(), "rotary_base", "position_embedding_type"]}
    folder = save_dist(tmp_path / "iter_0000001", dist_tensors(hf))
    with pytest.raises(InputError, match=r"no args and no run_config\.yaml.*--config"):
        reshard.convert(folder, tmp_path / "a")
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"model": fields}))
    check_read(folder, hf, tmp_path / "a", config=tmp_path / "mine.yaml")
    (tmp_path / "mine.yaml").rename(folder / "run_config.yaml")
    check_read(folder, hf, tmp_path / "b")
    (folder / "run_config.yaml").write_text("model: [")
    with pytest.raises(InputError, match="not a Megatron-Bridge run config"):
        reshard.convert(folder, tmp_path / "c")


@pytest.mark.parametrize("nest", ["dist_ckpt", "model/dist_ckpt"])
def test_a_verl_run(tiny, tmp_path, nest):
    actor = tmp_path / "run/global_step_3/actor"
    save_dist(actor / nest, dist_tensors(tiny()))
    shutil.copytree(tiny(), actor / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
    (actor / "huggingface/tokenizer.json").write_text("{}")
    (tmp_path / "run" / TRACKER).write_text("3")
    for number, source in enumerate([tmp_path / "run", actor / nest]):
        check_read(source, tiny(), tmp_path / str(number))
        assert (tmp_path / str(number) / "tokenizer.json").exists()


def test_the_tracker_decides_and_may_move_on(tmp_path):
    run, _ = copy_of(DENSE, tmp_path)
    (run / "iter_0000099").mkdir()
    (run / "iter_0000099/common.pt").write_bytes(b"")
    check_read(run, sample(DENSE) / "hf", tmp_path / "out")
    (run / TRACKER).write_text("20\n")
    assert reshard.convert(run, tmp_path / "out").status == "unchanged"


def test_padding_stays_when_the_tokenizer_decides_the_vocabulary(tiny, tmp_path):
    folder = save_dist(tmp_path / "in", dist_tensors(tiny()), args_of(tiny(), tokenizer_type="HuggingFaceTokenizer"))
    assert "includes any padding" in str(reshard.convert(folder, tmp_path / "a").notes)
    torch.testing.assert_close(models.logits(tmp_path / "a")[..., :101], models.logits(tiny()))
    check_read(folder, tiny(), tmp_path / "b", config=tiny())


def rank_file(iteration, name="mp_rank_01_001"):
    return iteration / name / "model_optim_rng.pt"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (DENSE, lambda at: (at / "__2_1.distcp").unlink(), "__2_1.distcp is missing"),
        (DENSE, lambda at: shutil.copy(at / "__0_0.distcp", at / "__1_0.distcp"), "another save"),
        (DENSE, lambda at: (at / "metadata.json").unlink(), "has not finished.*fsdp_dtensor"),
        (DENSE, lambda at: (at / ".metadata").unlink(), r"\.metadata is missing"),
        (DENSE, lambda at: (at / "metadata.json").write_text('{"sharded_backend": "zarr"}'), "zarr format"),
        (DENSE, lambda at: (at.parent / TRACKER).write_text("21"), "names '21', which is missing"),
        (LEGACY, lambda at: shutil.rmtree(at / "mp_rank_01_001"), r"lacks ranks:\s+mp_rank_01_001"),
        (LEGACY, lambda at: rank_file(at).unlink(), "mp_rank_01_001/model_optim_rng.pt is missing"),
        (LEGACY, lambda at: rank_file(at).write_bytes(rank_file(at).read_bytes()[:999]), "mp_rank_01_001"),
        (LEGACY, lambda at: shutil.copytree(at / "mp_rank_01_001", at / "mp_rank_02_001"), "different saves"),
    ],
)
def test_damaged_saves_are_refused(tmp_path, name, damage, message):
    run, iteration = copy_of(name, tmp_path)
    damage(iteration)
    with pytest.raises(InputError, match=message):
        reshard.convert(run, tmp_path / "out")


FC2 = "decoder.layers.0.mlp.linear_fc2.weight"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda saved: saved.update(iteration=8), InputError, "different saves"),
        (lambda saved: saved.pop("model"), InputError, "holds no model"),
        (lambda saved: saved["model"].pop(FC2), InputError, "only 1 of the 2 tensor ranks"),
        (lambda saved: saved["model"].update({FC2: torch.ones(3)}), InputError, "do not fit together"),
        (lambda saved: saved["model"].update(value_head=torch.ones(3)), InputError, "--drop 'value_head'"),
        (lambda saved: saved["model"]["decoder.final_layernorm.weight"].add_(1), ValuesError, "--trust-first-copy"),
    ],
)
def test_a_rank_that_disagrees(tiny, tmp_path, change, error, message):
    run = save_legacy(tmp_path / "run", tiny(), tp=2)
    edit(rank_file(run / "iter_0000007", "mp_rank_01"), change)
    with pytest.raises(error, match=message):
        reshard.convert(run, tmp_path / "out")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"normalization": "LayerNorm"}, "does not cover.*normalization = LayerNorm"),
        ({"attention_output_gate": True}, "attention_output_gate"),
        ({"hybrid_override_pattern": "M*M"}, "hybrid_override_pattern"),
        ({"swiglu": False}, "swiglu = False.*--config"),
        ({"rotary_percent": 0.5}, "rotary_percent.*--config"),
        ({"position_embedding_type": "learned_absolute"}, "learned_absolute"),
        ({"num_experts": 4, "moe_router_score_function": "sigmoid"}, "sigmoid"),
        ({"num_layers": "three"}, "common.pt.*num_layers"),
        ({"num_layers": 2}, r"no place for these tensors:\s+decoder\.layers\.2"),
        ({"ffn_hidden_size": 96}, "other shapes"),
    ],
)
def test_variants_are_refused_by_name(tiny, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        reshard.convert(save_dist(tmp_path / "in", dist_tensors(tiny()), args_of(tiny(), **changes)), tmp_path / "out")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 20}, "contradicts.*heads 3, not 6"),
        ({"num_hidden_layers": 5}, r"missing:\s+decoder\.layers\.4"),
        ({"vocab_size": 90}, "more than padding"),
        ({"vocab_size": 113}, "other shapes"),
        ({"model_type": "gemma2"}, "not gemma2"),
    ],
)
def test_another_models_config_is_refused(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(models.config_of(sample(DENSE) / "hf") | changes))
    with pytest.raises(InputError, match=message):
        reshard.convert(sample(DENSE) / "native", tmp_path / "out", config=tmp_path / "config.json")


@pytest.mark.parametrize(
    ("family", "changes", "options", "message"),
    [
        ("llama", {"mlp_bias": False}, {}, "biases on Q, K and V, on every linear layer or on none"),
        ("gemma2", {}, {}, "not gemma2"),
        ("llama", {}, {"tp": 2}, "takes no --tp"),
        ("llama", {}, {"dtype": "fp8"}, "--dtype bf16"),
    ],
)
def test_what_megatron_cannot_build_is_refused(tiny, tmp_path, family, changes, options, message):
    with pytest.raises(InputError, match=message):
        reshard.convert(tiny(family, **changes), tmp_path, to="megatron", **options)
