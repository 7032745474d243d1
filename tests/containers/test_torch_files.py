"""torch.save files, judged by torch itself and by `zipfile`."""

import io
import os
import pickle
import zipfile
import zlib
from collections import OrderedDict

import pytest
import torch

import reshard
from reshard.containers.fetch import materialise
from reshard.containers.files import Data, Trailer
from reshard.containers.torch_files import Embedded, TorchFile, read_state_dict, torch_segments
from reshard.errors import InputError
from reshard.storage.folder import open_path
from reshard.tensors import dtypes
from reshard.tensors.tensor import Tensor
from tests.support import models


def file_at(path):
    folder, name = open_path(path)
    return folder.need(name)


def as_torch(tensor):
    data = torch.tensor(list(materialise(tensor).tobytes()), dtype=torch.uint8)
    return data.view(getattr(torch, tensor.dtype.torch_name)).reshape(tensor.shape)


def rendered(segments):
    parts, crcs = [], []
    for segment in segments:
        if isinstance(segment, Data):
            parts.append(materialise(segment.tensor).tobytes())
            crcs += [zlib.crc32(parts[-1])] * segment.crc32
        else:
            parts.append(segment.render(crcs) if isinstance(segment, Trailer) else segment)
    return b"".join(parts)


def awkward_state(every_dtype=True):
    base = torch.arange(210.0).reshape(5, 6, 7)
    tagged = torch.nn.Parameter(base[1].clone())
    tagged.note = "an attribute"
    marked = base[2].clone()
    marked.note = 3
    state = OrderedDict(
        whole=base,
        tied=base,
        view=base[1:4, 2:, ::3],
        permuted=base.permute(2, 0, 1),
        expanded=base[0, 0].expand(4, 7),
        overlapping=base.as_strided((3, 4), (2, 1), 9),
        scalar=base[1, 2, 3],
        empty=torch.zeros(0, 3),
        parameter=torch.nn.Parameter(base[3].T.bfloat16()),
        tagged=tagged,
        marked=marked,
    )
    state._metadata = {"": {"version": 1}}
    for dtype in dtypes.ALL if every_dtype else (dtypes.F16, dtypes.I64, dtypes.BOOL):
        data = torch.arange(6 * dtype.itemsize, dtype=torch.uint8) % (2 if dtype == dtypes.BOOL else 255)
        state[dtype.name] = data.view(getattr(torch, dtype.torch_name)).reshape(2, 3)[:, 1:]
    return state


def assert_holds(tensors, state):
    models.assert_same({n: as_torch(t) for n, t in tensors.items()}, {n: t.detach() for n, t in state.items()})


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_views_strides_parameters_and_dtypes(tmp_path, zipped, protocol):
    state = awkward_state(every_dtype=zipped)
    torch.save(state, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    assert_holds(read_state_dict(file_at(tmp_path / "a.pt")), state)


@pytest.mark.parametrize("checksummed", [True, False])
@pytest.mark.parametrize("options", [{}, {"mmap": True}])
def test_torch_loads_what_is_written(tmp_path, checksummed, options):
    state = awkward_state()
    torch.save(state, tmp_path / "a.pt")
    plain = {"step": 1 << 40, "lr": 3e-4, "betas": (0.9, -7), "näme": [None, True], 3: {}}
    value = {"model": read_state_dict(file_at(tmp_path / "a.pt")), **plain}
    (tmp_path / "b.pt").write_bytes(rendered(torch_segments(value, checksummed)))
    loaded = torch.load(tmp_path / "b.pt", weights_only=True, **options)
    assert_holds(value["model"], loaded.pop("model"))
    assert loaded == plain
    assert (zipfile.ZipFile(tmp_path / "b.pt").testzip() is None) == checksummed


def test_zip64_is_read(tmp_path):
    with torch.serialization.skip_data():
        torch.save({"big": torch.empty(1 << 32 | 64, dtype=torch.uint8), "after": torch.ones(3)}, tmp_path / "a.pt")
    tensors = read_state_dict(file_at(tmp_path / "a.pt"))
    with open(tmp_path / "a.pt", "r+b") as stream:
        stream.seek(tensors["after"].whole_source().byte_offset)
        stream.write(torch.tensor([7.0, 8, 9]).numpy().tobytes())
    assert tensors["big"].shape == (1 << 32 | 64,)
    assert torch.load(tmp_path / "a.pt", mmap=True)["after"].tolist() == [7, 8, 9]


def test_zip64_is_written(tmp_path):
    torch.save({"small": torch.arange(5)}, tmp_path / "a.pt")
    small = read_state_dict(file_at(tmp_path / "a.pt"))["small"]
    big = Tensor.zeros(dtypes.U8, (1 << 32 | 7,))
    with open(tmp_path / "b.pt", "wb") as stream:
        for segment in torch_segments({"big": big, "small": small}):
            if isinstance(segment, Trailer):
                stream.write(segment.render([0, zlib.crc32(materialise(small))]))
            elif isinstance(segment, Data) and segment.tensor is big:
                stream.seek(big.nbytes, os.SEEK_CUR)
            else:
                stream.write(rendered([segment]))
    loaded = torch.load(tmp_path / "b.pt", mmap=True, weights_only=True)
    assert (loaded["big"].shape, loaded["small"].tolist()) == (big.shape, [0, 1, 2, 3, 4])
    assert zipfile.ZipFile(tmp_path / "b.pt").read("archive/data/1") == torch.arange(5).numpy().tobytes()
    assert as_torch(read_state_dict(file_at(tmp_path / "b.pt"))["small"]).tolist() == [0, 1, 2, 3, 4]


def test_a_tensor_embedded_in_a_larger_file(tmp_path):
    tensor, stream = torch.arange(12.0).reshape(3, 4).T, io.BytesIO()
    torch.save(tensor, stream)
    (tmp_path / "a").write_bytes(b"..." + stream.getvalue() * 2)
    file, nbytes = file_at(tmp_path / "a"), len(stream.getvalue())
    assert torch.equal(as_torch(Tensor.of(Embedded(file, 3, nbytes, dtypes.F32, (4, 3)))), tensor)
    with pytest.raises(InputError, match="different saves"):
        as_torch(Tensor.of(Embedded(file, 3, nbytes, dtypes.F32, (3, 4))))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_pytorch_model_bin_is_a_source(tiny, tmp_path, family, zipped):
    state = models.load(tiny(family)).state_dict()
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    reshard.convert(tmp_path, tmp_path / "out", config=tiny(family))
    models.assert_same(models.tensors(tmp_path / "out"), models.tensors(tiny(family)))


def test_a_pickle_is_never_executed(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"w": torch.ones(2), "extra": MakesAFolder()}, tmp_path / "a.pt", pickle_module=pickle)
    assert TorchFile(file_at(tmp_path / "a.pt")).value["extra"].name == "mkdir"
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), "save `model.state_dict"),
        (lambda: {"w": torch.ones(2, dtype=torch.complex64).conj()}, "conjugated"),
        (lambda: {"w": torch.ones(2, dtype=torch.complex128)}, "ComplexDouble"),
        (lambda: {"w": torch.ones(2, device="meta")}, "plain tensor"),
        (lambda: {"w": torch.eye(2).to_sparse()}, "plain tensor"),
    ],
)
def test_what_is_not_plain_tensors_is_refused(tmp_path, value, message):
    torch.save(value(), tmp_path / "a.pt")
    with pytest.raises(InputError, match=message):
        read_state_dict(file_at(tmp_path / "a.pt"))
