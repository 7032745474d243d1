"""mesh-jax and gptj-split, judged by the real trainer's files and logits, and by a NumPy forward pass on the shards."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import reshard
from reshard.errors import InputError
from tests.support import models
from tests.support.outside import sample

# Eleven layers, since the files order them as text.
CONFIG = {"vocab_size": 60, "n_embd": 36, "n_layer": 11, "n_head": 6, "rotary_dim": 4, "n_positions": 20}
CONFIG |= {"bos_token_id": 1, "eos_token_id": 2}
TOKENS = [1, 5, 59, 17, 42, 3, 30, 8]


def gptj(folder, dtype=torch.float32, **changes):
    models.build("gptj", CONFIG | changes, dtype).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def hf(tmp_path_factory):
    return gptj(tmp_path_factory.mktemp("gptj"))


@pytest.fixture(scope="module")
def real():
    return sample("gptj-jax-8-shards")


def logits(folder, tokens=TOKENS):
    with torch.no_grad():
        return models.load(folder)(torch.as_tensor(tokens).reshape(1, -1)).logits


def leaves(folder):
    """Each shard's arrays, read as the project reads them: in the order of the zips' directories."""
    shards = [folder / f"shard_{s}" for s in range(len(list(folder.glob("shard_*"))))]
    return [[array for k in range(16) for array in np.load(shard / f"{k}.npz").values()] for shard in shards]


def save_leaves(folder, shards):
    for s, arrays in enumerate(shards):
        (folder / f"shard_{s}").mkdir(parents=True, exist_ok=True)
        for k, piece in enumerate(np.array_split(np.arange(len(arrays)), 16)):
            np.savez(folder / f"shard_{s}/{k}.npz", *(arrays[i] for i in piece))
    return folder


def floats(array):
    return (array.view("u2").astype("u4") << 16).view("f4") if array.dtype.kind == "V" else array.astype("f4")


def forward(shards, tokens, heads, rotary):
    """What each shard computes, with the all-reduces as sums."""
    shards = [[floats(array).astype("f8") for array in arrays[:-1]] for arrays in shards]
    layers, steps = (len(shards[0]) - 6) // 10, np.arange(len(tokens))

    def norm(x, offset, scale):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + offset

    def rotated(y):
        turn = np.exp(1j * steps[:, None, None] * 10000.0 ** (-np.arange(0, rotary, 2) / rotary))
        return np.concatenate([(y[..., :rotary].copy().view("c16") * turn).view("f8"), y[..., rotary:]], -1)

    x = np.concatenate([s[1] for s in shards])[tokens] + sum(s[0] for s in shards)
    for layer in range(layers):
        at = 2 + 10 * sorted(map(str, range(layers))).index(str(layer))
        h = norm(x, *shards[0][at + 8 : at + 10])
        for shard in shards:
            q, v, k = ((h @ w).reshape(len(tokens), heads // len(shards), -1) for w in shard[at : at + 3])
            out, up_bias, up, down_bias, down = shard[at + 3 : at + 8]
            scores = np.tril(np.exp(np.einsum("thd,uhd->htu", rotated(q), rotated(k)) / np.sqrt(q.shape[-1])))
            mixed = np.einsum("htu,uhd->thd", scores / scores.sum(-1, keepdims=True), v).reshape(len(tokens), -1)
            z = h @ up + up_bias
            x = x + mixed @ out + 0.5 * z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) @ down + down_bias
    return np.concatenate([norm(x, *shards[0][-2:]) @ s[-3] + s[-4] for s in shards], -1)


def test_the_trainers_checkpoint_gives_its_logits(real, tmp_path):
    stored = load_file(real / "logits.safetensors")
    for dtype, tolerance in (("fp32", 5e-6), (None, 2e-2)):
        reshard.convert(real / "native", tmp_path / str(dtype), config=real / "train_config.json", dtype=dtype)
        found = logits(tmp_path / str(dtype), stored["input_ids"])
        torch.testing.assert_close(found, stored["logits"], atol=tolerance, rtol=0)
    exact = models.tensors(tmp_path / "fp32")
    models.assert_same(models.tensors(tmp_path / "None"), {name: t.bfloat16() for name, t in exact.items()})


def test_the_trainers_arrays_come_back_from_another_shard_count(real, tmp_path):
    stored = load_file(real / "logits.safetensors")
    reshard.convert(real / "native", tmp_path / "2", config=real / "train_config.json", to="mesh-jax", tp=2)
    found = forward(leaves(tmp_path / "2"), stored["input_ids"][0].numpy(), heads=16, rotary=4)
    np.testing.assert_allclose(found, stored["logits"][0], atol=5e-6)
    reshard.convert(tmp_path / "2", tmp_path / "8", to="mesh-jax", tp=8)
    for theirs in (real / "native").glob("*/*.npz"):
        ours = zipfile.ZipFile(tmp_path / "8" / theirs.relative_to(real / "native"))
        expected = zipfile.ZipFile(theirs)
        assert ours.namelist() == expected.namelist()
        assert all(ours.read(name) == expected.read(name) for name in ours.namelist())


@pytest.mark.parametrize(
    ("dtype", "tp"), [("float32", 1), ("float32", 2), ("float32", 3), ("bfloat16", 6), ("float16", 2)]
)
def test_shards_compute_the_model_and_give_it_back(tmp_path, dtype, tp):
    state = models.tensors(gptj(tmp_path / "a", getattr(torch, dtype)))
    # Halving the least F16 would lose it, and adding a zero would lose a negative zero's sign.
    state["transformer.h.3.mlp.fc_out.bias"][:2] = torch.tensor([2.0**-24, -0.0])
    state["transformer.wte.weight"][0, 0] = -0.0
    source = models.write(tmp_path / "a", state)
    reshard.convert(source, tmp_path / "jax", to="mesh-jax", tp=tp, set={"step": 7})
    shards = leaves(tmp_path / "jax")
    np.testing.assert_allclose(forward(shards, TOKENS, heads=6, rotary=4), logits(source)[0], atol=1e-4)
    assert [shard[-1] for shard in shards] == [7] * tp
    assert all((floats(shard[-2]) == 1).all() and not floats(shard[-3]).any() for shard in shards[1:])
    reshard.convert(tmp_path / "jax", tmp_path / "back")
    models.assert_same(models.tensors(tmp_path / "back"), state)


def test_a_full_checkpoint_with_unequal_biases_and_fortran_order(hf, tmp_path):
    reshard.convert(hf, tmp_path / "slim", to="mesh-jax", tp=3)
    rng, count = np.random.default_rng(0), np.int32(9)
    shards = [[rng.normal(0, 0.2, a.shape).astype("f4", order="F") for a in s[:-1]] for s in leaves(tmp_path / "slim")]
    full = [[count, *(a * 2 for a in s), *(a * 3 for a in s), count, *s, count] for s in shards]
    (tmp_path / "train.json").write_text(json.dumps({"n_heads": 6, "pe_rotary_dims": 2, "seq": 20}))
    report = reshard.convert(save_leaves(tmp_path / "full", full), tmp_path / "hf", config=tmp_path / "train.json")
    expected = forward([[*s, count] for s in shards], TOKENS, heads=6, rotary=2)
    np.testing.assert_allclose(logits(tmp_path / "hf")[0], expected, atol=1e-4)
    assert "optimizer state" in str(report.dropped)


def test_a_tied_model_is_written_untied(tmp_path):
    source = gptj(tmp_path / "tied", tie_word_embeddings=True, n_layer=1)
    for layout in ("mesh-jax", "gptj-split"):
        reshard.convert(source, tmp_path / layout, to=layout)
        reshard.convert(tmp_path / layout, tmp_path / f"{layout}-back")
        assert torch.equal(logits(tmp_path / f"{layout}-back"), logits(source))


def test_a_model_with_no_head_is_refused(tmp_path):
    models.build("gptj", CONFIG | {"tie_word_embeddings": True}, auto="AutoModel").save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match=r"lm_head\.bias"):
        reshard.convert(tmp_path / "bare", tmp_path / "out", to="mesh-jax")


def change_leaves(folder, change):
    save_leaves(folder, change(leaves(folder)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: shutil.rmtree(f / "shard_3"), "lacks shards:\n  shard_3"),
        (lambda f: shutil.rmtree(f / "shard_7"), "saved with 8: shard_7 is missing"),
        (lambda f: shutil.copytree(f / "shard_7", f / "shard_8"), "shard_8 is left from another save"),
        (lambda f: (f / "shard_2/15.npz").unlink(), "shard_2/15.npz is missing"),
        (lambda f: (f / "shard_2/3.npz").write_bytes((f / "shard_2/3.npz").read_bytes()[:-40]), "3.npz .* cut short"),
        (lambda f: shutil.copy(f / "shard_1/14.npz", f / "shard_1/3.npz"), "3.npz should hold the 2 arrays"),
        (lambda f: shutil.copy(f / "shard_1/4.npz", f / "shard_1/3.npz"), "other shapes"),
        (lambda f: np.savez(f / "shard_5/15.npz", np.int32(6)), "steps 5 and 6"),
        (lambda f: change_leaves(f, lambda shards: [[s[1], *s] for s in shards]), "has 28 arrays"),
        (lambda f: change_leaves(f, lambda shards: [[*s[:2], *s[10:12], *s[2:10], *s[12:]] for s in shards]), "shaped"),
    ],
)
def test_damaged_shards_are_refused(real, tmp_path, damage, message):
    folder = shutil.copytree(real / "native", tmp_path / "in", copy_function=shutil.copyfile)
    for path in [folder, *folder.iterdir()]:
        path.chmod(0o755)
    damage(folder)
    with pytest.raises(InputError, match=message):
        reshard.convert(folder, tmp_path / "out", config=real / "train_config.json")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (None, "does not record the number of heads or of rotary"),
        ({"n_heads": None}, "does not give n_heads"),
        ({"n_heads": 12}, "cannot be those of 8 shards"),
        ({"n_heads": 40}, "do not divide"),
        ({"pe_rotary_dims": 8}, "rotary dimensions"),
        ({"layers": 3}, "n_layer as 3"),
        ({"norm": "layernorm-nobias"}, "norm is 'layernorm-nobias'"),
        ({"pe": "t5"}, "pe is 't5'"),
        ({"model_type": "llama"}, "holds a GPT-J"),
    ],
)
def test_configs_that_do_not_fit_are_refused(real, tmp_path, changes, message):
    (tmp_path / "c.json").write_text(json.dumps(json.loads((real / "train_config.json").read_text()) | (changes or {})))
    with pytest.raises(InputError, match=message):
        reshard.convert(real / "native", tmp_path / "out", config=changes and tmp_path / "c.json")


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"n_inner": 40}, {}, "n_inner is 40"),
        ({"activation_function": "relu"}, {}, "activation_function"),
        ({"layer_norm_epsilon": 1e-6}, {}, "layer_norm_epsilon"),
        ({}, {"tp": 4}, "valid sizes: 1, 2, 3, 6"),
        ({}, {"set": {"step": "-1"}}, "--set step"),
    ],
)
def test_what_jax_cannot_express_is_refused(tmp_path, changes, options, message):
    with pytest.raises(InputError, match=message):
        reshard.convert(gptj(tmp_path / "in", n_layer=1, **changes), tmp_path / "out", to="mesh-jax", **options)


def split_state(hf):
    """The tensors of the 2021 converter, in its order, with matrices as the transposed views that it saves."""
    state = models.tensors(hf)
    inner = ["attn.q_proj.weight", "attn.v_proj.weight", "attn.k_proj.weight", "attn.out_proj.weight"]
    inner += [f"{module}.{param}" for module in ("mlp.fc_in", "mlp.fc_out", "ln_1") for param in ("bias", "weight")]
    names = [f"transformer.h.{layer}.{name}" for layer in (0, 1, 10, *range(2, 10)) for name in inner]
    names += ["lm_head.bias", "lm_head.weight", "transformer.ln_f.bias", "transformer.ln_f.weight"]
    split = {"transformer.wte.weight": state["transformer.wte.weight"]}
    for name in names:
        old = name.replace("attn.", "attn.attention.").replace("fc_in", "c_fc").replace("fc_out", "c_proj")
        split[old] = state[name].t().contiguous().t()
    for layer in range(11):
        split[f"transformer.h.{layer}.attn.attention.bias"] = torch.ones(1, 1, 20, 20).tril()
        split[f"transformer.h.{layer}.attn.attention.masked_bias"] = torch.tensor(-1e9)
    return split


@pytest.fixture
def split(hf, tmp_path):
    (folder := tmp_path / "split").mkdir()
    state = split_state(hf)
    for number, tensor in enumerate(reversed(state.values())):
        torch.save(tensor, folder / f"b{number}.pt")
    torch.save({name: f"gpt-j-hf/b{number}.pt" for number, name in enumerate(reversed(state))}, folder / "m.pt")
    return folder


def test_split_files_are_written(hf, tmp_path):
    reshard.convert(hf, tmp_path, to="gptj-split")
    index, expected = torch.load(tmp_path / "m.pt", weights_only=True), split_state(hf)
    assert index == {name: f"b{number}.pt" for number, name in enumerate(expected)}
    models.assert_same({name: torch.load(tmp_path / file, weights_only=True) for name, file in index.items()}, expected)


def test_split_files_are_read_with_the_config_of_their_day(hf, split, tmp_path):
    neo = {"model_type": "gpt_neo", "jax": True, "rotary": True, "rotary_dim": 4, "num_heads": 6, "num_layers": 11}
    (split / "config.json").write_text(json.dumps(neo | {"hidden_size": 36, "max_position_embeddings": 20}))
    reshard.convert(split, tmp_path / "out")
    models.assert_same(models.tensors(tmp_path / "out"), models.tensors(hf))
    assert torch.equal(logits(tmp_path / "out"), logits(hf))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "b30.pt").unlink(), "b30.pt is missing"),
        (lambda f: (f / "m.pt").unlink(), "m.pt is missing"),
        (lambda f: torch.save({"a": "../b0.pt"}, f / "m.pt"), "leads outside"),
        (lambda f: torch.save({"a": str(f / "b0.pt")}, f / "m.pt"), "leads outside"),
        (lambda f: torch.save(["b0.pt"], f / "m.pt"), "does not map"),
        (lambda f: torch.save({"a": 1}, f / "b30.pt"), "b30.pt holds dict where"),
        (lambda f: torch.save(torch.ones(5), f / "b30.pt"), "other shapes"),
    ],
)
def test_damaged_split_files_are_refused(hf, split, tmp_path, damage, message):
    damage(split)
    with pytest.raises(InputError, match=message):
        reshard.convert(split, tmp_path / "out", config=hf)
