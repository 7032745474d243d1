"""Both TensorRT-LLM layouts, judged by the real converters' files and by a forward pass over the ranks."""

import configparser
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from tests.support import models, seq2seq
from tests.support.outside import hub_model, sample
from tests.support.tensorrt import Engine, seq2seq_logits

BIN, LLAMA, T5 = "trtllm-bin-t5-gated-tp2", "trtllm-llama-tp4-pp2", "trtllm-t5-gated-tp2-pp2"
EARLY = {"set": {"names": "early"}}
GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "own_head": True}
GPTJ = {"vocab_size": 101, "n_embd": 48, "n_layer": 3, "n_head": 4, "rotary_dim": 8, "n_positions": 64}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected.numpy(), rtol=0, atol=2e-5 * float(expected.abs().max()))


def edit(folder, **changes):
    (folder / "config.json").write_text(json.dumps(models.config_of(folder) | changes))


def forget_the_original_config(folder):
    """Leave only what the real converters write."""
    if "huggingface_config" in models.config_of(folder):
        edit(folder, huggingface_config=None)
    else:
        (folder / "config.json").unlink()


def native(name, tmp_path):
    return shutil.copytree(sample(name) / "native", tmp_path / "native", copy_function=shutil.copyfile)


def refused(match, source, tmp_path, **options):
    with pytest.raises(reshard.InputError, match=match):
        reshard.convert(source, tmp_path / "refused", **options)
    assert not (tmp_path / "refused").exists()


def test_bin_files_are_the_converters(tmp_path):
    reshard.convert(sample(BIN) / "hf", tmp_path, to="trtllm-bin", tp=2)
    skip = ("reshard.json", "config.json", "config.ini")
    assert models.contents(tmp_path, skip) == models.contents(sample(BIN) / "native", skip)
    ours, theirs = configparser.ConfigParser(), configparser.ConfigParser()
    ours.read(tmp_path / "config.ini")
    theirs.read(sample(BIN) / "native/config.ini")
    for section in theirs.sections():
        differing = {key for key, value in ours[section].items() if value != theirs[section].get(key)}
        assert differing == (set() if section == "structure" else {"q_scaling", "n_positions", "scale_decoder_outputs"})
    assert ours["decoder"].getfloat("q_scaling") == 6**-0.5


@pytest.mark.parametrize(("name", "tp"), [(LLAMA, 4), (T5, 2)])
def test_rank_files_are_the_converters(tmp_path, name, tp):
    theirs = sample(name) / "native"
    reshard.convert(sample(name) / "hf", tmp_path, to="trtllm", tp=tp, pp=2, **EARLY)
    skip = ("reshard.json", "config.json")
    assert models.contents(tmp_path, skip) == models.contents(theirs, skip)
    for path in theirs.rglob("config.json"):
        ours, expected = models.config_of(tmp_path / path.parent.relative_to(theirs)), models.config_of(path.parent)
        expected |= {"q_scaling": 5**-0.5} if name == T5 else {}
        for optional in ("mapping", "quantization"):
            assert ours.pop(optional).items() <= expected.pop(optional).items()
        assert ours.keys() ^ expected.keys() <= {"huggingface_config", "kv_dtype"}
        assert all(ours[key] == expected[key] for key in ours.keys() & expected.keys())


@pytest.mark.parametrize("name", [BIN, LLAMA, T5])
@pytest.mark.parametrize("given", [False, True])
def test_samples_are_read(tmp_path, name, given):
    original = sample(name) / "hf"
    report = reshard.convert(sample(name) / "native", tmp_path, config=original if given else None)
    models.assert_same(models.tensors(tmp_path), models.tensors(original))
    tokens = torch.tensor([[token % 60 for token in seq2seq.SOURCE]])
    inputs = {} if name == LLAMA else {"decoder_input_ids": tokens}
    auto = "AutoModelForCausalLM" if name == LLAMA else seq2seq.AUTO
    assert torch.equal(*(models.load(folder, auto)(tokens, **inputs).logits for folder in (tmp_path, original)))
    assert any("q_scaling" in note for note in report.notes) == (name != LLAMA)


@pytest.mark.parametrize("repo", ["google-t5/t5-small", "google/flan-t5-small"])
def test_real_models(tmp_path, repo):
    source = hub_model(repo)
    expected = seq2seq.logits(source)
    for layout in ("trtllm-bin", "trtllm"):
        reshard.convert(source, tmp_path / layout, to=layout, tp=2)
        assert_close(seq2seq_logits(tmp_path / layout, 2, seq2seq.SOURCE, seq2seq.TARGET), expected)
        forget_the_original_config(tmp_path / layout)
        reshard.convert(tmp_path / layout, tmp_path / "back")
        assert torch.equal(seq2seq.logits(tmp_path / "back"), expected)
        assert reshard.diff(source, tmp_path / "back").equal
        shutil.rmtree(tmp_path / layout), shutil.rmtree(tmp_path / "back")


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("t5", {}, {"to": "trtllm-bin", "tp": 1}),
        ("t5", GATED, {"to": "trtllm-bin", "tp": 4}),
        ("t5", {"own_head": True}, {"to": "trtllm-bin", "tp": 2}),
        ("t5", {"tie_word_embeddings": False}, {"to": "trtllm-bin", "tp": 2}),
        ("t5", {"own_head": True, "vocab_size": 101}, {"tp": 4, "pp": 2}),
        ("t5", GATED | {"feed_forward_proj": "gated-silu"}, {"tp": 2, "pp": 2, **EARLY}),
        ("bart", {"activation_function": "relu", "vocab_size": 101}, {"tp": 4, "pp": 2}),
        ("bart", {"activation_function": "gelu_new", "scale_embedding": False}, {"tp": 2, **EARLY}),
    ],
)
def test_encoder_decoders(tmp_path, family, changes, options):
    source, out = seq2seq.save(tmp_path / "hf", family, **changes), tmp_path / "out"
    reshard.convert(source, out, **{"to": "trtllm"} | options)
    assert_close(seq2seq_logits(out, options["tp"], seq2seq.SOURCE, seq2seq.TARGET), seq2seq.logits(source))
    assert not any("rebuilt" in note for note in reshard.inspect(out).notes)
    forget_the_original_config(out)
    reshard.convert(out, tmp_path / "back")
    assert torch.equal(seq2seq.logits(tmp_path / "back"), seq2seq.logits(source))
    if family == "t5" and "to" not in options:
        assert ("rel_attn_table" in load_file(out / "decoder/rank1.safetensors")) == ("set" not in options)


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}, {"tp": 4, "pp": 2}),
        ("llama", {"tie_word_embeddings": True}, {"tp": 2, "pp": 3, **EARLY}),
        ("mistral", {}, {"tp": 2}),
        ("mixtral", {}, {"tp": 4, "ep": 2, "pp": 2}),
        ("mixtral", {}, {"tp": 2, **EARLY}),
        ("mixtral", {}, {"tp": 2, "ep": 2, **EARLY}),
        ("gptj", {}, {"tp": 4, "pp": 2}),
    ],
)
def test_decoders(tmp_path, family, changes, options):
    source, out = tmp_path / "hf", tmp_path / "out"
    models.build(family, (GPTJ if family == "gptj" else models.CONFIGS[family]) | changes).save_pretrained(source)
    reshard.convert(source, out, to="trtllm", **options)
    assert_close(Engine.of_checkpoint(out).causal_logits([1, 5, 99, 17, 42, 3, 64, 8]), models.logits(source)[0])
    reshard.convert(out, tmp_path / "kept")
    models.assert_same(models.tensors(tmp_path / "kept"), models.tensors(source))
    assert models.config_of(source).items() <= models.config_of(tmp_path / "kept").items()
    forget_the_original_config(out)
    reshard.convert(out, tmp_path / "rebuilt")
    assert torch.equal(models.logits(tmp_path / "rebuilt"), models.logits(source))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_routers_are_f32_and_come_back_unless_that_rounds(tiny, tmp_path, dtype):
    source, name = tiny("mixtral", dtype), "transformer.layers.1.mlp.router.weight"
    reshard.convert(source, tmp_path / "out", to="trtllm")
    state = load_file(tmp_path / "out/rank0.safetensors")
    assert state[name].dtype == torch.float32
    assert reshard.diff(source, tmp_path / "out").equal
    save_file(state | {name: state[name] * 1.00001}, tmp_path / "out/rank0.safetensors")
    reshard.convert(tmp_path / "out", tmp_path / "back")
    assert torch.equal(
        models.tensors(tmp_path / "back")["model.layers.1.block_sparse_moe.gate.weight"], state[name] * 1.00001
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_a_parallel_embedding_is_read(tmp_path, axis):
    folder, name = native(LLAMA, tmp_path), "transformer.vocab_embedding.weight"
    for t in range(4):
        state = load_file(file := folder / f"rank{t}.safetensors")
        table = torch.nn.functional.pad(state[name], (0, 0, 0, 1 - axis))
        save_file(state | {name: table.chunk(4, axis)[t].contiguous()}, file)
    edit(folder, use_parallel_embedding=True, embedding_sharding_dim=axis)
    assert reshard.diff(folder, sample(LLAMA) / "hf").equal


def test_an_edit_of_the_engines_config_outranks_the_kept_one(tiny, tmp_path):
    reshard.convert(tiny(), tmp_path / "out", to="trtllm")
    edit(tmp_path / "out", rotary_base=777.0)
    reshard.convert(tmp_path / "out", tmp_path / "back")
    assert models.config_of(tmp_path / "back")["rope_theta"] == 777.0


def test_the_converters_subfolders_are_found(tmp_path):
    shutil.copytree(sample(T5) / "native", tmp_path / "b/tp2/pp2")
    shutil.copytree(sample(BIN) / "native", tmp_path / "a/tp2")
    assert [reshard.inspect(tmp_path / name).layout for name in "ab"] == ["trtllm-bin", "trtllm"]
    shutil.copytree(sample(BIN) / "native", tmp_path / "a/tp4")
    refused("name one of tp2/, tp4/", tmp_path / "a", tmp_path)


def test_replicas_that_differ_fail(tmp_path):
    file = native(T5, tmp_path) / "encoder/rank3.safetensors"
    state = load_file(file)
    state["encoder_layers.1.attention.rel_attn_table"][0, 0] += 1
    save_file(state, file)
    with pytest.raises(reshard.RunError, match=r"copies of encoder.*relative_attention_bias"):
        reshard.convert(tmp_path / "native", tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "glob", "match"),
    [
        (BIN, "lm_head.weight.1.bin", r"lacks files:\n  lm_head.weight.1.bin"),
        (BIN, "*.1.bin", "at tp 1; is a rank lost"),
        (BIN, "config.ini", "config.ini is missing"),
        (LLAMA, "rank7.safetensors", r"lacks rank files:\n  rank7"),
        (LLAMA, "config.json", "config.json is missing"),
        (T5, "encoder/rank*", "encoder/rank0"),
        (T5, "decoder/config.json", "decoder/config.json is missing"),
    ],
)
def test_missing_files(tmp_path, name, glob, match):
    for path in native(name, tmp_path).glob(glob):
        path.unlink()
    refused(match, tmp_path / "native", tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "match"),
    [
        ("weight_data_type = float32", "weight_data_type = float16", r"bytes, and F16\["),
        ("weight_data_type = float32", "weight_data_type = int8", "weight_data_type"),
        ("num_heads = 8", "", "does not record num_heads"),
        ("num_heads = 8", "num_heads = 3", "its tp 2 does not fit"),
        ("d_ff = 28", "d_ff = %(wide)s", "d_ff"),
        ("[structure]", "structure", "not a valid INI"),
        ("t5_with_bias = false", "t5_with_bias = true", "without biases"),
        ("num_decoder_layers = 4", "num_decoder_layers = 3", "decoder.block"),
    ],
)
def test_bad_ini(tmp_path, old, new, match):
    file = native(BIN, tmp_path) / "config.ini"
    file.write_text(file.read_text().replace(old, new))
    refused(match, file.parent, tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "match"),
    [
        (LLAMA, {"quantization": {"quant_algo": "W4A16_AWQ"}}, "quantised with W4A16_AWQ"),
        (LLAMA, {"architecture": "FalconForCausalLM"}, "FalconForCausalLM"),
        (LLAMA, {"mapping": {"world_size": 4, "tp_size": 4}}, "more rank files"),
        (LLAMA, {"mapping": {"world_size": 8, "tp_size": 4}}, "world_size"),
        (LLAMA, {"mapping": [1]}, "mapping"),
        (LLAMA, {"num_attention_heads": None}, "does not record num_attention_heads"),
        (LLAMA, {"intermediate_size": 96}, "other shapes"),
        (T5, {"layernorm_position": 1}, "layernorm_position"),
        (T5, {"model_type": "nmt"}, "nmt"),
        (T5, {"mapping": {"tp_size": 4}}, "different parallel sizes"),
    ],
)
def test_bad_config(tmp_path, name, changes, match):
    edit(native(name, tmp_path) / ("decoder" if name == T5 else ""), **changes)
    refused(match, tmp_path / "native", tmp_path)


def test_a_given_config_fills_gaps_and_is_checked(tmp_path):
    folder, config = native(LLAMA, tmp_path), models.config_of(sample(LLAMA) / "hf")
    other = models.write(tmp_path / "other", {}, config | {"num_attention_heads": 16, "num_key_value_heads": 4})
    refused("disagree on these tensors", folder, tmp_path, config=other)
    refused("give the Hugging Face one", folder, tmp_path, config=folder)
    edit(folder, num_attention_heads=None)
    assert reshard.diff(folder, sample(LLAMA) / "hf", config=sample(LLAMA) / "hf").equal


def test_models_that_the_target_cannot_express(tiny, tmp_path):
    refused("holds t5, and not llama", tiny(), tmp_path, to="trtllm-bin")
    refused("and not qwen3", tiny("qwen3"), tmp_path, to="trtllm")
    refused("early or late", tiny(), tmp_path, to="trtllm", set={"names": "old"})
    refused("--pp 2 does not divide 3 layers", tiny(), tmp_path, to="trtllm", pp=2, **EARLY)
    refused("--ep 1 or --ep 4", tiny("mixtral"), tmp_path, to="trtllm", tp=4, ep=2, **EARLY)
    state, config = models.tensors(tiny()), models.config_of(tiny())
    yarn = models.write(tmp_path / "yarn", state, config | {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}})
    refused("no yarn RoPE scaling", yarn, tmp_path, to="trtllm", **EARLY)
    mixed = models.write(tmp_path / "mixed", state | {"model.norm.weight": state["model.norm.weight"].half()}, config)
    refused("one dtype.*--dtype", mixed, tmp_path, to="trtllm")
    odd = seq2seq.save(tmp_path / "odd", "t5", vocab_size=101)
    refused("101 vocabulary", odd, tmp_path, to="trtllm-bin", tp=2)
    refused("101 vocabulary", odd, tmp_path, to="trtllm", tp=2, **EARLY)


def test_a_logits_bias_is_dropped_only_on_request(tmp_path):
    saved = seq2seq.save(tmp_path / "saved", "bart")
    state = models.tensors(saved) | {"final_logits_bias": torch.ones(1, 100)}
    source = models.write(tmp_path / "hf", state, models.config_of(saved))
    refused("final_logits_bias is not zero", source, tmp_path, to="trtllm")
    reshard.convert(source, tmp_path / "out", to="trtllm", drop="final_logits_bias")
