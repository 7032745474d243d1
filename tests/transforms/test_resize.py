"""`--resize`, judged by transformers' logits and by the rules redone in torch."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import reshard
from tests.support import models, seq2seq
from tests.support.models import assert_same, config_of, logits, tensors
from tests.support.outside import sample

KEPT = [
    ("llama", {"num_key_value_heads": 4}),
    ("llama", {"num_attention_heads": 6}),
    ("llama", {"num_attention_heads": 6, "num_key_value_heads": 3}),
    ("llama", {"num_attention_heads": 12, "num_key_value_heads": 4}),
    ("llama", {"num_attention_heads": 12, "num_key_value_heads": 3}),
    ("llama", {"num_hidden_layers": 5}),
    ("llama", {"intermediate_size": 112}),
    ("qwen2", {"num_attention_heads": 10, "num_hidden_layers": 4, "vocab_size": 128}),
    ("qwen3", {"num_key_value_heads": 4, "num_hidden_layers": 4, "vocab_size": 111}),
    ("gemma2", {"num_attention_heads": 8, "num_hidden_layers": 4, "intermediate_size": 96}),
    ("phi3", {"num_attention_heads": 8, "num_key_value_heads": 8, "intermediate_size": 88}),
    ("gpt2", {"num_hidden_layers": 4, "n_inner": 96}),
    ("gpt_neox", {"num_hidden_layers": 4, "intermediate_size": 96}),
    ("mixtral", {"intermediate_size": 96, "num_hidden_layers": 4}),
    ("qwen2_moe", {"moe_intermediate_size": 40, "shared_expert_intermediate_size": 104, "num_hidden_layers": 4}),
]


def verdict(report):
    [note] = [note for note in report.notes if note.startswith("resized")]
    return note


@pytest.mark.parametrize(("model_type", "sizes"), KEPT, ids=str)
def test_growing_keeps_the_logits(tiny, tmp_path, model_type, sizes):
    report = reshard.convert(tiny(model_type), tmp_path, resize=sizes)
    assert "function is kept" in verdict(report)
    config = models.load(tmp_path).config
    assert {key: getattr(config, key) for key in sizes} == sizes
    found = logits(tmp_path)
    torch.testing.assert_close(found[..., :101], logits(tiny(model_type)), atol=2e-5, rtol=1e-5)
    assert not found[..., 101:].any()


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("t5", {"num_heads": 6, "num_layers": 3, "num_decoder_layers": 5, "d_ff": 64, "vocab_size": 128}),
        ("bart", {"decoder_ffn_dim": 80, "vocab_size": 128}),
    ],
)
def test_growing_an_encoder_and_a_decoder(tmp_path, model_type, sizes):
    reshard.convert(source := seq2seq.save(tmp_path / "in", model_type), tmp_path / "out", resize=sizes)
    torch.testing.assert_close(seq2seq.logits(tmp_path / "out")[:, :100], seq2seq.logits(source), atol=2e-5, rtol=1e-5)
    if model_type == "bart":
        with pytest.raises(reshard.InputError, match="no faithful rule for more layers"):
            reshard.convert(source, tmp_path / "refused", resize={"decoder_layers": 5})


def test_growing_stacked_experts_and_attention_sinks(tmp_path):
    config = models.DECODER | {"head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2}
    models.build("gpt_oss", config).save_pretrained(tmp_path / "in")
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 8, "intermediate_size": 96, "num_hidden_layers": 4}
    reshard.convert(tmp_path / "in", tmp_path / "out", resize=sizes)
    torch.testing.assert_close(logits(tmp_path / "out"), logits(tmp_path / "in"), atol=2e-5, rtol=1e-5)


def test_growing_a_quantised_deepseek(tmp_path):
    config = config_of(source := sample("deepseek-fp8-mp2") / "hf")
    sizes = {key: 2 * config[key] for key in ("num_attention_heads", "moe_intermediate_size", "num_hidden_layers")}
    with pytest.raises(reshard.InputError, match="--dtype bf16"):
        reshard.convert(source, tmp_path / "out", resize=sizes)
    reshard.convert(source, tmp_path / "out", resize=sizes, dtype="fp32")
    reshard.convert(source, tmp_path / "plain", dtype="fp32")
    found, expected = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name)(torch.tensor([[1, 5, 9, 3]])).logits
        for name in ("out", "plain")
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_optimizer_state_must_be_dropped_first(tmp_path):
    folder = sample("picotron-tp2-pp2")
    options = {"to": "picotron", "config": folder / "hf", "resize": {"intermediate_size": 96}}
    with pytest.raises(reshard.InputError, match=r"--drop 'optimizer\.\*'"):
        reshard.convert(folder / "native", tmp_path, **options)
    reshard.convert(folder / "native", tmp_path, drop="optimizer.*", set={"lr": 1e-3}, **options)
    assert reshard.inspect(tmp_path).layout == "picotron"


def test_heads_added_at_the_end_would_change_the_logits(tiny, tmp_path):
    state = tensors(source := tiny("mistral"))
    for name, tensor in state.items():
        if "q_proj" in name or "o_proj" in name:
            state[name] = torch.nn.functional.pad(tensor, (0, 32) if "o_proj" in name else (0, 0, 0, 32))
    models.write(tmp_path, state, config_of(source) | {"num_attention_heads": 6})
    assert (logits(tmp_path) - logits(source)).abs().max() > 0.1


@pytest.mark.parametrize(
    "sizes",
    [
        {"num_attention_heads": 12, "num_key_value_heads": 6, "intermediate_size": 120, "num_hidden_layers": 4},
        {"num_key_value_heads": 1, "intermediate_size": 64, "vocab_size": 130},
    ],
)
def test_the_result_does_not_depend_on_the_cut(tiny, tmp_path, sizes):
    source = tiny("llama", "bfloat16")
    reshard.convert(source, tmp_path / "whole", resize=sizes)
    reshard.convert(source, tmp_path / "before", tp=4, pp=3)
    reshard.convert(tmp_path / "before", tmp_path / "cut", resize=sizes, tp=2, pp=2, workers=3, memory="4MiB")
    reshard.convert(tmp_path / "cut", tmp_path / "merged")
    assert_same(tensors(tmp_path / "merged"), tensors(tmp_path / "whole"))


def test_new_channels_can_learn_and_follow_the_seed(tiny, tmp_path):
    for seed in (0, 1):
        reshard.convert(tiny("llama"), tmp_path / str(seed), resize={"intermediate_size": 400}, random_seed=seed)
    first, second = tensors(tmp_path / "0"), tensors(tmp_path / "1")
    gate, up = (f"model.layers.1.mlp.{part}_proj.weight" for part in ("gate", "up"))
    new = torch.stack([first[gate][80:], first[up][80:], second[gate][80:]]).flatten(1)
    torch.testing.assert_close(new.std(1), torch.full((3,), 0.02), rtol=0.03, atol=0)
    assert (new.corrcoef() - torch.eye(3)).abs().max() < 0.04
    assert not first["model.layers.1.mlp.down_proj.weight"][:, 80:].any()


def test_fewer_kv_heads_are_means(tiny, tmp_path):
    source = tiny("llama", "bfloat16", num_attention_heads=6, num_key_value_heads=6)
    assert "not kept" in verdict(reshard.convert(source, tmp_path, resize={"num_key_value_heads": 2}))
    expected = tensors(source)
    for name, tensor in expected.items():
        if "k_proj" in name or "v_proj" in name:
            a, b, c = tensor.float().unflatten(0, (2, 3, 16)).unbind(1)
            expected[name] = ((a + b + c) / 3).flatten(0, 1).bfloat16()
    assert_same(tensors(tmp_path), expected)


@pytest.mark.parametrize(
    ("sizes", "matrix", "silenced"),
    [
        ({"num_attention_heads": 2, "num_key_value_heads": 1}, "o_proj", list(range(32, 64))),
        ({"num_attention_heads": 2}, "o_proj", [*range(16, 32), *range(48, 64)]),
        ({"intermediate_size": 56}, "down_proj", list(range(56, 80))),
    ],
)
def test_dropping_units_equals_silencing_them(tiny, tmp_path, sizes, matrix, silenced):
    state = tensors(source := tiny("llama"))
    assert "not kept" in verdict(reshard.convert(source, tmp_path / "out", resize=sizes))
    for name in state:
        if name.endswith(f"{matrix}.weight"):
            state[name][:, silenced] = 0
    models.write(tmp_path / "silenced", state, config_of(source))
    torch.testing.assert_close(logits(tmp_path / "out"), logits(tmp_path / "silenced"), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(("sizes", "kept"), [({"num_hidden_layers": 2}, [0, 1]), ({"keep_layers": "1-2"}, [1, 2])])
def test_fewer_layers(tiny, tmp_path, sizes, kept):
    report = reshard.convert(source := tiny("qwen2_moe"), tmp_path, resize=sizes)
    assert "not kept" in verdict(report) and "removed by --resize" in str(report.dropped)
    found, old = models.load(tmp_path).model.layers, models.load(source).model.layers
    assert len(found) == len(kept)
    for layer, origin in zip(found, kept):
        assert_same(layer.state_dict(), old[origin].state_dict())


def test_fewer_tokens_keep_their_logits(tiny, tmp_path):
    report = reshard.convert(tiny("llama"), tmp_path, resize=["vocab_size=100"])
    assert "no id from 100 up" in verdict(report)
    torch.testing.assert_close(logits(tmp_path), logits(tiny("llama"))[..., :100])


def test_the_present_size_changes_nothing(tiny, tmp_path):
    reshard.convert(tiny("llama"), tmp_path, resize={"num_attention_heads": 4, "hidden_size": 48})
    assert_same(tensors(tmp_path), tensors(tiny("llama")))


@pytest.mark.parametrize(
    ("model_type", "sizes", "message"),
    [
        ("llama", {"hidden_size": 96}, "no faithful rule"),
        ("llama", {"num_attention_heads": 8, "head_dim": 8}, "size of a head.*no faithful rule"),
        ("gpt2", {"n_head": 8}, "no faithful rule"),
        ("gpt_neox", {"num_attention_heads": 8}, "no faithful rule"),
        ("gpt_neox", {"num_key_value_heads": 2}, "not a size of this model"),
        ("mixtral", {"num_local_experts": 8}, "experts axis"),
        ("llama", {"num_attention_heads": 3, "num_key_value_heads": 3}, "from 2 KV heads to 3"),
        ("llama", {"num_key_value_heads": 3}, "3 KV heads do not divide"),
        ("llama", {"num_attention_heads": 10}, "divide hidden_size"),
        ("llama", {"num_layers": 4}, "did you mean 'num_hidden_layers'"),
        ("llama", {"vocab_size": 0}, "whole number"),
        ("llama", {"vocab_size": "many"}, "whole number"),
        ("llama", {"vocab_size": 2}, "eos_token_id"),
        ("llama", {"num_hidden_layers": 10**9}, "limit"),
        ("llama", {"keep_layers": "0,3"}, "not among the model's layers"),
        ("llama", {"keep_layers": "0,2", "num_hidden_layers": 3}, "both 2 and 3"),
    ],
    ids=str,
)
def test_refusals(tiny, tmp_path, model_type, sizes, message):
    with pytest.raises(reshard.InputError, match=message):
        reshard.convert(tiny(model_type), tmp_path / "out", resize=sizes)
    assert not (tmp_path / "out").exists()


def test_unknown_tensors_must_be_settled(tiny, tmp_path):
    source = models.write(tmp_path / "in", tensors(tiny()) | {"probe.weight": torch.ones(80)}, config_of(tiny()))
    with pytest.raises(reshard.InputError, match=r"probe\.weight"):
        reshard.convert(source, tmp_path / "out", resize={"intermediate_size": 96})
    reshard.convert(source, tmp_path / "out", resize={"intermediate_size": 96}, replicate="probe.*")
    assert tensors(tmp_path / "out")["probe.weight"].shape == (80,)


def test_a_depth_that_the_config_repeats_follows(tmp_path):
    """transformers 4 saves BART's encoder depth twice, and version 5 lets the second win."""
    source = seq2seq.save(tmp_path / "in", "bart")
    models.write(source, tensors(source), config_of(source) | {"num_hidden_layers": 2})
    reshard.convert(source, tmp_path / "out", resize={"encoder_layers": 1})
    assert len(models.load(tmp_path / "out", seq2seq.AUTO).model.encoder.layers) == 1


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {}),
        ("gemma3_text", {"sliding_window_pattern": 3}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
    ],
)
def test_kept_layers_keep_their_windows_where_the_config_lists_none(tiny, tmp_path, model_type, settings):
    config = {key: value for key, value in config_of(tiny(model_type)).items() if key != "layer_types"}
    source = models.write(tmp_path / "in", tensors(tiny(model_type)), config | settings)
    reshard.convert(source, tmp_path / "out", resize={"keep_layers": "1,2"})
    assert models.load(tmp_path / "out").config.layer_types == models.load(source).config.layer_types[1:]
