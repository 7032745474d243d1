"""`reshard.load`. The conformance suite compares it with every layout's files; here is the rest."""

import pytest
import torch
from safetensors.torch import load_file

import reshard
from reshard.storage.local import LocalStore
from tests.support import models
from tests.support.outside import sample

WIDE = {"hidden_size": 1024, "intermediate_size": 5120, "vocab_size": 9000, "num_hidden_layers": 2, "head_dim": 128}


@pytest.fixture(scope="module")
def wide(tiny):
    """Large enough that tensors span several chunks and tiles."""
    return tiny("mistral", **WIDE)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_is_what_vllm_holds(rank):
    folder = sample("vllm-deepseek-v3-tp2-ep")
    state = reshard.load(folder / "hf", to="vllm", tp=2, ep=2, rank=rank)
    models.assert_same(state, load_file(folder / f"native/model-rank-{rank}-part-0.safetensors"))


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16"}, {"workers": 3, "memory": "1MiB"}])
def test_large_tensors_match_plain_slicing(wide, options):
    whole = {name: t.to(torch.bfloat16 if "dtype" in options else t.dtype) for name, t in models.tensors(wide).items()}
    models.assert_same(reshard.load(wide, **options), whole)
    state, layer = reshard.load(wide, to="vllm", tp=2, rank=1, **options), "model.layers.1.mlp."
    halves = [whole[f"{layer}{x}_proj.weight"].chunk(2)[1] for x in ("gate", "up")]
    assert torch.equal(state[layer + "gate_up_proj.weight"], torch.cat(halves))
    assert torch.equal(state[layer + "down_proj.weight"], whole[layer + "down_proj.weight"].chunk(2, 1)[1])
    assert torch.equal(state["lm_head.weight"], torch.cat([whole["lm_head.weight"][4512:], torch.zeros(24, 1024)]))


@pytest.mark.parametrize("options", [{"dtype": "fp8"}, {"resize": {"vocab_size": 9100}, "random_seed": 3}])
def test_computed_tensors_are_those_of_the_files(wide, tmp_path, options):
    reshard.convert(wide, tmp_path, to="vllm", tp=2, **options)
    models.assert_same(
        reshard.load(wide, to="vllm", tp=2, rank=1, **options), models.tensors(tmp_path, "model-rank-1-*")
    )


def test_only_the_ranks_part_is_read(wide, monkeypatch):
    sizes, read_into = [], LocalStore.read_into
    monkeypatch.setattr(LocalStore, "read_into", lambda *call: (sizes.append(len(call[3])), read_into(*call))[1])
    state = reshard.load(wide, tp=2, pp=2, rank=3)
    # The gaps between a rank's columns are read through, being shorter than a request is worth.
    needed = sum(t.nbytes * (2 if "o_proj" in name or "down_proj" in name else 1) for name, t in state.items())
    assert sum(sizes) < 1.01 * needed < 0.35 * (wide / "model.safetensors").stat().st_size


def test_from_a_bucket_in_another_layout(tiny, s3):
    reshard.convert(tiny("qwen3_moe"), s3.url, dst_option=s3.options, tp=4, ep=2, pp=3)
    models.assert_same(reshard.load(s3.url, src_option=s3.options), models.tensors(tiny("qwen3_moe")))


def test_tensors_own_their_memory_and_torch_keeps_its_threads(tiny):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        state = reshard.load(tiny(), dtype="fp16")
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
    assert all(t.is_contiguous() and t.untyped_storage().nbytes() == t.nbytes for t in state.values())
    assert len({tensor.zero_().data_ptr() for tensor in state.values()}) == len(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 2}, "rank= takes 0 to 1"),
        ({"tp": 2, "pp": 2, "rank": 4}, "rank= takes 0 to 3"),
        ({"tp": 2, "rank": -1}, "rank= takes 0 to 1"),
        ({"rank": 1}, "only rank 0"),
        ({"tp": 3, "rank": 0}, "valid sizes: 1, 2, 4"),
        ({"overwrite": True}, "unknown option 'overwrite'"),
    ],
)
def test_bad_input(tiny, options, message):
    with pytest.raises(reshard.InputError, match=message):
        reshard.load(tiny(), **options)


def test_a_fault_in_the_values_is_raised(tmp_path):
    source = models.write(tmp_path, {"big": torch.full((3, 5), 1e6), "none": torch.zeros(0, 4), "one": torch.tensor(7)})
    models.assert_same(reshard.load(source), models.tensors(source))
    with pytest.raises(reshard.ValuesError, match="big has"):
        reshard.load(source, dtype="fp16")


def test_an_adapter_whose_norms_are_computed_first(tiny, tmp_path):
    import peft

    config = peft.LoraConfig(r=3, use_dora=True, init_lora_weights=False, target_modules=["q_proj", "down_proj"])
    adapted = peft.get_peft_model(models.load(tiny()), config)
    adapted.save_pretrained(tmp_path)
    torch.testing.assert_close(reshard.load(tiny(), adapter=tmp_path), dict(adapted.merge_and_unload().state_dict()))
