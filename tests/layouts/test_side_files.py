"""What travels beside the weights, and what must not."""

import hashlib
import json
import shutil

import pytest
import torch

import reshard
from reshard import InputError
from tests.support import models

LISTED = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("merges.txt", "spiece.model", "qwen.tiktoken", "tekken.json", "chat_template.jinja"),
    *("additional_chat_templates/tools.jinja", "preprocessor_config.json", "README.md", "LICENSE", "NOTICE.txt"),
]
UNLISTED = [
    ".env",
    ".hidden.model",
    "train.log",
    "optimizer.pt",
    "modeling.py",
    "model.gguf",
    "original/tokenizer.model",
]
OWN = {"config.json", "generation_config.json", "model.safetensors"}


@pytest.fixture
def source(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "in")


def add(folder, names, mark=""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(mark + name)
    return {name: (mark + name).encode() for name in names}


def side_files(folder):
    return {name: data for name, data in models.contents(folder).items() if name not in OWN}


def test_only_listed_files_travel(source, tmp_path):
    listed, _ = add(source, LISTED), add(source, UNLISTED)
    report = reshard.convert(source, tmp_path / "out")
    assert side_files(tmp_path / "out") == listed
    assert sorted(report.left_behind) == sorted(name.removesuffix("tokenizer.model") for name in UNLISTED)


def test_code_travels_with_an_auto_map_and_is_not_run(source, tmp_path):
    (source / "modeling.py").write_text("raise SystemExit")
    (source / "config.json").write_text(
        json.dumps(models.config_of(source) | {"auto_map": {"AutoModel": "modeling.M"}})
    )
    reshard.convert(source, tmp_path / "out")
    assert list(side_files(tmp_path / "out")) == ["modeling.py"]


@pytest.mark.parametrize(
    ("include", "expected"),
    [
        (["*.log"], ["train.log"]),
        (["original/*"], ["original/deep/notes.txt", "original/tokenizer.model"]),
        ([".env"], [".env"]),
        (["*"], ["model.gguf", "modeling.py", "optimizer.pt", "train.log"]),
    ],
)
def test_include(source, tmp_path, include, expected):
    add(source, [*UNLISTED, "original/deep/notes.txt", "original/.token", "runs/1.log"])
    reshard.convert(source, tmp_path / "out", include=include, dtype="bf16")
    assert list(side_files(tmp_path / "out")) == expected
    assert models.config_of(tmp_path / "out")["dtype"] == "bfloat16"


def test_include_reaches_a_source_that_is_also_the_config_folder(source, tmp_path):
    expected = add(source, ["train.log"])
    reshard.convert(source, tmp_path / "out", include=["*.log"], config=source)
    assert side_files(tmp_path / "out") == expected


@pytest.mark.parametrize("pattern", ["*.yaml", "../*", "model.safetensors"])
def test_an_include_that_matches_nothing(source, tmp_path, pattern):
    with pytest.raises(InputError, match="matches no side file"):
        reshard.convert(source, tmp_path / "out", include=[pattern])


def test_a_tokenizer_comes_whole_from_one_folder(tiny, source, tmp_path):
    other = shutil.copytree(tiny(), tmp_path / "other")
    theirs = add(other, ["tokenizer.json", "special_tokens_map.json"], "other ")
    add(other, ["README.md"])
    reshard.convert(source, tmp_path / "a", config=other)
    assert side_files(tmp_path / "a") == theirs
    ours = add(source, ["tokenizer.model"])
    reshard.convert(source, tmp_path / "b", config=other)
    assert side_files(tmp_path / "b") == ours


def test_links_out_of_the_folder(tiny, source, tmp_path):
    add(tmp_path / "private", ["notes", "merges.txt", "blobs/abc", "templates/a.jinja"])
    add(shutil.copytree(tiny(), tmp_path / "base"), ["tokenizer.json", "notes"])
    add(source, ["sub/v"])
    links = {
        "README.md": "private/notes",
        "merges.txt": "private/merges.txt",
        "vocab.txt": "private/blobs/abc",
        "additional_chat_templates": "private/templates",
        "LICENSE": "base/notes",
        "tokenizer.json": "base/tokenizer.json",
        "vocab.json": "in/sub/v",
    }
    for name, target in links.items():
        (source / name).symlink_to(tmp_path / target)
    report = reshard.convert(source, tmp_path / "out")
    assert side_files(tmp_path / "out") == {"tokenizer.json": b"tokenizer.json", "vocab.json": b"sub/v"}
    assert {"README.md", "merges.txt", "vocab.txt", "LICENSE"} <= set(report.left_behind)


def test_a_hub_cache_of_links(source, tmp_path):
    listed = add(source, LISTED)
    repo = tmp_path / "models--org--name"
    (repo / "blobs").mkdir(parents=True)
    for name, data in models.contents(source).items():
        blob, link = repo / "blobs" / hashlib.sha1(data).hexdigest(), repo / "snapshots/0123" / name
        blob.write_bytes(data)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to("../" * (2 + name.count("/")) + f"blobs/{blob.name}")
    reshard.convert(repo / "snapshots/0123", tmp_path / "out")
    assert side_files(tmp_path / "out") == listed
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))
    models.assert_same(models.tensors(tmp_path / "out"), models.tensors(source))


@pytest.mark.parametrize("model_type", ["llama", "unheard_of"])
def test_a_quantiser_s_own_file_travels_while_it_is_true(tiny, tmp_path, model_type):
    state, name = models.tensors(tiny()), "model.layers.0.mlp.up_proj.weight"
    state |= {name: state[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(0.5)}
    source = models.write(tmp_path / "in", state, models.config_of(tiny()) | {"model_type": model_type})
    described = add(source, ["hf_quant_config.json"])
    reshard.convert(source, tmp_path / "moved")
    assert side_files(tmp_path / "moved") == described
    report = reshard.convert(source, tmp_path / "plain", dtype="bf16")
    assert not side_files(tmp_path / "plain")
    assert any("hf_quant_config.json is left behind" in note for note in report.notes)
