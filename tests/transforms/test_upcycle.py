"""`reshard moe`, judged by transformers, by mergekit's own output, and by the formulas redone in torch."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributions import Normal, Uniform
from torch.nn.functional import normalize

import reshard
from reshard.engine.queue import Queue
from tests.support import models
from tests.support.models import assert_same, config_of, logits, tensors
from tests.support.outside import hub_model, sample
from tests.support.upcycling import PROMPTS, SHARED_PROMPTS, dense, distance, write_recipe  # noqa: F401

# ruff: noqa: F811

EXPERT = "model.layers.{}.block_sparse_moe.experts.{}.{}.weight"


def routers(folder):
    state = tensors(folder)
    return torch.stack([state[name] for name in sorted(state) if name.endswith(".gate.weight")]).float()


def test_mergekits_sample(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := sample("moe-mixtral-cheap-embed"))
    reshard.moe("config.yml", tmp_path, set={"experts": "fused"})
    assert_same(tensors(tmp_path), tensors(folder / "native"))
    ours, theirs = config_of(tmp_path), config_of(folder / "native")
    assert {key: ours[key] for key in theirs} == theirs
    assert (tmp_path / "mergekit_moe_config.yml").read_text() == (folder / "config.yml").read_text()


@pytest.mark.parametrize(
    ("model_type", "changes", "architecture", "output"),
    [
        ("llama", {"head_dim": 16}, None, "mixtral"),
        ("mistral", {"sliding_window": 3}, None, "mixtral"),
        ("mistral", {"sliding_window": 3, "head_dim": 16}, "qwen", "qwen2_moe"),
        ("llama", {"head_dim": 16}, "Qwen MoE", "qwen2_moe"),
        ("qwen2", {}, None, "qwen2_moe"),
        ("qwen3", {"head_dim": 16, "attention_bias": True}, "qwen", "qwen3_moe"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}, None, "qwen3_moe"),
    ],
    ids=str,
)
def test_equal_experts_give_the_dense_logits(dense, tmp_path, model_type, changes, architecture, output):
    base = dense(model_type, **changes)
    shared = {"source_model": dense(model_type, 1, **changes), "residual_scale": 0} if output == "qwen2_moe" else None
    recipe = write_recipe(tmp_path, base, [base] * 3, shared, architecture=architecture)
    assert reshard.moe(recipe, tmp_path / "out").family == output
    torch.testing.assert_close(logits(tmp_path / "out"), logits(base), atol=3e-5, rtol=1e-5)


def test_what_the_base_leaves_to_its_class_is_written_out(dense, tmp_path):
    base = dense(num_key_value_heads=4)
    silent = ("rope_parameters", "rms_norm_eps", "num_key_value_heads", "head_dim", "dtype", "hidden_act")
    base = models.write(tmp_path / "in", tensors(base), {k: v for k, v in config_of(base).items() if k not in silent})
    reshard.moe(write_recipe(tmp_path, base, [base] * 2), tmp_path / "out")
    torch.testing.assert_close(logits(tmp_path / "out"), logits(base), atol=3e-5, rtol=1e-5)


def test_four_copies_of_a_real_model_by_hub_id(tmp_path, monkeypatch):
    folder = hub_model(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    report = reshard.moe(write_recipe(tmp_path, name, [name] * 4), tmp_path / "out")
    assert report.bytes_read < 1.01 * report.source_bytes
    torch.testing.assert_close(logits(tmp_path / "out"), logits(folder), atol=2e-4, rtol=1e-4)
    shutil.rmtree(tmp_path / "out")


def test_deepseek_moe_from_any_layout_and_back(dense, tmp_path):
    reshard.convert(dense("llama", 1), tmp_path / "cut", tp=2, pp=3)
    shared = {"source_model": dense("llama", 3), "residual_scale": 0.3}
    recipe = write_recipe(tmp_path, dense(), [tmp_path / "cut", dense("llama", 2)], shared, dtype="torch.float32")
    reshard.moe(recipe, tmp_path / "ranks", tp=2, ep=2)
    reshard.convert(tmp_path / "ranks", tmp_path / "out")
    found, down = tensors(tmp_path / "out"), "model.layers.2.mlp.{}down_proj.weight"
    assert config_of(tmp_path / "out")["model_type"] == "deepseek"
    assert torch.equal(found[down.format("experts.0.")], tensors(dense("llama", 1))[down.format("")].float())
    scaled = tensors(dense("llama", 3))[down.format("")] * 0.3
    assert torch.equal(found[down.format("shared_experts.")], scaled.float())


def test_models_with_adapters_quantisation_and_options_of_their_own(dense, tmp_path):
    import peft

    base = dense(dtype="float32")
    settings = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(models.load(base), settings)
    adapted.save_pretrained(tmp_path / "lora")
    reshard.convert(base, tmp_path / "fp8", dtype="fp8")
    reshard.convert(tmp_path / "fp8", tmp_path / "rounded", dtype="fp32")
    models.write(tmp_path / "bare", {f"student.{name}": tensor for name, tensor in tensors(base).items()})
    experts = [
        f"{base}+lora",
        "fp8",
        {"source_model": {"model": {"path": "bare"}, "config": base, "select": "student."}},
    ]
    reshard.moe(write_recipe(tmp_path, "fp8", experts, dtype="float32"), tmp_path / "out")
    found, up = tensors(tmp_path / "out"), "model.layers.1.mlp.up_proj.weight"
    torch.testing.assert_close(found[EXPERT.format(1, 0, "w3")], adapted.merge_and_unload().state_dict()[up])
    assert torch.equal(found[EXPERT.format(1, 1, "w3")], tensors(tmp_path / "rounded")[up])
    assert torch.equal(found[EXPERT.format(1, 2, "w3")], tensors(base)[up])
    assert "quantization_config" not in config_of(tmp_path / "out")


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("mode", ["hidden", "hidden_avg"])
def test_hidden_routers_follow_transformers(dense, tmp_path, mode, model_type):
    from transformers import AutoTokenizer

    base, shared = dense(model_type), {"source_model": dense(model_type)} | SHARED_PROMPTS
    experts = [dense(model_type, seed) for seed in (0, 1, 1)]
    recipe = write_recipe(
        tmp_path, base, experts, shared if model_type == "qwen2" else None, gate_mode=mode, dtype="fp32"
    )
    reshard.moe(recipe, tmp_path / "out")
    model, tokenizer = (
        models.load(base, dtype=torch.bfloat16),
        AutoTokenizer.from_pretrained(base, padding_side="left", pad_token="<s>"),
    )

    def summary(prompts):
        batch = tokenizer([f"<s>{text}" for text in prompts], padding=True, return_tensors="pt")
        with torch.no_grad():
            states = model(batch.input_ids, batch.attention_mask, output_hidden_states=True).hidden_states
        states = torch.stack(states[:-1]).float()
        return (states.mean(2) if mode == "hidden_avg" else states[:, :, -1]).mean(1)

    rows = [
        summary(entry["positive_prompts"]) - (summary(entry["negative_prompts"]) if len(entry) > 1 else 0)
        for entry in PROMPTS
    ]
    torch.testing.assert_close(routers(tmp_path / "out"), normalize(torch.stack(rows, 1), dim=-1), atol=0.006, rtol=0)
    if model_type == "qwen2":
        gate = tensors(tmp_path / "out")["model.layers.2.mlp.shared_expert_gate.weight"]
        torch.testing.assert_close(gate, normalize(summary(shared["positive_prompts"]))[2:], atol=0.006, rtol=0)


@pytest.mark.parametrize(("mode", "law"), [("random", Normal(0, 1)), ("uniform_random", Uniform(-1 / 16, 1 / 16))])
def test_random_routers(dense, tmp_path, mode, law):
    base = dense(hidden_size=256)
    recipe = write_recipe(tmp_path, base, [base] * 8, dtype="float32")
    recipe.write_text(recipe.read_text().replace("gate_mode: random", f"gate_mode: {mode}"))
    reshard.moe(recipe, tmp_path / "out")
    found = routers(tmp_path / "out")
    assert distance(found, law) < 1.95
    assert (found.flatten(1).corrcoef() - torch.eye(3)).abs().max() < 0.1


@pytest.fixture(scope="module")
def noisy(dense, tmp_path_factory):
    """A config whose matrices span several tiles and tasks, and its output."""
    folder, base = tmp_path_factory.mktemp("noisy"), dense(hidden_size=264, intermediate_size=3000)
    entry = {"source_model": base, "noise_scale": 0.05}
    recipe = write_recipe(folder, base, [entry, entry, entry | {"residual_scale": 0.5}, base])
    return recipe, base, folder / "out", reshard.moe(recipe, folder / "out", random_seed=7)


def test_noise_is_independent_and_of_its_scale(noisy):
    _, base, out, report = noisy
    found, old = tensors(out), tensors(base)
    down = [old[f"model.layers.{layer}.mlp.down_proj.weight"].float() for layer in range(2)]
    noise = [found[EXPERT.format(layer, e, "w2")] - down[layer] for layer in range(2) for e in range(2)]
    noise.append(found[EXPERT.format(0, 2, "w2")] * 2 - down[0])
    noise.append(found[EXPERT.format(0, 2, "w1")].float() - old["model.layers.0.mlp.gate_proj.weight"])
    rows = torch.stack([values.flatten() for values in noise])
    torch.testing.assert_close(rows.std(1), torch.full((6,), 0.05), rtol=0.005, atol=0)
    assert (rows.corrcoef() - torch.eye(6)).abs().max() < 0.005 and rows.mean(1).abs().max() < 2e-4
    assert torch.equal(found[EXPERT.format(1, 3, "w2")].float(), down[1])
    assert report.bytes_read < 1.05 * report.source_bytes
    assert json.loads((out / "reshard.json").read_text())["job"]["random_seed"] == 7


@pytest.mark.parametrize(
    "options", [{"workers": 1}, {"workers": 5, "memory": "8MiB"}, {"ray": "local", "workers": 2}], ids=str
)
def test_noise_does_not_depend_on_the_workers(noisy, tmp_path, options):
    reshard.moe(noisy[0], tmp_path, random_seed=7, **options)
    assert models.contents(tmp_path) == models.contents(noisy[2])


def test_noise_is_the_same_cut_now_or_later(noisy, tmp_path):
    cut = {"tp": 4, "ep": 2, "pp": 3, "dtype": "fp16"}
    reshard.moe(noisy[0], tmp_path / "now", random_seed=7, **cut)
    reshard.convert(noisy[2], tmp_path / "later", **cut)
    now, later = ({p.name: p.read_bytes() for p in (tmp_path / when).glob("shard*")} for when in ("now", "later"))
    assert len(now) == 12 and now == later


def interrupted(monkeypatch, when, job):
    done, results = Queue.done, []

    def stopping(queue, result):
        done(queue, result)
        results.append(result)
        if when(results):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Queue, "done", stopping)
        job()


def test_noise_is_the_same_after_a_kill(noisy, tmp_path, monkeypatch):
    interrupted(
        monkeypatch,
        lambda results: len(results) == 2,
        lambda: reshard.moe(noisy[0], tmp_path, random_seed=7, workers=1),
    )
    assert not (tmp_path / "config.json").exists()
    with pytest.raises(reshard.InputError, match="--overwrite"):
        reshard.moe(noisy[0], tmp_path, random_seed=8)
    report = reshard.moe(noisy[0], tmp_path, random_seed=7, workers=3)
    assert report.bytes_resumed and report.bytes_written
    assert models.contents(tmp_path) == models.contents(noisy[2])


def test_prompt_routers_are_not_computed_again_after_a_kill(dense, tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path, dense(), [dense(), dense("llama", 1)], gate_mode="hidden")
    reshard.moe(recipe, tmp_path / "whole")
    interrupted(
        monkeypatch, lambda results: results[-1].products, lambda: reshard.moe(recipe, tmp_path / "out", workers=1)
    )
    monkeypatch.setattr("reshard.transforms.upcycle.routers.PromptRouters.prepare", None)
    reshard.moe(recipe, tmp_path / "out")
    assert models.contents(tmp_path / "out") == models.contents(tmp_path / "whole")


def test_from_a_bucket_to_a_bucket(dense, tmp_path, s3):
    experts = [dense("llama", 1), dense("llama", 2)]
    reshard.moe(write_recipe(tmp_path, dense(), experts, gate_mode="hidden"), tmp_path / "out")
    reshard.convert(dense(), s3 / "base", tp=2, dst_option=s3.options)
    recipe = write_recipe(tmp_path, s3 / "base", experts, gate_mode="hidden")
    reshard.moe(recipe, s3 / "out", pp=2, src_option=s3.options, dst_option=s3.options)
    assert reshard.diff(s3 / "out", tmp_path / "out", src_option=s3.options).status == "equal"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gate_mod": "random"}, r"line \d+: unknown key 'gate_mod'; did you mean 'gate_mode'"),
        ({"gate_mode": "hiden"}, "unknown gate mode 'hiden'; did you mean 'hidden'"),
        ({"experts_per_token": 3}, "experts_per_token is 3, more than the 2"),
        ({"experts_per_token": 0}, "experts_per_token"),
        ({"dtype": "int8"}, "'int8' is not bfloat16"),
        ({"architecture": "olmoe"}, "unknown architecture 'olmoe'"),
        ({"architecture": "qwen"}, "Qwen MoE needs one entry under shared_experts"),
        ({"base_model": "/no/such/model"}, "/no/such/model does not exist"),
        ({"base_model": 3}, "base_model: expected a path"),
    ],
    ids=str,
)
def test_bad_keys(dense, tmp_path, keys, message):
    with pytest.raises(reshard.InputError, match=message):
        reshard.moe(write_recipe(tmp_path, dense(), [dense()] * 2, **keys), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"positive_prompts": []}, r"needs positive_prompts for experts\[1\]"),
        (PROMPTS[0], "all experts have the same prompts"),
        ({"noise": 0.1}, "unknown key 'noise'"),
        ({"noise_scale": float("nan")}, "noise_scale"),
        ({}, "--i-understand-this-is-not-useful-without-training"),
    ],
    ids=str,
)
def test_bad_entries(dense, tmp_path, entry, message):
    recipe = write_recipe(tmp_path, dense(), [dense(), {"source_model": dense()} | entry], gate_mode="cheap_embed")
    with pytest.raises(reshard.InputError, match=message):
        reshard.moe(recipe, tmp_path / "out")


@pytest.mark.parametrize(
    ("base", "expert", "keys", "message"),
    [
        ({}, {"model_type": "mistral"}, {}, "has the model_type mistral"),
        ({}, {"intermediate_size": 88}, {}, "intermediate_size 88, not 80"),
        ({}, {"num_hidden_layers": 4}, {}, "num_hidden_layers 4, not 3"),
        ({"attention_bias": True}, {}, {}, r"(?s)Mixtral has no place.*q_proj\.bias"),
        ({}, {"mlp_bias": True}, {}, r"(?s)Mixtral has no place.*up_proj\.bias"),
        ({}, {"num_key_value_heads": 4}, {}, "num_key_value_heads 4, not 2"),
        ({"head_dim": 16}, {"head_dim": 16}, {"architecture": "deepseek"}, "DeepSeek MoE cannot express"),
        ({"model_type": "phi3"}, {"model_type": "phi3"}, {}, "no output architecture fits"),
        ({"vocab_size": 20}, {}, {"gate_mode": "hidden"}, "only 20 embeddings"),
    ],
    ids=str,
)
def test_models_that_do_not_fit(dense, tmp_path, base, expert, keys, message):
    with pytest.raises(reshard.InputError, match=message):
        reshard.moe(write_recipe(tmp_path, dense(**base), [dense(**base), dense(**expert)], **keys), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_models_code_never_runs(dense, tmp_path):
    base = Path(shutil.copytree(dense(), tmp_path / "base"))
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (base / "config.json").write_text(json.dumps(config_of(base) | {"auto_map": {"AutoModel": "own.Model"}}))
    recipe = write_recipe(tmp_path, base, [base, dense()], gate_mode="hidden")
    reshard.moe(recipe, tmp_path / "out")
    assert "auto_map" not in config_of(tmp_path / "out")
    with pytest.raises(reshard.InputError, match="never runs"):
        reshard.moe(recipe, tmp_path / "refused", trust_remote_code=True)
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (base / "tokenizer_config.json").write_text(json.dumps(own))
    with pytest.raises(reshard.InputError, match="never runs"):
        reshard.moe(recipe, tmp_path / "refused")
    assert not (tmp_path / "ran").exists()


def test_mergekits_flags(dense, tmp_path, cli):
    recipe = write_recipe(tmp_path, dense(), [dense()] * 2)
    flags = "--out-shard-size 0.0001B --no-copy-tokenizer --lazy-unpickle --no-cuda --load-in-4bit -j 1 -vv"
    said = cli("moe", recipe, tmp_path / "out", *flags.split()).stderr
    assert "--lazy-unpickle has no effect" in said and "--load-in-4bit has no effect" in said
    files = {path.name: path.stat().st_size for path in (tmp_path / "out").iterdir()}
    assert "tokenizer.json" not in files and 90_000 < files["model-00001-of-00003.safetensors"] < 105_000
    assert json.loads((tmp_path / "out/reshard.json").read_text())["job"]["random_seed"] == 0
    assert "safetensors" in cli("moe", recipe, tmp_path / "x", "--no-safe-serialization", status=2).stderr


@pytest.mark.parametrize("flags", [{"allow_crimes": True}, {"lora_merge_dtype": "float16"}, {"adapter": "lora"}])
def test_flags_that_are_refused(dense, tmp_path, flags):
    with pytest.raises(reshard.InputError, match=f"--{next(iter(flags)).replace('_', '-')}"):
        reshard.moe(write_recipe(tmp_path, dense(), [dense()] * 2), tmp_path / "out", **flags)
