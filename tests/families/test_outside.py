"""Families from other packages. The example is taken from the docs, and really installed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import reshard
from tests.support import models

DOCS = (Path(__file__).parents[2] / "docs/families.md").read_text()


def block(language):
    return re.search(f"```{language}\n(.*?)```", DOCS, re.DOTALL)[1]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starcoder2")
    models.build("starcoder2", models.DECODER).save_pretrained(folder)
    return folder


def test_the_example_is_installed_and_runs_on_ray(source, tmp_path, cli, monkeypatch):
    package, site = tmp_path / "package", tmp_path / "site"
    package.mkdir()
    (package / "starcoder2_family.py").write_text(block("python"))
    (package / "pyproject.toml").write_text(block("toml"))
    install = ["install", "--quiet", "--no-index", "--no-build-isolation", "--target", site, package]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    with pytest.raises(reshard.InputError, match="'starcoder2' is not a known family"):
        reshard.convert(source, tmp_path / "ranks", tp=2)

    path = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    arguments = ("convert", source, tmp_path / "ranks", "--tp", 2, "--ray", "local", "--workers", 1, "--json")
    report = json.loads(cli(*arguments, env=os.environ | {"PYTHONPATH": path}).stdout)
    assert (report["family"], report["executor"]) == ("starcoder2", "ray")
    for t, file in enumerate(sorted((tmp_path / "ranks").glob("*.safetensors"))):
        expected = models.tensors(source)
        for name, tensor in expected.items():
            if re.search(r"[qkv]_proj|c_fc|embed_tokens|[oc]_proj\.weight", name):
                expected[name] = tensor.chunk(2, int(bool(re.search("[oc]_proj", name))))[t]
        models.assert_same(load_file(file), expected)

    monkeypatch.syspath_prepend(site)
    reshard.convert(tmp_path / "ranks", tmp_path / "merged")
    assert torch.equal(models.logits(tmp_path / "merged"), models.logits(source))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("from reshard.families.schema", "from nowhere", "cannot be loaded from .*ModuleNotFoundError"),
        ("STARCODER2 = Family(", "STARCODER2 = lambda: Family(", "must name a Family"),
        ('("ffn", "hidden")', '("inner", "hidden")', "lack 'inner', an axis of .*c_fc"),
        ('"mlp.down"', '"mlp.up"', "have the same role"),
        ("        EMBEDDING,\n", "", "no row with the role 'embed'"),
    ],
)
def test_a_broken_family_is_named_and_harms_no_other(tiny, source, tmp_path, monkeypatch, old, new, message):
    module = tmp_path.name
    (tmp_path / f"{module}.py").write_text(block("python").replace(old, new))
    (info := tmp_path / "broken-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[reshard.families]\nstarcoder2 = {module}:STARCODER2\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(reshard.InputError, match=message):
        reshard.inspect(source)
    assert reshard.inspect(tiny()).family == "llama"
