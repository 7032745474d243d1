"""ZeRO, judged by DeepSpeed's samples and by NumPy. tests/peers/test_training.py has fresh checkpoints of every kind."""

import shutil
from math import prod

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reshard
from reshard.containers.fetch import materialise
from reshard.errors import InputError
from reshard.layouts.trainers.zero_partitions import by_group, by_parameter
from tests.support import models
from tests.support.arrays import store_arrays
from tests.support.outside import sample

MODEL = "mp_rank_00_model_states.pt"


def optimizer(rank, prefix="bf16_"):
    return f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def tag(stage):
    return sample(f"zero{stage}-bf16-3-ranks") / "native/global_step2"


@pytest.mark.parametrize("stage", [2, 3])
def test_samples_read_to_their_masters(stage, tmp_path):
    root = sample(f"zero{stage}-bf16-3-ranks")
    report = reshard.convert(root / "native", tmp_path, config=root / "hf")
    models.assert_same(models.tensors(tmp_path), models.tensors(root / "hf"))
    assert {"name": "optimizer.state.0.exp_avg", "rule": "optimizer state"} in report.as_dict()["dropped"]
    assert report.bytes_read < 1.1 * report.bytes_written


SHAPES = st.lists(st.lists(st.integers(1, 5), max_size=3).map(tuple), min_size=1, max_size=4)


def numbered(shapes):
    return {f"p{n}": 1000 * n + np.arange(1, prod(s) + 1, dtype=np.int32).reshape(s) for n, s in enumerate(shapes)}


def assert_read(tensors, arrays):
    for name, array in arrays.items():
        np.testing.assert_array_equal(materialise(tensors[name]), array)


@given(SHAPES, st.integers(1, 7), st.sampled_from([1, 8]), st.booleans())
def test_stages_1_and_2_cut_a_group(tmp_path_factory, shapes, ranks, alignment, trimmed):
    arrays = numbered(shapes)
    gaps = [-array.size % alignment for array in arrays.values()]
    flat = np.concatenate([np.pad(array.ravel(), (0, gap)) for array, gap in zip(arrays.values(), gaps)])
    parts = np.split(np.pad(flat, (0, -flat.size % (2 * ranks))), ranks)
    parts = [part[: max(0, flat.size - n * part.size)] if trimmed else part for n, part in enumerate(parts)]
    stored = store_arrays(tmp_path_factory.mktemp("zero"), [np.append(part, np.int32(0)) for part in parts])
    vectors = [tensor.whole_source() for tensor in stored]
    for vector in vectors:
        vector.shape = (vector.shape[0] - 1,)
    assert_read(by_group(dict(zip(arrays, shapes)), gaps, vectors), arrays)


@given(SHAPES, st.integers(1, 7))
def test_stage_3_cuts_each_parameter(tmp_path_factory, shapes, ranks):
    arrays = numbered(shapes)
    rows = np.hstack([np.pad(a.ravel(), (0, -a.size % ranks)).reshape(ranks, -1) for a in arrays.values()])
    vectors = [tensor.whole_source() for tensor in store_arrays(tmp_path_factory.mktemp("zero"), list(rows))]
    assert_read(by_parameter(dict(zip(arrays, shapes)), vectors), arrays)


def small(folder, step=1, **entries):
    """A stage 1 save on two ranks, from before DeepSpeed listed tied names. Returns what it holds."""
    master, frozen, counter = torch.randn(3, 2), torch.randn(5).bfloat16(), torch.tensor(7)
    rounded = master.bfloat16()
    module = {"w": rounded, "tied": rounded, "frozen": frozen, "counter": counter, "w._extra_state": None}
    folder.mkdir(exist_ok=True)
    torch.save({"module": module, "param_shapes": [{"w": master.shape}], "dp_world_size": 2} | entries, folder / MODEL)
    for rank, part in enumerate(master.flatten().split(4)):
        state = {"single_partition_of_fp32_groups": [part.clone()], "partition_count": [2]}
        state["base_optimizer_state"] = {"state": {0: {"step": torch.tensor(float(step))}}}
        torch.save({"optimizer_state_dict": state}, folder / optimizer(rank, ""))
    return {"w": master, "tied": master, "frozen": frozen.float(), "counter": counter}


def test_what_has_no_master_is_widened_and_a_tied_name_gets_the_master(tmp_path):
    expected = small(tmp_path / "in")
    reshard.convert(tmp_path / "in", tmp_path / "out")
    models.assert_same(models.tensors(tmp_path / "out"), expected)


def test_ranks_of_different_steps_are_refused(tmp_path):
    small(tmp_path / "a"), small(tmp_path / "b", step=2)
    shutil.copy(tmp_path / "b" / optimizer(1, ""), tmp_path / "a")
    with pytest.raises(InputError, match="differ in their step"):
        reshard.inspect(tmp_path / "a")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"ds_autoep_layers": [1]}, "AutoEP"),
        ({"mp_world_size": 2}, "tensor parallelism"),
        ({"param_shapes": [{"w": (7,)}]}, "a group of 7 elements, and 6 are stored"),
        ({"param_shapes": [{"w": (3,)}]}, "a group of 3 elements, and 6 are stored"),
        ({"param_shapes": [{"w": "x"}]}, "does not hold what DeepSpeed saves"),
        ({"module": {"lost": torch.zeros(0)}}, r"no values for these weights.*\s+lost"),
    ],
)
def test_model_files_that_do_not_fit_are_refused(entries, message, tmp_path):
    small(tmp_path, **entries)
    with pytest.raises(InputError, match=message):
        reshard.inspect(tmp_path)


@pytest.mark.parametrize(
    ("stage", "damage", "message"),
    [
        (2, lambda f: (f / optimizer(2)).unlink(), rf"lacks rank files:\s+{optimizer(2)}\s+Its save has 3"),
        (2, lambda f: (f / MODEL).unlink(), f"has neither {MODEL}"),
        (3, lambda f: (f / f"zero_pp_rank_0_{MODEL}").unlink(), rf"lacks rank files:\s+zero_pp_rank_0_{MODEL}"),
        (2, lambda f: shutil.copy(f / optimizer(0), f / optimizer(3)), "different saves"),
        (2, lambda f: shutil.copy(f / optimizer(0), f / optimizer(0, "")), "with and without bf16_"),
        (2, lambda f: shutil.copy(f / optimizer(2), f / optimizer(0)), f"{optimizer(0)}: .* different saves"),
        (2, lambda f: shutil.copy(tag(3) / optimizer(1), f), "different saves"),
        (3, lambda f: shutil.copy(tag(2) / MODEL, f), "different saves"),
        (2, lambda f: (f / optimizer(1)).write_bytes(b""), f"{optimizer(1)} .* cut short"),
        (2, lambda f: (f / "mp_rank_01_model_states.pt").touch(), "tensor or pipeline parallelism"),
        (2, lambda f: (f / "layer_03-model_00-model_states.pt").touch(), "a pipeline module"),
        (2, lambda f: (f / f"layer_0_expert_1_{MODEL}").touch(), "DeepSpeed MoE"),
    ],
)
def test_damage_is_refused(stage, damage, message, tmp_path):
    damage(shutil.copytree(tag(stage), tmp_path / "in", copy_function=shutil.copyfile))
    with pytest.raises(InputError, match=message):
        reshard.inspect(tmp_path / "in")


def test_without_optimizer_files_the_way_out_gives_the_rounded_weights(tmp_path):
    shutil.copy(tag(2) / MODEL, tmp_path)
    with pytest.raises(InputError, match=f"{MODEL} --from hf --select module"):
        reshard.inspect(tmp_path)
    reshard.convert(tmp_path / MODEL, tmp_path / "out", from_="hf", select="module")
    masters = models.tensors(sample("zero2-bf16-3-ranks") / "hf")
    models.assert_same(models.tensors(tmp_path / "out"), {name: t.bfloat16() for name, t in masters.items()})
