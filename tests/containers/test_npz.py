"""npz files, judged by NumPy."""

import numpy as np
import pytest

from reshard.containers.fetch import materialise
from reshard.containers.npz import npz_file, read_npz
from reshard.errors import InputError
from tests.containers.test_torch_files import file_at, rendered


def test_numpys_arrays_are_read_and_written(tmp_path):
    base = np.arange(210).reshape(5, 6, 7)
    arrays = {kind: base.astype(kind) for kind in ("f2", "f4", "f8", "i1", "i4", "u8", "c8", "bool")}
    arrays |= {"bf16": base.astype("u2").view("V2"), "fortran": base.T, "scalar": np.int32(5), "empty": base[:0]}
    np.savez(tmp_path / "a.npz", **arrays)
    tensors = read_npz(file_at(tmp_path / "a.npz"))
    (tmp_path / "b.npz").write_bytes(rendered(npz_file("b.npz", tensors).segments))
    loaded = np.load(tmp_path / "b.npz")
    assert list(tensors) == list(loaded) == list(arrays)
    for name, array in arrays.items():
        assert materialise(tensors[name]).tobytes() == loaded[name].tobytes() == array.tobytes()
        assert (loaded[name].dtype, loaded[name].shape) == (array.dtype, array.shape)


@pytest.mark.parametrize(
    ("save", "array", "message"),
    [
        (np.savez_compressed, np.ones(3), "save it uncompressed"),
        (np.savez, np.array([{}], object), r"dtype \|O"),
        (np.savez, np.ones(3, ">f4"), "dtype >f4"),
        (np.savez, np.ones(3, [("a", "u1"), ("b", "u1")]), "does not read"),
    ],
)
def test_other_arrays_are_refused(tmp_path, save, array, message):
    save(tmp_path / "a.npz", array)
    with pytest.raises(InputError, match=message):
        read_npz(file_at(tmp_path / "a.npz"))
