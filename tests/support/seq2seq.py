"""Tiny encoder-decoder models whose sizes all differ."""

import torch

from tests.support import models

AUTO = "AutoModelForSeq2SeqLM"
_T5 = {
    "vocab_size": 100,
    "d_model": 24,
    "d_kv": 10,
    "num_heads": 4,
    "d_ff": 56,
    "num_layers": 2,
    "num_decoder_layers": 4,
    "relative_attention_num_buckets": 12,
    "relative_attention_max_distance": 18,
    "decoder_start_token_id": 0,
}
_BART = {"vocab_size": 100, "d_model": 48, "max_position_embeddings": 30, "scale_embedding": True}
_BART |= {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 56}
_BART |= {"decoder_layers": 4, "decoder_attention_heads": 8, "decoder_ffn_dim": 72}
CONFIGS = {"t5": _T5, "bart": _BART}
SOURCE = [5, 99, 17, 42, 3, 64, 8, 71, 33, 12, 90, 27, 55, 6, 81, 19, 44, 7, 62, 38, 1]
TARGET = [0, 9, 77, 21, 4, 58, 13, 96, 30, 47, 85]


def save(folder, model_type, own_head=False, dtype=torch.float32, **changes):
    model = models.build(model_type, CONFIGS[model_type] | changes, dtype, AUTO)
    if own_head:
        head = torch.randn(model.lm_head.weight.shape, generator=torch.Generator().manual_seed(1))
        model.lm_head.weight = torch.nn.Parameter(head.to(dtype))
    model.save_pretrained(folder)
    return folder


def logits(folder):
    with torch.no_grad():
        return models.load(folder, AUTO)(torch.tensor([SOURCE]), decoder_input_ids=torch.tensor([TARGET])).logits[0]
