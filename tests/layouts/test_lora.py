"""Merging LoRA adapters, judged by peft's `merge_and_unload`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from reshard import InputError
from tests.layouts.test_ranks import slice_by_hand
from tests.support import adapters, deepseek, models
from tests.support.adapters import assert_within_one_rounding
from tests.support.outside import hub_model

Q = "base_model.model.model.layers.0.self_attn.q_proj"
VARIANTS = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "rslora": ("llama", {"use_rslora": True}),
    "patterns": ("llama", {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"1\.self_attn\.v_proj": 2, "v_proj": 11}}),
    "dora": ("llama", {"use_dora": True, "target_modules": ["q_proj", "down_proj", "embed_tokens"]}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "biases": ("llama", {"lora_bias": True, "bias": "all"}),
    "fan_in_fan_out": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "dora_fan_in_fan_out": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "fused": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "interleaved": ("gpt_neox", {"target_modules": ["query_key_value", "lm_head"]}),
    "modules_to_save": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "grown": ("llama", {"vocab_size": 110, "modules_to_save": ["lm_head", "embed_tokens"]}),
    "grown_and_adapted": ("llama", {"vocab_size": 110, "target_modules": ["embed_tokens", "lm_head"]}),
    "tied_embedding": ("qwen2", {"target_modules": ["embed_tokens"]}),
    "tied_head": ("qwen2", {"target_modules": ["lm_head"]}),
    "tied_both": ("qwen2", {"target_modules": ["lm_head", "embed_tokens"]}),
    "tied_grown": ("qwen2", {"vocab_size": 110}),
    "tied_head_saved": ("qwen2", {"modules_to_save": ["lm_head"]}),
    "tied_embedding_saved": ("qwen2", {"modules_to_save": ["embed_tokens"]}),
    "tied_and_kept_so": ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
}


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return adapters.save(adapters.trained(tiny()), tmp_path_factory.mktemp("plain"))


@pytest.fixture
def adapter(plain, tmp_path):
    """A copy to damage."""
    return shutil.copytree(plain[0], tmp_path / "adapter")


def edit_config(folder, name="adapter_config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def edit_tensors(folder, changes):
    state = load_file(folder / "adapter_model.safetensors") | changes
    save_file(
        {name: tensor for name, tensor in state.items() if tensor is not None}, folder / "adapter_model.safetensors"
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_whole_cut_and_embedded(tiny, tmp_path, variant):
    family, settings = VARIANTS[variant]
    base, out = tiny(family, "bfloat16"), tmp_path / "out"
    model = adapters.trained(base, **settings)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    adapter, expected = adapters.save(model, tmp_path)
    exact, config = models.tensors(expected), models.config_of(expected)

    reshard.convert(base, out / "whole", adapter=adapter)
    assert_within_one_rounding(models.tensors(out / "whole"), exact, torch.bfloat16)
    for key in ("vocab_size", "tie_word_embeddings"):
        assert models.config_of(out / "whole")[key] == config[key]
    assert not torch.allclose(models.logits(out / "whole")[..., :101], models.logits(base), atol=0.02)

    reshard.convert(adapter, out / "ranks", tp=4, dtype="fp32")
    for t, file in enumerate(sorted((out / "ranks").glob("*.safetensors"))):
        assert_within_one_rounding(load_file(file), slice_by_hand(exact, config, 4, 1, 1, t, 0))

    reshard.convert(tmp_path / "state.pt", out / "embedded", config=base, adapter=adapter / "adapter_config.json")
    assert_within_one_rounding(models.tensors(out / "embedded"), exact)
    assert models.config_of(out / "embedded")["vocab_size"] == config["vocab_size"]


def test_an_update_shared_by_tied_ends_is_added_once(tiny, tmp_path):
    model = adapters.trained(tiny("qwen2"), target_modules=["embed_tokens"], ensure_weight_tying=True).eval()
    with torch.no_grad():
        unmerged = model(torch.tensor([[1, 5, 99, 17, 42, 3, 64, 8]])).logits
    reshard.convert(adapters.save(model, tmp_path)[0], tmp_path / "out")
    assert torch.allclose(models.logits(tmp_path / "out"), unmerged, atol=1e-4)


@pytest.mark.parametrize("variant", ["dora", "dora_fan_in_fan_out", "tied_both", "tied_embedding_saved", "grown"])
def test_an_architecture_with_no_family(tiny, tmp_path, variant):
    family, settings = VARIANTS[variant]
    adapter, expected = adapters.save(adapters.trained(tiny(family), **settings), tmp_path)
    base = shutil.copytree(tiny(family), tmp_path / "base")
    edit_config(base, "config.json", model_type="novel")
    assert reshard.convert(base, tmp_path / "out", adapter=adapter).family is None
    assert_within_one_rounding(models.tensors(tmp_path / "out"), models.tensors(expected))
    for key in ("vocab_size", "tie_word_embeddings"):
        assert models.config_of(tmp_path / "out")[key] == models.config_of(expected)[key]


def test_a_base_stored_without_its_prefix(tiny, tmp_path):
    adapter, expected = adapters.save(adapters.trained(tiny("gpt2"), target_modules=["c_proj"]), tmp_path)

    def bare(folder):
        return {name.removeprefix("transformer."): tensor for name, tensor in models.tensors(folder).items()}

    base = models.write(tmp_path / "base", bare(tiny("gpt2")), models.config_of(tiny("gpt2")))
    reshard.convert(adapter, tmp_path / "out", config=base)
    assert_within_one_rounding(models.tensors(tmp_path / "out"), bare(expected))


def test_a_base_in_another_layout(tiny, plain, tmp_path):
    reshard.convert(tiny(), tmp_path / "ranks", tp=4, pp=2)
    reshard.convert(tmp_path / "ranks", tmp_path / "out", adapter=plain[0])
    assert_within_one_rounding(models.tensors(tmp_path / "out"), models.tensors(plain[1]))


@pytest.mark.parametrize("dora", [False, True])
def test_bytes_depend_on_no_cut(tiny, tmp_path, dora):
    base = tiny(intermediate_size=4500, hidden_size=136, num_hidden_layers=1, vocab_size=8001)
    targets = ["up_proj", "down_proj", "embed_tokens"]
    # In F32, peft's own norm of so long a column is several roundings off.
    model = adapters.trained(base, target_modules=targets, use_dora=dora, r=33).double()
    adapter, expected = adapters.save(model, tmp_path)
    reshard.convert(adapter, tmp_path / "whole", workers=1)
    assert_within_one_rounding(models.tensors(tmp_path / "whole"), models.tensors(expected))
    reshard.convert(adapter, tmp_path / "ranks", tp=4, workers=3, memory="24MiB")
    reshard.convert(tmp_path / "ranks", tmp_path / "merged")
    models.assert_same(models.tensors(tmp_path / "merged"), models.tensors(tmp_path / "whole"))
    assert reshard.diff(adapter, tmp_path / "ranks").equal


def test_a_block_fp8_base(tiny, tmp_path):
    sizes = {"hidden_size": 136, "intermediate_size": 272, "num_hidden_layers": 1}
    state, config = models.tensors(tiny("mistral", **sizes)), models.config_of(tiny("mistral", **sizes))
    for name in [name for name in state if "_proj" in name]:
        state[name], state[f"{name}_scale_inv"] = deepseek.quantised(state[name])
    base = models.write(tmp_path / "fp8", state, config | {"quantization_config": deepseek.BLOCK_FP8})
    plain = models.write(tmp_path / "plain", deepseek.dequantised_state(state, torch.float32), config)
    adapter, expected = adapters.save(adapters.trained(plain, target_modules=["q_proj", "down_proj"]), tmp_path)
    for dtype in (None, "fp8"):
        with pytest.raises(InputError, match="cannot be merged into FP8 codes; --dtype bf16"):
            reshard.convert(base, tmp_path / "out", adapter=adapter, dtype=dtype)
    for dtype in (torch.bfloat16, torch.float32):
        reshard.convert(base, tmp_path / "out", adapter=adapter, dtype=str(dtype), overwrite=True)
        assert_within_one_rounding(models.tensors(tmp_path / "out"), models.tensors(expected), dtype)
        assert "quantization_config" not in models.config_of(tmp_path / "out")


def test_an_export_merges_the_newest_complete_step(plain, tmp_path):
    for step in (9, 10, 11):
        shutil.copytree(plain[0], tmp_path / f"run/checkpoint-{step}")
    edit_config(tmp_path / "run/checkpoint-9", lora_alpha=1)
    (tmp_path / "run/checkpoint-11/adapter_model.safetensors").write_bytes(b"half")
    reshard.export(tmp_path / "run", tmp_path / "out")
    assert_within_one_rounding(models.tensors(tmp_path / "out/step-10"), models.tensors(plain[1]))


def test_a_base_named_by_its_hub_id(tmp_path):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = hub_model(repo)
    module = "base_model.model.model.layers.7.self_attn.k_proj"
    state = {f"{module}.lora_A.weight": torch.ones(2, 576), f"{module}.lora_B.weight": torch.ones(192, 2)}
    save_file(state, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": 2, "base_model_name_or_path": repo}))
    assert f"the source is an adapter; its base model is {folder}" in reshard.inspect(tmp_path).notes


def test_the_adapters_tokenizer_comes_first_and_its_config_stays(tiny, adapter, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    for name in ("tokenizer.json", "chat_template.jinja", "README.md"):
        (base / name).write_text("base")
    (adapter / "chat_template.jinja").write_text("tuned")
    reshard.convert(base, tmp_path / "a", adapter=adapter)
    found = models.contents(tmp_path / "a")
    assert [found[name] for name in ("tokenizer.json", "chat_template.jinja", "README.md")] == [
        b"base",
        b"tuned",
        b"base",
    ]
    (adapter / "tokenizer.model").write_text("tuned")
    reshard.convert(base, tmp_path / "b", adapter=adapter, include=["*.json"])
    assert (tmp_path / "b/tokenizer.model").exists() and not (tmp_path / "b/adapter_config.json").exists()


def test_an_old_bin_adapter_with_no_config(tiny, plain, tmp_path):
    torch.save(load_file(plain[0] / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    with pytest.raises(InputError, match="never guessed; give --lora-alpha"):
        reshard.convert(tiny(), tmp_path / "out", adapter=tmp_path)
    report = reshard.convert(tiny(), tmp_path / "out", adapter=tmp_path, lora_alpha=7)
    assert any("as without rsLoRA" in note for note in report.notes)
    assert_within_one_rounding(models.tensors(tmp_path / "out"), models.tensors(plain[1]))


def test_a_changed_adapter_is_another_job(tiny, adapter, tmp_path):
    reshard.convert(adapter, tmp_path / "out")
    assert reshard.convert(adapter, tmp_path / "out").status == "unchanged"
    edit_config(adapter, lora_alpha=9)
    with pytest.raises(InputError, match="--overwrite"):
        reshard.convert(adapter, tmp_path / "out")


def test_an_untrained_adapter_is_reported(adapter, tmp_path):
    state = load_file(adapter / "adapter_model.safetensors")
    edit_tensors(adapter, {name: torch.zeros_like(tensor) for name, tensor in state.items() if "lora_B" in name})
    assert any("untrained" in note for note in reshard.convert(adapter, tmp_path / "out").notes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"target_parameters": ["experts.down_proj"]}, "sets target_parameters"),
        ({"trainable_token_indices": [3]}, "sets trainable_token_indices"),
        ({"layer_replication": [[0, 2]]}, "sets layer_replication"),
        ({"alora_invocation_tokens": [1]}, "sets alora_invocation_tokens"),
        ({"use_qalora": True}, "sets use_qalora"),
        ({"arrow_config": {"top_k": 3}}, "sets arrow_config"),
        *(
            ({"init_lora_weights": init}, f"init_lora_weights '{init}'")
            for init in ("pissa_niter_4", "olora", "corda", "loftq")
        ),
        ({"lora_alpha": None}, "--lora-alpha"),
        ({"lora_alpha": "16"}, "bad lora_alpha"),
        ({"alpha_pattern": {"(": 3}}, "no regular expression"),
        ({"r": 8}, "has rank 5, and its config says 8"),
        ({"use_dora": True}, "no lora_magnitude_vector"),
        ({"base_model_name_or_path": "/no/such/folder"}, "base model is not found.*\n--config BASE"),
        ({"base_model_name_or_path": "s3://bucket/base"}, "not a folder here or a Hub model"),
        ({"base_model_name_or_path": None}, "no config names it"),
    ],
)
def test_bad_configs(adapter, tmp_path, changes, message):
    edit_config(adapter, **changes)
    with pytest.raises(InputError, match=message):
        reshard.convert(adapter, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model.model.score.weight": (2, 48)}, r"no tensor for these.*\n  score.weight"),
        (
            {f"{Q}_x.lora_A.weight": (5, 48), f"{Q}_x.lora_B.weight": (64, 5)},
            r"no tensor for these.*\n.*q_proj_x.lora_A",
        ),
        ({f"{Q}.lora_B.weight": None}, "q_proj has only lora_A"),
        ({f"{Q}.lora_B.weight": (48, 5)}, r"q_proj has lora_B F32\[48, 5\], and the base's weight is F32\[64, 48\]"),
        ({f"{Q}.lora_A.weight": (0,)}, r"q_proj has lora_A F32\[0\]"),
        ({f"{Q}.lora_magnitude_vector": (48,)}, "q_proj has lora_magnitude_vector"),
        ({f"{Q}.lora_E": (5, 1)}, r"not plain LoRA's.*\n.*q_proj.lora_E"),
        ({"base_model.model.model.norm.weight": (47,)}, r"norm.weight is \[47\], and the base's is \[48\]"),
        ({"base_model.model.lm_head.weight": (110, 48)}, "101 rows, and lm_head.weight with 110"),
    ],
)
def test_bad_tensors(adapter, tmp_path, changes, message):
    edit_tensors(adapter, {name: shape and torch.ones(shape) for name, shape in changes.items()})
    with pytest.raises(InputError, match=message):
        reshard.convert(adapter, tmp_path / "out")


def test_an_unused_key_can_be_dropped(plain, adapter, tmp_path):
    edit_tensors(adapter, {"base_model.model.score.weight": torch.ones(2, 48)})
    reshard.convert(adapter, tmp_path / "out", drop=["score.*"])
    assert_within_one_rounding(models.tensors(tmp_path / "out"), models.tensors(plain[1]))


def test_the_output_is_never_the_bare_base(tiny, adapter, tmp_path):
    def refused(message, source, **options):
        with pytest.raises(InputError, match=message):
            reshard.convert(source, tmp_path / "out", **options)

    refused("holds no LoRA tensors; --adapter", tiny(), lora_alpha=4)
    refused("--lora-alpha is 4, and .* says 7", adapter, lora_alpha=4)
    refused("not an adapter's folder", tiny(), adapter=tiny())
    refused("holds no LoRA tensors", tiny(), adapter=tiny() / "model.safetensors", lora_alpha=4)
    refused("holds no LoRA tensors", tiny(), adapter=adapter, drop=["*lora_*"])
    refused("--adapter names another", adapter, adapter=adapter)
    both = shutil.copytree(tiny(), shutil.copytree(adapter, tmp_path / "both"), dirs_exist_ok=True)
    refused("both a model and an adapter", both)
    quantised = shutil.copytree(tiny(), tmp_path / "quantised")
    edit_config(quantised, "config.json", quantization_config={"quant_method": "bitsandbytes"})
    refused("quantised with bitsandbytes", quantised, adapter=adapter)


class TestEmbedded:
    @pytest.fixture
    def state(self, tiny):
        return adapters.trained(tiny()).state_dict()

    def test_alpha_is_asked_for(self, tiny, plain, state, tmp_path):
        source = models.write(
            tmp_path / "in", {f"module.{name}": t for name, t in state.items()}, models.config_of(tiny())
        )
        with pytest.raises(InputError, match="--lora-alpha"):
            reshard.convert(source, tmp_path / "out")
        with pytest.raises(InputError, match="adapter tensors of its own"):
            reshard.convert(source, tmp_path / "out", adapter=plain[0])
        reshard.convert(source, tmp_path / "out", lora_alpha=7)
        assert_within_one_rounding(models.tensors(tmp_path / "out"), models.tensors(plain[1]))

    @pytest.mark.parametrize("trainable_only", [False, True])
    def test_a_distributed_checkpoint(self, tiny, tmp_path, trainable_only):
        import torch.distributed.checkpoint as dcp

        model, step = adapters.trained(tiny("qwen2"), use_rslora=True, modules_to_save=["lm_head"]), tmp_path / "step"
        trainable = {name: tensor.data for name, tensor in model.named_parameters() if tensor.requires_grad}
        dcp.save({"model": trainable if trainable_only else model.state_dict()}, checkpoint_id=step, no_dist=True)
        adapter, expected = adapters.save(model, tmp_path)
        shutil.copy(adapter / "adapter_config.json", step)
        (step / "tokenizer.json").write_text("tuned")
        reshard.convert(step, tmp_path / "out", config=None if trainable_only else tiny("qwen2"))
        assert_within_one_rounding(models.tensors(tmp_path / "out"), models.tensors(expected))
        assert torch.allclose(models.logits(tmp_path / "out"), models.logits(expected), atol=1e-4)
        assert (tmp_path / "out/tokenizer.json").read_text() == "tuned"

    def test_trainable_tensors_alone_need_a_base(self, tiny, plain, state, tmp_path):
        torch.save({"net": {name: tensor for name, tensor in state.items() if "lora_" in name}}, tmp_path / "lora.pt")
        with pytest.raises(InputError, match="base model is not found"):
            reshard.convert(tmp_path / "lora.pt", tmp_path / "out", select="net", lora_alpha=7)
        reshard.convert(tmp_path / "lora.pt", tmp_path / "out", select="net", lora_alpha=7, config=tiny())
        assert_within_one_rounding(models.tensors(tmp_path / "out"), models.tensors(plain[1]))

    def test_a_model_whose_own_code_uses_them(self, state, tmp_path):
        state = {name.removeprefix("base_model.model."): tensor for name, tensor in state.items()}
        source = models.write(tmp_path / "in", state, {"model_type": "novel", "auto_map": {"AutoModel": "m.M"}})
        assert any("kept the LoRA tensors" in note for note in reshard.convert(source, tmp_path / "out").notes)
        models.assert_same(models.tensors(tmp_path / "out"), state)

    def test_several_adapters(self, tiny, plain, state, tmp_path):
        state |= {
            name.replace(".default.", ".critic."): tensor * 2 for name, tensor in state.items() if "lora_" in name
        }
        source = models.write(tmp_path / "in", state, models.config_of(tiny()))
        shutil.copy(plain[0] / "adapter_config.json", source)
        with pytest.raises(InputError, match=r"several adapters \(critic, default\).*--drop '\*.critic\*'"):
            reshard.convert(source, tmp_path / "out")
        reshard.convert(source, tmp_path / "out", drop=["*.critic*"])
        assert_within_one_rounding(models.tensors(tmp_path / "out"), models.tensors(plain[1]))

    def test_another_kind_of_adapter(self, tiny, tmp_path):
        import peft

        model = peft.get_peft_model(
            models.load(tiny()), peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
        )
        source = models.write(tmp_path / "in", model.state_dict(), {"model_type": "novel"})
        with pytest.raises(InputError, match=r"not plain LoRA's.*\n.*k_proj.base_layer"):
            reshard.convert(source, tmp_path / "out", lora_alpha=7)
