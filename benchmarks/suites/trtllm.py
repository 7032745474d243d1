"""Both TensorRT-LLM layouts at tp 4, each way, on tmpfs: a model at Llama 3 8B's widths, and one at T5 XL's."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import models
from benchmarks.harness import Bench, Row, peer, remove, reshard, speedup, timed
from reshard.units import MIB, show_size

TP = 4


def t5(folder: Path, layers: int, hidden: int = 2048, ffn: int = 5120, heads: int = 32, vocab: int = 32128) -> Path:
    """Gated, in F16: 226 MB for a layer of each stack, and 263 MB for the embedding and the head."""
    shapes = {"shared.weight": (vocab, hidden), "lm_head.weight": (vocab, hidden)}
    attention = dict.fromkeys("qkvo", (hidden, hidden))
    mlp = {"wi_0": (ffn, hidden), "wi_1": (ffn, hidden), "wo": (hidden, ffn)}
    for stack, cross in (("encoder", {}), ("decoder", {"EncDecAttention": attention})):
        shapes[f"{stack}.final_layer_norm.weight"] = (hidden,)
        shapes[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = (32, heads)
        for n in range(layers):
            for j, (module, parts) in enumerate({"SelfAttention": attention, **cross, "DenseReluDense": mlp}.items()):
                block = f"{stack}.block.{n}.layer.{j}"
                shapes[f"{block}.layer_norm.weight"] = (hidden,)
                shapes |= {f"{block}.{module}.{part}.weight": shape for part, shape in parts.items()}
    config = {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    config |= {"d_model": hidden, "d_ff": ffn, "d_kv": hidden // heads, "num_heads": heads, "num_layers": layers}
    return models.write_checkpoint(folder, shapes, config | {"vocab_size": vocab}, torch.float16)


def both_ways(bench: Bench, source: Path, layout: str, script: str) -> Iterator[Row]:
    native, out, size = bench.tmpfs / "native", bench.tmpfs / "out", show_size(models.nbytes_in(source))
    flags = ("--to", layout, "--tp", TP)
    timed(reshard("convert", source, native, *flags))
    for job, origin, options, way in (
        (f"hf to {layout}", source, flags, "to"),
        (f"{layout} to hf", native, (), "from"),
    ):
        ours = reshard("convert", origin, out, *options)
        theirs = peer("tensorrt", f"{way}_{script}", origin, out, TP, source / "config.json")
        times = bench.compare({"ours": ours, "script": theirs}, lambda: remove(out))
        yield speedup(f"{size}, {job}", "load, rearrange, save", times["ours"], times["script"], 3)
        idle, peak = (timed([*ours, *extra]).peak_rss for extra in (["--dry-run"], ["--memory", "256MiB"]))
        figures = f"{peak / MIB:.0f} MiB", f"{idle / MIB:.0f} MiB", f"{(peak - idle) / MIB:+.0f} MiB"
        yield Row(
            f"{job}, --memory 256MiB", "the idle process", *figures, "within the budget", peak - idle <= 256 * MIB
        )
    remove(source, native, out)


def run(bench: Bench) -> Iterator[Row]:
    llama = models.llama(bench.tmpfs / "llama", max(1, round(3 * bench.scale)))
    yield from both_ways(bench, llama, "trtllm", "checkpoint")
    yield from both_ways(bench, t5(bench.tmpfs / "t5", max(1, round(6 * bench.scale))), "trtllm-bin", "bin")
