"""Vision-language models: the text model is cut by its family, and the rest goes whole to every rank."""

import functools
import re

import pytest
import torch
from safetensors.torch import load_file

import reshard
from tests.layouts.test_ranks import slice_by_hand
from tests.support import adapters, models

AUTO = "AutoModelForImageTextToText"
IMAGE = 97
_TOWER = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 3}
_TOWER |= {"image_size": 28, "patch_size": 7}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_heads": 3,
    "out_hidden_size": 48,
    "patch_size": 7,
}
_QWEN_TOKENS = {"image_token_id": IMAGE, "video_token_id": 98, "vision_start_token_id": 95, "vision_end_token_id": 96}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0, "mrope_section": [2, 2, 2]}}
CONFIGS = {
    "gemma3": {
        "text_config": models.DECODER | {"head_dim": 16},
        "vision_config": _TOWER,
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
    },
    "llava": {
        "text_config": models.DECODER | {"model_type": "llama"},
        "vision_config": _TOWER | {"model_type": "clip_vision_model"},
        "image_token_index": IMAGE,
    },
    "qwen2_5_vl": {"text_config": models.DECODER | _MROPE, "vision_config": _QWEN_TOWER, **_QWEN_TOKENS},
    "qwen3_vl": {
        "text_config": models.DECODER | _MROPE | {"head_dim": 12},
        "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 36},
        **_QWEN_TOKENS,
    },
}


@pytest.fixture(scope="module")
def wrapper(tmp_path_factory):
    @functools.cache
    def make(kind):
        import copy

        folder = tmp_path_factory.mktemp(kind)
        models.build(kind, copy.deepcopy(CONFIGS[kind]), auto=AUTO).save_pretrained(folder)
        return folder

    return make


def logits(folder, kind, seed=0):
    ids = torch.tensor([[1, 5, 95, *[IMAGE] * (16 if kind == "llava" else 4), 96, 17, 42]])
    generator = torch.Generator().manual_seed(seed)
    inputs = {"pixel_values": torch.randn((1, 3, 28, 28), generator=generator)}
    if "qwen" in kind:
        inputs = {
            "pixel_values": torch.randn((16, 3 * 2 * 7 * 7), generator=generator),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
            "mm_token_type_ids": (ids == IMAGE).int(),
        }
    with torch.no_grad():
        return models.load(folder, AUTO)(input_ids=ids, **inputs).logits


def check_cut_and_merged(source, out, kind):
    state, config = models.tensors(source), models.config_of(source)
    tower = {name: tensor for name, tensor in state.items() if re.search("vis(ion|ual)|projector", name)}
    text = {re.sub(r"^language_model\.(?=lm_head)", "", name): t for name, t in state.items() if name not in tower}
    reshard.convert(source, out / "ranks", tp=4, pp=2)
    for number, file in enumerate(sorted((out / "ranks").glob("*.safetensors"))):
        held = {re.sub(r"^language_model\.(?=lm_head)", "", name): t for name, t in load_file(file).items()}
        models.assert_same(held, tower | slice_by_hand(text, models.DECODER, 4, 2, 1, number % 4, number // 4))
    reshard.convert(out / "ranks", out / "recut", tp=2)
    reshard.convert(out / "recut", out / "merged")
    models.assert_same(models.tensors(out / "merged"), state)
    assert models.config_of(out / "merged").get("tie_word_embeddings") == config.get("tie_word_embeddings")
    assert torch.equal(logits(out / "merged", kind), logits(source, kind))


@pytest.mark.parametrize("kind", CONFIGS)
def test_cut_and_merged_bit_for_bit(wrapper, tmp_path, kind):
    check_cut_and_merged(wrapper(kind), tmp_path, kind)
    assert not torch.equal(logits(tmp_path / "merged", kind), logits(tmp_path / "merged", kind, seed=1))


def test_names_as_a_trainer_has_them(wrapper, tmp_path):
    state = models.load(wrapper("llava"), AUTO).state_dict()
    assert "model.language_model.norm.weight" in state
    check_cut_and_merged(models.write(tmp_path / "in", state, models.config_of(wrapper("llava"))), tmp_path, "llava")


def test_a_flat_config_as_qwen_publishes(wrapper, tmp_path):
    config = models.config_of(wrapper("qwen2_5_vl"))
    flat = config.pop("text_config") | config
    check_cut_and_merged(
        models.write(tmp_path / "in", models.tensors(wrapper("qwen2_5_vl")), flat), tmp_path, "qwen2_5_vl"
    )


def test_a_head_that_differs_unties_the_wrapper_too(wrapper, tmp_path):
    config, head = models.config_of(wrapper("gemma3")), torch.randn(101, 48)
    del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]
    state = models.tensors(wrapper("gemma3")) | {"language_model.lm_head.weight": head}
    reshard.convert(models.write(tmp_path / "in", state, config), tmp_path / "out")
    assert torch.equal(models.load(tmp_path / "out", AUTO).lm_head.weight, head)


def test_the_text_model_alone(wrapper, tmp_path):
    report = reshard.convert(wrapper("llava"), tmp_path / "a", select="language_model")
    assert any("the config is the wrapper's" in note for note in report.notes)
    text = models.write(tmp_path / "text", {}, models.config_of(wrapper("llava"))["text_config"])
    reshard.convert(wrapper("llava"), tmp_path / "b", select="language_model", config=text / "config.json")
    with torch.no_grad():
        expected = models.load(wrapper("llava"), AUTO)(torch.tensor([[1, 5, 99, 17, 42, 3, 64, 8]])).logits
    assert torch.equal(models.logits(tmp_path / "b"), expected)


def test_a_stranger_inside_the_text_model_is_not_replicated(wrapper, tmp_path):
    state = models.tensors(wrapper("llava")) | {"language_model.model.layers.1.gate.weight": torch.ones(3)}
    with pytest.raises(
        reshard.InputError, match=r"claims these tensors:\n  language_model.model.layers.1.gate.weight\n"
    ):
        reshard.convert(
            models.write(tmp_path / "in", state, models.config_of(wrapper("llava"))), tmp_path / "out", tp=2
        )


def test_a_wrapper_with_no_recognisable_text_model_is_still_cast(wrapper, tmp_path):
    state = {name.replace("embed_tokens", "table"): t for name, t in models.tensors(wrapper("llava")).items()}
    source = models.write(tmp_path / "in", state, models.config_of(wrapper("llava")))
    assert reshard.convert(source, tmp_path / "out", dtype="bf16").family is None
    models.assert_same(models.tensors(tmp_path / "out"), {name: tensor.bfloat16() for name, tensor in state.items()})


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_adapter_on_both_towers(wrapper, tmp_path, kind):
    settings = {"target_modules": ["q_proj", "qkv", "down_proj"], "modules_to_save": ["lm_head"]}
    adapter, expected = adapters.save(adapters.trained(wrapper(kind), AUTO, **settings), tmp_path)
    reshard.convert(adapter, tmp_path / "ranks", tp=2)
    reshard.convert(tmp_path / "ranks", tmp_path / "out")
    actual, exact = (models.load(folder, AUTO).state_dict() for folder in (tmp_path / "out", expected))
    adapters.assert_within_one_rounding(actual, exact)
    assert torch.allclose(logits(tmp_path / "out", kind), logits(expected, kind), atol=1e-4)
