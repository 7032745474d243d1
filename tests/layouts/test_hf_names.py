"""The ways in which real Hugging Face checkpoints differ from the tidy one."""

import pytest
import torch

import reshard
from reshard import InputError
from tests.support import models

EMBED, HEAD, TIE = "model.embed_tokens.weight", "lm_head.weight", "tie_word_embeddings"


def parts(folder, without=(), **changes):
    config = {key: value for key, value in models.config_of(folder).items() if key not in without}
    return models.tensors(folder), config | changes


@pytest.fixture
def convert(tmp_path):
    """Through ranks and back, so that every name must be claimed. Gives the first report."""

    def run(state, config, **options):
        report = reshard.convert(models.write(tmp_path / "in", state, config), tmp_path / "ranks", tp=2, **options)
        reshard.convert(tmp_path / "ranks", tmp_path / "out")
        return report

    return run


def dropped(report):
    return {item["name"]: item["rule"] for item in report.as_dict()["dropped"]}


class TestTying:
    def test_an_equal_head_is_a_copy(self, tiny, convert, tmp_path):
        state, config = parts(tiny("qwen2"))
        assert dropped(convert(state | {HEAD: state[EMBED]}, config)) == {HEAD: "a copy of the tied embedding"}
        models.assert_same(models.tensors(tmp_path / "out"), state)

    def test_a_trained_head_is_kept(self, tiny, convert, tmp_path):
        state, config = parts(tiny("qwen2"))
        convert(state := state | {HEAD: state[EMBED].flip(0)}, config)
        assert models.config_of(tmp_path / "out")[TIE] is False
        models.assert_same(models.load(tmp_path / "out").state_dict(), state)

    def test_a_difference_that_the_samples_miss_fails_the_run(self, tiny, convert):
        state, config = parts(tiny("qwen2", vocab_size=30000))
        head = state[EMBED].clone()
        head[100, 3] += 1
        with pytest.raises(reshard.RunError, match=f"copies of {EMBED} differ"):
            convert(state | {HEAD: head}, config)

    def test_only_the_head_is_stored(self, tiny, convert, tmp_path):
        state, config = parts(tiny("qwen2"))
        convert({HEAD if name == EMBED else name: tensor for name, tensor in state.items()}, config)
        models.assert_same(models.tensors(tmp_path / "out"), state)

    def test_a_silent_config_and_no_head(self, tiny, convert, tmp_path):
        convert(*parts(tiny("qwen2"), without=[TIE]))
        assert torch.equal(models.logits(tmp_path / "out"), models.logits(tiny("qwen2")))

    def test_an_untied_config_and_no_head(self, tiny, convert):
        with pytest.raises(InputError, match=f"missing:\n  {HEAD}"):
            convert(*parts(tiny("qwen2"), tie_word_embeddings=False))

    def test_equal_ends_of_an_untied_model_both_stay(self, tiny, convert, tmp_path):
        state, config = parts(tiny())
        convert(state := state | {HEAD: state[EMBED]}, config)
        models.assert_same(models.tensors(tmp_path / "out"), state)

    def test_a_classifier_needs_no_head(self, tiny, convert, tmp_path):
        state, config = parts(tiny(), architectures=["SmolLMForSequenceClassification"])
        del state[HEAD]
        convert(state, config)
        assert models.config_of(tmp_path / "out")[TIE] is False


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: "module." + name,
        lambda name: "_orig_mod.module._orig_mod." + name,
        lambda name: "_fsdp_wrapped_module." + name.replace(".mlp.", "._checkpoint_wrapped_module._orig_mod.mlp."),
    ],
)
def test_wrapper_names_are_removed_and_reported(tiny, convert, tmp_path, wrap):
    state, config = parts(tiny())
    report = convert({wrap(name): tensor for name, tensor in state.items()}, config)
    assert any("removed the wrapper" in note for note in report.notes)
    models.assert_same(models.tensors(tmp_path / "out"), state)


def test_a_wrapped_name_that_collides(tiny, convert):
    state, config = parts(tiny())
    with pytest.raises(InputError, match=f"would both be named {HEAD}"):
        convert(state | {"module." + HEAD: state[HEAD]}, config)


@pytest.mark.parametrize(
    ("family", "prefix"), [("gpt2", "transformer."), ("qwen2", "model."), ("gpt_neox", "gpt_neox.")]
)
def test_a_missing_prefix_stays_missing(tiny, convert, tmp_path, family, prefix):
    state, config = parts(tiny(family))
    convert(state := {name.removeprefix(prefix): tensor for name, tensor in state.items()}, config)
    models.assert_same(models.tensors(tmp_path / "out"), state)
    assert reshard.diff(tmp_path / "out", tiny(family)).equal


@pytest.mark.parametrize(
    ("family", "buffers"),
    [
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
        ("gpt_neox", [f"gpt_neox.layers.1.attention.{end}" for end in ("bias", "masked_bias", "rotary_emb.inv_freq")]),
        ("llama", ["model.layers.2.self_attn.rotary_emb.inv_freq", "model.rotary_emb.inv_freq", "model.position_ids"]),
    ],
)
def test_old_buffers_are_dropped_by_name(tiny, convert, tmp_path, family, buffers):
    state, config = parts(tiny(family))
    report = convert(state | dict.fromkeys(buffers, torch.ones(())), config)
    assert dropped(report) == dict.fromkeys(buffers, "a buffer that loaders rebuild")
    models.assert_same(models.tensors(tmp_path / "out"), state)


def test_the_name_that_a_head_has_in_memory(tiny, convert, tmp_path):
    state, config = parts(tiny("gpt_neox"))
    convert({name.replace("embed_out", "lm_head"): tensor for name, tensor in state.items()}, config)
    models.assert_same(models.tensors(tmp_path / "out"), state)


class TestRope:
    SCALING = {"rope_type": "linear", "factor": 2.0}  # noqa: RUF012

    def test_the_new_spelling_gains_the_old(self, tiny, convert, tmp_path):
        convert(*parts(tiny(), rope_parameters=self.SCALING | {"rope_theta": 777.0}))
        config = models.config_of(tmp_path / "out")
        assert (config["rope_theta"], config["rope_scaling"]) == (777.0, self.SCALING)
        assert torch.equal(models.logits(tmp_path / "out"), models.logits(tmp_path / "in"))
        assert not torch.equal(models.logits(tmp_path / "out"), models.logits(tiny()))

    def test_the_old_spelling_keeps_its_bytes(self, tiny, convert, tmp_path):
        convert(*parts(tiny(), without=["rope_parameters"], rope_theta=777.0, rope_scaling=self.SCALING))
        assert (tmp_path / "out/config.json").read_bytes() == (tmp_path / "in/config.json").read_bytes()

    def test_spellings_that_disagree(self, tiny, convert):
        with pytest.raises(InputError, match="rope_theta as 777"):
            convert(*parts(tiny(), rope_theta=777.0))


class TestUnknownArchitecture:
    def test_it_is_cast_and_sharded_with_every_tensor(self, tmp_path):
        state = {
            "module.a.weight": torch.randn(5, 3),
            "b.steps": torch.arange(4),
            "c.rotary_emb.inv_freq": torch.rand(2),
        }
        source = models.write(tmp_path / "in", state, {"model_type": "novel", "torch_dtype": "float32"})
        reshard.convert(source, tmp_path / "out", dtype="bf16", max_shard_size=32)
        expected = {
            name.removeprefix("module."): t.bfloat16() if t.is_floating_point() else t for name, t in state.items()
        }
        models.assert_same(models.tensors(tmp_path / "out"), expected)
        assert models.config_of(tmp_path / "out") == {"model_type": "novel", "torch_dtype": "bfloat16"}

    def test_it_is_not_cut(self, tiny, convert):
        with pytest.raises(InputError, match=r"'novel' is not a known family; --family NAME.*docs/families.md"):
            convert(*parts(tiny(), model_type="novel"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 4}, r"missing:\n.*layers.3"),
        ({"num_hidden_layers": 2}, r"claims these tensors:\n.*layers.2"),
        ({"intermediate_size": 96}, r"\[80, 48\], not \[96, 48\]"),
        ({"hidden_size": "48"}, "hidden_size is '48', not a whole number"),
        ({"num_hidden_layers": 10**9}, "more than"),
    ],
)
def test_a_config_of_another_model(tiny, convert, changes, message):
    with pytest.raises(InputError, match=message):
        convert(*parts(tiny(), **changes))


def test_a_half_published_output_is_not_a_source(tiny, tmp_path):
    source = models.write(tmp_path / "in", models.tensors(tiny()))
    (source / "INCOMPLETE.safetensors").write_text("-")
    with pytest.raises(InputError, match="is being written by reshard"):
        reshard.convert(source, tmp_path / "out")


def test_fused_experts_need_a_family(tiny, tmp_path):
    config = models.config_of(tiny("qwen3_moe")) | {"model_type": "unheard_of"}
    source = models.write(tmp_path / "in", models.tensors(tiny("qwen3_moe")), config)
    with pytest.raises(reshard.InputError, match="experts=fused needs the model's axes"):
        reshard.convert(source, tmp_path / "out", set={"experts": "fused"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_bias": "false"}, "attention_bias is the text 'false'"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps is the text"),
        ({"rope_parameters": {"rope_theta": "1e4"}}, "rope_theta is the text"),
        ({"rope_parameters": {"full_attention": 3}}, "full_attention is not a JSON object"),
        ({"rope_parameters": {"sliding_attention": 3}}, "sliding_attention is not a JSON object"),
    ],
)
def test_settings_of_the_wrong_type_are_refused(tiny, tmp_path, changes, message):
    source = models.write(tmp_path, models.tensors(tiny()), models.config_of(tiny()) | changes)
    with pytest.raises(reshard.InputError, match=message):
        reshard.inspect(source)
