"""Per-rank DTensor files. tests/peers/test_training.py has fresh ones of every kind of mesh."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reshard
from reshard.containers.dtensors import held
from reshard.containers.pickles import Call, Global
from reshard.errors import InputError, ValuesError
from reshard.tensors import boxes
from tests.support import models
from tests.support.outside import sample

NAME = "verl-fsdp2-4-ranks"


@pytest.fixture
def actor(tmp_path):
    return shutil.copytree(
        sample(NAME) / "native/global_step_2/actor", tmp_path / "actor", copy_function=shutil.copyfile
    )


def rank(number, size=4):
    return f"model_world_size_{size}_rank_{number}.pt"


@pytest.mark.parametrize("path", ["", "global_step_2", "global_step_2/actor", f"global_step_2/actor/{rank(2)}"])
def test_the_sample_reads_bit_for_bit_from_any_of_its_folders(path, tmp_path):
    report = reshard.convert(sample(NAME) / "native" / path, tmp_path)
    models.assert_same(models.tensors(tmp_path), models.tensors(sample(NAME) / "hf"))
    assert sorted(models.contents(tmp_path)) == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    assert {"name": "optim_world_size_4_rank_3.pt", "rule": "optimizer state"} in report.as_dict()["dropped"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / rank(3)).unlink(), rf"lacks rank files:\s+{rank(3)}\s+Its save has 4"),
        (lambda f: shutil.copy(f / rank(0), f / rank(0, 2)), "world sizes 2 and 4"),
        (lambda f: shutil.copy(f / rank(0), f / rank(4)), "different saves"),
        (lambda f: shutil.copy(f / rank(0), f / rank(1)), "has a hole"),
        (lambda f: (f / rank(1)).write_bytes((f / rank(1)).read_bytes()[:-200]), f"{rank(1)} .* cut short"),
        (lambda f: torch.save({"lm_head.weight": torch.ones(3)}, f / rank(1)), "different saves: lm_head.weight"),
        (lambda f: torch.save([1], f / rank(1)), "does not hold a state dict"),
        (lambda f: shutil.rmtree(f / "huggingface"), "config.json is missing"),
    ],
)
def test_damage_is_refused(damage, message, actor):
    damage(actor)
    with pytest.raises(InputError, match=message):
        reshard.inspect(actor)


def test_replicas_that_differ_fail_unless_they_are_trusted(tmp_path):
    for number in range(2):
        torch.save({"same": torch.ones(3), "drifted": torch.full((2,), number)}, tmp_path / rank(number, 2))
    with pytest.raises(ValuesError, match="copies of drifted differ"):
        reshard.convert(tmp_path, tmp_path / "failed")
    reshard.convert(tmp_path, tmp_path / "out", trust_first_copy=["drifted"])
    models.assert_same(models.tensors(tmp_path / "out"), {"same": torch.ones(3), "drifted": torch.full((2,), 0)})


def record(name, **state):
    return Call(Global("torch", name), state=state, new=True)


def dtensor(shape, mesh, coordinate, placements):
    """As torch before 2.9 pickles one: the mesh is a tensor of ranks."""
    ranks = Call(Global("torch._utils", "_rebuild_tensor_v2"), (None, 0, mesh))
    spec = record(
        "DTensorSpec", mesh=record("DeviceMesh", mesh=ranks, _coordinate_on_dim=coordinate), placements=placements
    )
    arguments = (None, Global("torch", "DTensor"), (None, None, shape), (None, {"_local_tensor": None, "_spec": spec}))
    return Call(Global("torch._tensor", "_rebuild_from_type_v2"), arguments)


def chunk(tensor, count, position, axis):
    chunks = tensor.chunk(count, axis)
    return chunks[position] if position < len(chunks) else tensor.narrow(axis, 0, 0)


@given(st.tuples(st.integers(1, 30), st.integers(1, 9)), st.integers(1, 4), st.integers(1, 4), st.integers(0, 1))
def test_fsdp_cuts_what_tp_has_left(shape, dp, tp, tp_axis):
    whole = torch.arange(shape[0] * shape[1]).reshape(shape)
    fsdp = record("Shard", dim=0) if tp_axis else record("_StridedShard", dim=0, split_factor=tp)
    for _, d, t in np.ndindex(1, dp, tp):
        placements = (record("Replicate"), fsdp, record("Shard", dim=tp_axis))
        [(box, _)] = held("w", dtensor(shape, (2, dp, tp), [1, d, t], placements)).parts
        expected = chunk(chunk(whole, tp, t, tp_axis), dp, d, 0)
        assert whole[boxes.slices(box)].flatten().tolist() == expected.flatten().tolist()


@pytest.mark.parametrize(
    ("placement", "message"),
    [(record("Partial"), "placement Partial"), (record("_StridedShard", dim=0, split_factor=3), "strided by 3")],
)
def test_placements_that_are_no_box_are_refused(placement, message):
    with pytest.raises(InputError, match=message):
        held("w", dtensor((12,), (2,), [0], (placement,)))
