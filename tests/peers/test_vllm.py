"""The real vLLM saves its own rank files, loads ours by the printed command's flags, and runs the dense ones."""

import functools
import json
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import reshard
from reshard.layouts.vllm.keys import KEY_SETS
from tests.support import models, vllm_models

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1800)]

TOOLS = Path(__file__).parents[2] / ".tools"
TOKENS = [1, 5, 99, 17, 42, 3, 64, 8]
MOE = ("mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v2", "deepseek_v3", "gpt_oss")
# For each family that has the switch, the opposite of its usual tiny model.
BIASES = {
    **{name: {"attention_bias": True} for name in ("qwen3", "gemma2", "gemma3_text", "qwen3_moe", "deepseek_v3")},
    **{name: {"attention_bias": False} for name in ("llama", "gpt_neox")},
    "qwen2_moe": {"qkv_bias": False},
}


class Case(NamedTuple):
    version: str
    family: str
    variant: str = "plain"
    tp: int = 2
    pp: int = 1
    ep: int = 1

    @property
    def runs(self):
        return self.family not in MOE and self.pp == 1 and not self.variant.startswith("fp8")


def cases():
    """Every entry of the tables, in every mode that it claims."""
    for version, key_sets in KEY_SETS.items():
        for family, keys in key_sets.items():
            must_tie = keys.assumes.get("tie_word_embeddings")
            ties = [tie for tie in ("tied", "untied") if must_tie in (None, tie == "tied")]
            yield from (Case(version, family, tie) for tie in ties)
            if version != "0.30":
                yield from (Case(version, family, tie, tp=1, pp=2) for tie in ties)
            if family in BIASES and BIASES[family].keys().isdisjoint(keys.assumes):
                yield Case(version, family, "other-biases")
            if family in ("qwen2", "phi3", "qwen2_moe") and keys.reads_head_dim:
                yield Case(version, family, "wide-heads")
            if keys.fp8:
                yield Case(version, family, "fp8")
            if family in MOE:
                yield from (Case(version, family, variant, ep=2) for variant in ["untied"] + ["fp8"] * keys.fp8)
        yield from (Case(version, family, "fp8-partly") for family in ("llama", "qwen3_moe"))
        yield from (Case(version, family, "one-kv-head") for family in ("llama", "qwen2", "qwen3", "phi3", "mixtral"))
    yield from (Case("0.36", family, tp=4) for family in ("llama", "qwen3", "phi3", "gpt_neox", "qwen2_moe"))
    yield from (Case("0.36", family, "deep", tp=1, pp=4) for family in ("llama", "qwen3"))
    yield from (Case("0.36", family, tp=2, pp=2, ep=2) for family in ("deepseek_v3", "qwen3_moe"))


def make_source(folder, case):
    if case.variant == "fp8-partly":
        return vllm_models.save_fp8(folder, case.family, torch.bfloat16, plain=r"layers\.1\.")
    if case.variant == "fp8":
        return vllm_models.save_fp8(folder, case.family)
    changes = {
        "plain": {},
        "tied": {"tie_word_embeddings": True},
        "untied": {"tie_word_embeddings": False},
        "one-kv-head": {"num_key_value_heads": 1},
        "other-biases": BIASES.get(case.family),
        "wide-heads": {"head_dim": 32},
        "deep": {"num_hidden_layers": 6},
    }
    return vllm_models.save(
        folder, case.family, torch.float32 if case.runs else torch.bfloat16, **changes[case.variant]
    )


def prepare(folder, case):
    source = make_source(folder / "hf", case)
    sizes = {"tp": case.tp, "pp": case.pp, "ep": case.ep, "set": {"version": case.version}}
    report = reshard.convert(source, folder / "ours", to="vllm", max_shard_size="200KB", **sizes)
    if case.variant.startswith("fp8") or case.family == "deepseek_v3":
        # By the source's config, vLLM would build the plain modules as FP8, and V3 with no router bias.
        shutil.copy(folder / "ours/config.json", source)
    _, _, ours, *flags = shlex.split(report.loader.partition(": ")[2])
    (folder / "theirs").mkdir()
    return {
        "hf": str(source),
        "ours": ours,
        "theirs": str(folder / "theirs"),
        "flags": flags,
        "tokens": TOKENS * case.runs,
    }


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """vLLM takes long to start, so one set of ranks serves all selected cases of a release and a world size."""
    selected = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]

    @functools.cache
    def run(version, world):
        root = tmp_path_factory.mktemp("vllm")
        mine = [case for case in selected if (case.version, case.tp * case.pp) == (version, world)]
        folders = {case: root / str(number) for number, case in enumerate(mine)}
        (root / "cases.json").write_text(json.dumps([prepare(folder, case) for case, folder in folders.items()]))
        command = [
            TOOLS / f"vllm-{version}/bin/python",
            "-P",
            Path(__file__).with_name("vllm_rank.py"),
            root / "cases.json",
        ]
        ranks = [subprocess.Popen([*command, str(rank), str(world)]) for rank in range(world)]
        try:
            for rank in ranks:
                assert rank.wait() == 0
        finally:
            for rank in ranks:
                rank.kill()
        return folders

    return lambda case: run(case.version, case.tp * case.pp)[case]


@pytest.mark.parametrize("case", list(cases()), ids=lambda case: "{}-{}-{}-tp{}pp{}ep{}".format(*case))
def test_vllm_holds_and_loads_what_we_write(served, case):
    folder = served(case)
    for rank in range(case.tp * case.pp):
        outcome = (folder / f"theirs/outcome-{rank}.txt").read_text()
        assert not outcome, outcome
    stems = {file.name.partition("part-")[0] for file in folder.glob("theirs/*.safetensors")}
    assert len(stems) == case.tp * case.pp
    for stem in stems:
        models.assert_same(models.tensors(folder / "ours", f"{stem}*"), models.tensors(folder / "theirs", f"{stem}*"))
    if case.runs:
        with torch.no_grad():
            expected = models.load(folder / "hf")(torch.tensor([TOKENS])).logits[0]
        torch.testing.assert_close(torch.load(folder / "theirs/logits.pt"), expected, atol=1e-4, rtol=1e-4)
