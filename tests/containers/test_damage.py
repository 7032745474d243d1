"""A damaged file of any container is read within its bounds, or refused by an InputError; and quickly."""

import io
import json
import os
import pickle
import time
import zipfile
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save
from torch.distributed import checkpoint as dcp

import reshard
from reshard.containers import pickles, torch_files
from reshard.containers.fetch import materialise
from reshard.containers.npz import read_npz
from reshard.containers.pickles import Call, Global, Persistent
from reshard.containers.safetensors import read_header, safetensors_file
from reshard.containers.torch_files import read_state_dict
from reshard.errors import InputError, ReshardError
from tests.containers.test_torch_files import file_at

# A longer search than the default.
ROUNDS = int(os.environ.get("RESHARD_DAMAGE_ROUNDS", 1))
STATE = {"a": torch.arange(12.0).reshape(3, 4).T, "b.c": torch.nn.Parameter(torch.ones(5).half()), "d": torch.tensor(3)}


def saved(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def zipped(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def members_of(data):
    archive = zipfile.ZipFile(io.BytesIO(data))
    return {name: archive.read(name) for name in archive.namelist()}


TORCH = saved(lambda stream: torch.save(STATE, stream))
LEGACY = saved(lambda stream: torch.save(STATE, stream, _use_new_zipfile_serialization=False))
NPZ = saved(lambda stream: np.savez(stream, *(tensor.detach().numpy() for tensor in STATE.values())))
SAFETENSORS = save({name: tensor.detach().contiguous() for name, tensor in STATE.items()}, {"format": "pt"})


def read_safetensors(file):
    return read_header(file).tensors


def with_pickle(data):
    return zipped(members_of(TORCH) | {"archive/data.pkl": data})


def with_npy_header(text):
    return zipped({"arr_0.npy": b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text.encode() + bytes(8)})


def with_json(text):
    return len(text.encode()).to_bytes(8, "little") + text.encode() + bytes(8)


# What is damaged, how it becomes a file, and its reader. Members are zipped anew, so that their checksums hold.
CONTAINERS = {
    "safetensors": (SAFETENSORS, bytes, read_safetensors),
    "torch": (TORCH, bytes, read_state_dict),
    "pickle": (members_of(TORCH)["archive/data.pkl"], with_pickle, read_state_dict),
    "legacy": (LEGACY, bytes, read_state_dict),
    "npz": (NPZ, bytes, read_npz),
    "npy": (members_of(NPZ)["arr_0.npy"], lambda data: zipped({"arr_0.npy": data}), read_npz),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "file"


@contextmanager
def quickly():
    started = time.process_time()
    yield
    assert time.process_time() - started < 3


def read_all(path, data, reader):
    path.write_bytes(data)
    tensors = reader(file_at(path))
    safetensors_file("out", tensors)
    return [materialise(tensor) for tensor in tensors.values() if tensor.numel]


def damaged(whole, rng):
    """With one to three runs of bytes overwritten, removed or lengthened."""
    data = bytearray(whole)
    for _ in range(rng.integers(1, 4)):
        at, other, size = *rng.integers(len(whole), size=2), rng.choice([1, 1, 1, 2, 4, 8, 40])
        patches = (rng.bytes(size), b"\xff" * size, bytes(size), whole[other:][:size], b"", b"9" * 2 * size)
        data[at : at + size] = patches[rng.integers(len(patches))]
    return data


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("container", CONTAINERS)
@settings(max_examples=25 * ROUNDS)
@given(seed=st.integers(0, 1 << 32))
def test_damaged_bytes(path, container, seed):
    whole, wrap, reader = CONTAINERS[container]
    rng = np.random.default_rng(seed)
    for _ in range(15):
        with quickly(), suppress(InputError):
            read_all(path, wrap(damaged(whole, rng)), reader)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_damaged_distributed_checkpoint(tmp_path, name):
    """A chunk's own header is read by a worker, so that damage fails the run."""
    dcp.save(STATE, checkpoint_id=tmp_path / "in", no_dist=True)
    whole, rng = (tmp_path / "in" / name).read_bytes(), np.random.default_rng(0)
    for number in range(60 * ROUNDS):
        (tmp_path / "in" / name).write_bytes(damaged(whole, rng))
        with quickly(), suppress(ReshardError):
            reshard.convert(tmp_path / "in", tmp_path / str(number), ray="off")


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_file_cut_anywhere_is_refused(path, container):
    whole, wrap, reader = CONTAINERS[container]
    assert read_all(path, wrap(whole), reader)
    for length in range(len(whole) - 1, 0, -5):
        with pytest.raises(InputError):
            read_all(path, wrap(whole[:length]), reader)


NUMBERS = st.integers(-2, 13) | st.sampled_from([1 << 31, 1 << 55, 1 << 63, 1 << 200])
SCALARS = NUMBERS | st.none() | st.booleans() | st.floats() | st.sampled_from(["0", "", "storage", "F32", "\ud800"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner), max_leaves=4)
SHAPES = st.tuples(NUMBERS, NUMBERS) | VALUES


def tensor_call(offset=0, shape=(3, 4), strides=(4, 1), key="0", numel=12, kind=Global("torch", "FloatStorage")):  # noqa: B008
    storage = Persistent(("storage", kind, key, "cpu", numel))
    return Call(Global("torch._utils", "_rebuild_tensor_v2"), (storage, offset, shape, strides, False, {}))


@settings(max_examples=100 * ROUNDS)
@given(name=SCALARS, field=st.sampled_from(["offset", "shape", "strides", "key", "numel", "kind"]), value=SHAPES)
def test_any_value_in_a_pickled_tensor(path, name, field, value):
    with quickly(), suppress(InputError):
        read_all(path, with_pickle(pickles.dumps({name: tensor_call(**{field: value})})), read_state_dict)


@settings(max_examples=100 * ROUNDS)
@given(name=SCALARS, field=st.sampled_from(["dtype", "shape", "data_offsets", "__metadata__"]), value=SHAPES)
def test_any_value_in_a_safetensors_header(path, name, field, value):
    entry = {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8], field: value}
    with quickly(), suppress(InputError):
        read_all(path, with_json(json.dumps({name: entry})), read_safetensors)
    with quickly(), suppress(InputError):
        read_all(path, with_json(json.dumps({field: value})), read_safetensors)


@settings(max_examples=100 * ROUNDS)
@given(field=st.sampled_from(["descr", "shape", "fortran_order"]), value=SHAPES)
def test_any_value_in_an_npy_header(path, field, value):
    header = {"descr": "<f4", "shape": (1, 2), "fortran_order": False, field: value}
    with quickly(), suppress(InputError):
        read_all(path, with_npy_header(ascii(header)), read_npz)


def doubled(levels, pair):
    """A value of few bytes that holds 2 ** levels leaves."""
    value = 0
    for _ in range(levels):
        value = pair(value)
    return value


def cyclic():
    value = {}
    value["self"] = value
    return value


DOUBLED_TUPLE = b"K\0" + b"2\x86" * 200
LIMITS = [
    (pickle.dumps(cyclic()), "deeper than the limit of 64"),
    (pickle.dumps(doubled(40, lambda inner: {"a": inner, "b": inner})), "limit of 100,000 entries"),
    (pickle.dumps({"a": doubled(40, lambda inner: [inner, inner])}), "limit of 100,000 entries"),
    (pickle.dumps({"a" * 5000: 1}), "longer than the limit of 1,024"),
    (b"(" * 5000 + b"}.", "deeper than the limit of 1,000"),
    (b"N0" * 100_000 + b"}.", "limit of 100,000 operations"),
    (b"](" + b"NN\x86" * 9000 + b"e\x85q\0" + b"ccollections\nOrderedDict\nh\0R0" * 9000 + b".", "100,000 operations"),
    (b"\x8e" + (1 << 60).to_bytes(8, "little") + b".", "damaged pickle"),
    (b"N" + b"\x85" * 90_000 + b".", "does not hold a state dict"),
    (pickles.dumps({"a": tensor_call(key=None)}).replace(b"N", DOUBLED_TUPLE), "impossible storage"),
    (pickles.dumps({"a": tensor_call(shape=(1 << 30, 1 << 20), strides=(0, 0))}), "limit of 250"),
    (pickles.dumps({"a": tensor_call(offset=1)}), "past the end of its storage"),
    (pickles.dumps({"a": tensor_call(key="../0")}), "lacks its member"),
]


@pytest.mark.parametrize(("data", "message"), LIMITS, ids=[message for _, message in LIMITS])
def test_the_limits_of_a_pickle(path, monkeypatch, data, message):
    monkeypatch.setattr(torch_files, "MAX_OPERATIONS", 100_000)
    monkeypatch.setattr(torch_files, "MAX_ENTRIES", 100_000)
    with quickly(), pytest.raises(InputError, match=message):
        read_all(path, with_pickle(data), read_state_dict)


def test_a_key_that_would_take_for_ever_to_hash(path):
    with quickly():
        assert not read_all(path, with_pickle(b"}" + DOUBLED_TUPLE + b"Ns."), read_state_dict)


@pytest.mark.parametrize(
    ("data", "reader", "message"),
    [
        (TORCH.replace(b"K\4K\3\x86", b"K\4K\2\x86"), read_state_dict, "fails its checksum"),
        (with_npy_header("(" * 900), read_npz, "header"),
        (with_npy_header("-" * 900 + "1"), read_npz, "header"),
        (with_npy_header(" " * 60_000), read_npz, "overlong header"),
        (with_json("[" * 100_000), read_safetensors, "damaged"),
        ((1 << 40).to_bytes(8, "little") + b"{}", read_safetensors, "does not fit"),
        (b"version https://git-lfs.github.com/spec/v1\n", read_npz, "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_limits_of_a_header(path, data, reader, message):
    with quickly(), pytest.raises(InputError, match=message):
        read_all(path, data, reader)
