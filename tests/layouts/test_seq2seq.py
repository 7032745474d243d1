"""T5 and BART in the hf and ranks layouts, judged by transformers and by PyTorch's own merge."""

import re

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

import reshard
from tests.support import models, seq2seq

GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "own_head": True}


@pytest.mark.parametrize(("family", "changes"), [("t5", {}), ("t5", GATED), ("bart", {})])
def test_cut_and_merged(tmp_path, family, changes):
    source = seq2seq.save(tmp_path / "hf", family, **changes)
    state = models.tensors(source)
    reshard.convert(source, tmp_path / "ranks", tp=4, pp=2)
    for name, part in load_file(tmp_path / "ranks/shard-00002-model-00001-of-00001.safetensors").items():
        by_columns = re.search(r"(\.o|\.wo|out_proj|fc2|relative_attention_bias)\.weight", name)
        by_rows = re.search(r"\.[qkv](_proj)?\.|\.wi|fc1|shared", name)
        assert torch.equal(
            part, state[name].chunk(4, int(bool(by_columns)))[1] if by_columns or by_rows else state[name]
        )
    (tmp_path / "torch").mkdir()
    consolidate_safetensors_files(str(tmp_path / "ranks"), str(tmp_path / "torch"), dict.fromkeys(state, 1))
    models.assert_same(models.tensors(tmp_path / "torch"), state)
    reshard.convert(tmp_path / "ranks", tmp_path / "merged")
    models.assert_same(models.tensors(tmp_path / "merged"), state)
    assert torch.equal(seq2seq.logits(tmp_path / "merged"), seq2seq.logits(source))


@pytest.mark.parametrize("flag", [{}, {"scale_decoder_outputs": False}, {"scale_decoder_outputs": True}])
def test_untying_t5_keeps_the_rescaling(tmp_path, flag):
    saved = seq2seq.save(tmp_path / "saved", "t5", own_head=True)
    config = {key: value for key, value in models.config_of(saved).items() if key != "scale_decoder_outputs"}
    source = models.write(tmp_path / "hf", models.tensors(saved), config | flag)
    reshard.convert(source, tmp_path / "out")
    assert models.config_of(tmp_path / "out")["tie_word_embeddings"] is False
    assert torch.equal(seq2seq.logits(tmp_path / "out"), seq2seq.logits(source))


def test_untying_bart_keeps_its_embeddings(tmp_path):
    source = seq2seq.save(tmp_path / "hf", "bart", own_head=True)
    reshard.convert(source, tmp_path / "out")
    assert torch.equal(seq2seq.logits(tmp_path / "out"), seq2seq.logits(source))


@pytest.mark.parametrize("embedding", ["model.decoder.embed_tokens.weight", "lm_head.weight"])
def test_bart_with_one_name_of_its_embedding_and_no_logits_bias(tmp_path, embedding):
    saved = seq2seq.save(tmp_path / "saved", "bart")
    state = {name: tensor for name, tensor in models.tensors(saved).items() if name != "final_logits_bias"}
    state[embedding] = state.pop("model.shared.weight")
    reshard.convert(models.write(tmp_path / "hf", state, models.config_of(saved)), tmp_path / "ranks", tp=2)
    reshard.convert(tmp_path / "ranks", tmp_path / "out")
    assert torch.equal(seq2seq.logits(tmp_path / "out"), seq2seq.logits(saved))


@pytest.mark.parametrize(
    ("family", "auto"), [("t5", "AutoModelForTextEncoding"), ("t5", "AutoModel"), ("bart", "AutoModel")]
)
def test_models_without_a_head(tmp_path, family, auto):
    models.build(family, seq2seq.CONFIGS[family], auto=auto).save_pretrained(tmp_path / "hf")
    reshard.convert(tmp_path / "hf", tmp_path / "ranks", tp=2)
    reshard.convert(tmp_path / "ranks", tmp_path / "out")
    models.assert_same(models.tensors(tmp_path / "out"), models.tensors(tmp_path / "hf"))
