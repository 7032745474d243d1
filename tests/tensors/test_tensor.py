"""The index arithmetic, held to NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reshard.containers.fetch import materialise
from reshard.errors import InputError, ValuesError
from reshard.tensors import boxes
from reshard.tensors.assemble import assemble, disjoint
from reshard.tensors.dtypes import I32
from reshard.tensors.tensor import Tensor, concat, interleave, stack, turned
from tests.support.arrays import store_arrays


def draw_step(data, tensor, array, reversible=False):
    """One random operation, applied to a lazy tensor and to NumPy's array."""
    axis = data.draw(st.integers(0, array.ndim - 1))
    size = array.shape[axis]
    kinds = ["permute", "shuffle", "double", "stack", "interleave", "pad", "expand"]
    kind = data.draw(st.sampled_from(kinds + ([] if reversible else ["narrow", "take", "select"])))
    if kind == "narrow":
        start = data.draw(st.integers(0, size - 1))
        stop = data.draw(st.integers(start + 1, size))
        return tensor.narrow(axis, start, stop), array.take(range(start, stop), axis)
    if kind in ("take", "shuffle"):
        some = st.lists(st.integers(0, size - 1), min_size=1, max_size=6)
        positions = data.draw(some if kind == "take" else st.permutations(range(size)))
        return tensor.take(axis, positions), array.take(positions, axis)
    if kind == "select" and array.ndim > 1:
        position = data.draw(st.integers(0, size - 1))
        return tensor.select(axis, position), array.take(position, axis)
    if kind == "double":
        return concat([tensor, tensor], axis), np.concatenate([array, array], axis)
    if kind == "interleave":
        return interleave([tensor, tensor], size, axis), array.repeat(2, axis)
    if kind == "pad":
        return tensor.padded(axis, size + 2), np.pad(array, [(0, 2 * (a == axis)) for a in range(array.ndim)])
    if kind in ("stack", "expand") and array.ndim < 4:
        return stack([tensor, tensor], axis) if kind == "stack" else tensor.expand(axis, 2), np.stack([array] * 2, axis)
    order = data.draw(st.permutations(range(array.ndim)))
    return tensor.permute(order), array.transpose(order)


def draw_chain(data, folder, reversible=False):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    original = np.arange(1, np.prod(shape) + 1, dtype=np.uint32).reshape(shape)
    [source] = store_arrays(folder, [original], fortran=data.draw(st.booleans()))
    tensor, array = source, original
    for _ in range(data.draw(st.integers(0, 4))):
        tensor, array = draw_step(data, tensor, array, reversible)
    return source, original, tensor, array


@settings(max_examples=300)
@given(st.data())
def test_any_chain_of_indexing_equals_numpy(tmp_path_factory, data):
    _, _, tensor, array = draw_chain(data, tmp_path_factory.mktemp("chain"))
    np.testing.assert_array_equal(materialise(tensor), array, strict=True)
    assert sum(boxes.volume(piece.box) for piece in tensor.pieces) == array.size


@settings(max_examples=200)
@given(st.data())
def test_turning_the_pieces_around_gives_the_source_back(tmp_path_factory, data):
    source, original, tensor, array = draw_chain(data, tmp_path_factory.mktemp("turn"), reversible=True)
    [stored] = store_arrays(tmp_path_factory.mktemp("stored"), [array])
    ours = [piece for piece in tensor.pieces if piece.source is source.pieces[0].source]
    regions = [region for piece in ours for region in turned(piece, stored)]
    np.testing.assert_array_equal(materialise(assemble("x", I32, original.shape, regions)), original, strict=True)


@settings(max_examples=200)
@given(st.data())
def test_a_piece_can_be_read_through_another_source(tmp_path_factory, data):
    source, _, tensor, array = draw_chain(data, tmp_path_factory.mktemp("through"))
    for piece in [piece for piece in tensor.pieces if piece.source is source.pieces[0].source][:4]:
        np.testing.assert_array_equal(materialise(source.through(piece)), array[boxes.slices(piece.box)], strict=True)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_a_flat_slice_is_a_few_boxes_in_order(shape, data):
    array = np.arange(np.prod(shape)).reshape(shape)
    start = data.draw(st.integers(0, array.size - 1))
    stop = data.draw(st.integers(start + 1, array.size))
    found = boxes.flat_boxes(tuple(shape), start, stop)
    assert [value for box in found for value in array[boxes.slices(box)].flat] == list(range(start, stop))
    assert len(found) <= 2 * len(shape) - 1


def test_cutting_and_rejoining_leaves_one_piece(tmp_path):
    [tensor] = store_arrays(tmp_path, [np.zeros((12, 6), np.uint32)])
    assert len(concat(tensor.split(0, 4)).pieces) == len(concat(tensor.split(1, 3), 1).pieces) == 1


def test_assembling_refuses_holes_overlaps_and_copies_that_differ(tmp_path):
    a, b = store_arrays(tmp_path, [np.zeros((3, 2), np.uint32), np.ones((3, 2), np.uint32)])
    with pytest.raises(InputError, match=r"hole.*\[3:4, 0:2\]"):
        assemble("x", I32, (4, 2), [(((0, 3), (0, 2)), a)])
    with pytest.raises(InputError, match="lies at"):
        assemble("x", I32, (4, 2), [(((0, 3), (0, 2)), a), (((3, 6), (0, 2)), b)])
    overlapping = [(((0, 3), (0, 2)), a), (((2, 5), (0, 2)), b)]
    with pytest.raises(InputError, match="overlap"):
        assemble("x", I32, (5, 2), overlapping, disjoint)
    with pytest.raises(ValuesError, match="copies of x differ"):
        materialise(assemble("x", I32, (5, 2), overlapping))


def test_scalars_and_empty_tensors(tmp_path):
    [scalar] = store_arrays(tmp_path, [np.array(7, np.uint32)])
    assert materialise(stack([scalar, scalar])).tolist() == [7, 7]
    assert materialise(Tensor.zeros(I32, (0, 3))).shape == (0, 3)
