"""GPT-J's JAX and split checkpoints, and picotron's, in each direction on tmpfs."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.harness import Bench, Command, Row, peer, remove, reshard, speedup, timed
from reshard.units import MIB, show_size

_POSITIONS = 2048


def gptj(folder: Path, layers: int, hidden: int = 4096, vocab: int = 50400, positions: int = _POSITIONS) -> Path:
    """By default at GPT-J-6B's widths: 403 MB a layer, and 826 MB for the embedding and the head."""
    layer = {f"attn.{x}_proj.weight": (hidden, hidden) for x in ("q", "k", "v", "out")}
    layer |= {"mlp.fc_in.weight": (4 * hidden, hidden), "mlp.fc_out.weight": (hidden, 4 * hidden)}
    layer |= {"mlp.fc_in.bias": (4 * hidden,)} | dict.fromkeys(
        ("mlp.fc_out.bias", "ln_1.weight", "ln_1.bias"), (hidden,)
    )
    shapes = dict.fromkeys(("transformer.wte.weight", "lm_head.weight"), (vocab, hidden)) | {"lm_head.bias": (vocab,)}
    shapes |= {f"transformer.h.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= {f"transformer.ln_f.{param}": (hidden,) for param in ("weight", "bias")}
    config = {"model_type": "gptj", "n_embd": hidden, "n_layer": layers, "n_head": 16, "vocab_size": vocab}
    return models.write_checkpoint(folder, shapes, config | {"rotary_dim": 4, "n_positions": positions})


def _add_embedding_bias(folder: Path) -> None:
    """A trained checkpoint has one, and folding it in is part of the work."""
    for piece in folder.glob("shard_*/0.npz"):
        bias, *others = np.load(piece).values()
        np.savez(piece, np.full(bias.shape, 0x3A80, "u2").view("V2"), *others)


def _transpose_storages(folder: Path) -> None:
    """The 2021 converter saved its matrices as transposed views."""
    import torch

    for name, file in torch.load(folder / "m.pt").items():
        if (tensor := torch.load(folder / file)).ndim == 2 and "wte" not in name:
            torch.save(tensor.t().contiguous().t(), folder / file)


def run(bench: Bench) -> Iterator[Row]:
    hf, native, out = bench.tmpfs / "hf", bench.tmpfs / "native", bench.tmpfs / "out"
    idle = timed(reshard("convert", gptj(hf, 1, hidden=64, vocab=64), out, "--to", "mesh-jax")).peak_rss
    remove(hf, out)

    def rows(job: str, source: Path, options: Command, direction: str, *sizes: int) -> Iterator[Row]:
        ours, job = reshard("convert", source, out, *options), f"{job}, {show_size(models.nbytes_in(source))}"
        commands = {"ours": ours, "script": peer("pickled", direction, source, out, *sizes)}
        # The source was just written, so it is as warm as a warm-up would make it.
        times = bench.compare(commands, lambda: remove(out), max(1, bench.repeats - 1), warm_up=False)
        yield speedup(job, "load, rearrange, save", times["ours"], times["script"], 3)
        peak = timed([*ours, "--memory", "256MiB"]).peak_rss
        figures = f"{peak / MIB:.0f} MiB", f"{idle / MIB:.0f} MiB", f"{(peak - idle) / MIB:+.0f} MiB"
        yield Row(
            "the same, --memory 256MiB", "the idle process", *figures, "within the budget", peak - idle <= 256 * MIB
        )

    gptj(hf, 1, vocab=max(8, round(6300 * bench.scale) * 8))
    yield from rows("hf to mesh-jax, 8 shards", hf, ["--to", "mesh-jax", "--tp", "8"], "hf_to_jax", 8)
    _add_embedding_bias(out.rename(native))
    yield from rows("mesh-jax to hf", native, [], "jax_to_hf", 8)
    remove(native, out)
    yield from rows("hf to gptj-split", hf, ["--to", "gptj-split"], "hf_to_split", _POSITIONS)
    _transpose_storages(out.rename(native))
    yield from rows("gptj-split to hf", native, [], "split_to_hf")
    remove(hf, native, out)

    models.llama(hf, 2, ffn=max(8, round(1792 * bench.scale) * 8), vocab=max(8, round(4000 * bench.scale) * 8))
    cut = ["--to", "picotron", "--tp", "4", "--pp", "2"]
    yield from rows("hf to picotron, tp 4, pp 2", hf, [*cut, "--set", "lr=3e-4"], "hf_to_picotron", 4, 2)
    yield from rows("picotron to hf", out.rename(native), [], "picotron_to_hf", 4, 2)
    remove(hf, native, out)
    models.llama(hf, 2, hidden=2048, ffn=max(8, round(1024 * bench.scale) * 8))
    timed(peer("pickled", "hf_to_trained_picotron", hf, native, 2, 1))
    job = "picotron with moments, tp 2 to tp 4, pp 2"
    yield from rows(job, native, [*cut, "--config", hf], "picotron_to_picotron", 2, 1, 4, 2)
