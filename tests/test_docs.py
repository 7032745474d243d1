"""The manual's examples run, its links lead somewhere, and its tables agree with the code."""

import re
import shlex
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

import reshard
from reshard.cli import commands, flags, moe  # noqa: F401
from reshard.options import Options, keys_of
from reshard.service.yaml_files import parse_yaml
from reshard.transforms.upcycle.recipe import Recipe
from tests.support import layout_table
from tests.support.stand_ins import STAND_INS, local

ROOT = layout_table.README.parent
PAGES = {
    str(page.relative_to(ROOT)): page.read_text() for page in [layout_table.README, *sorted(ROOT.glob("docs/**/*.md"))]
}
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
COMMANDS = typer.main.get_command(flags.app).commands
# A command with one of these words needs a cluster or another project's files, so only its flags are checked.
NOT_RUN = {
    "submit",
    "hf://bigcode/starcoder2-3b",
    "hf://google/gemma-3-4b-it",
    "s3://runs/verl",
    "runs/deepspeed/checkpoint-500",
}


def blocks(*languages):
    for page, text in PAGES.items():
        for match in FENCE.finditer(text):
            if match[1] in languages:
                yield pytest.param(page, match[2], id=f"{page}:{text.count(chr(10), 0, match.start()) + 1}")


def commands_in(block):
    lines = re.findall(r"(?m)^(?:\$ )?reshard (\w.*)", block.replace("\\\n", " "))
    return [shlex.split(line, comments=True) for line in lines]


def provide(words):
    for word in words:
        if word in STAND_INS and not Path(local(word)).exists():
            STAND_INS[word](Path(local(word)))


def provide_job(text):
    keys = yaml.safe_load(text)
    provide([keys["source"], keys.get("config")])
    Path("job.yaml").write_text(text)


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("page", "block"), [b for b in blocks("sh", "console") if commands_in(b.values[1])])
def test_commands(page, block):
    for words in commands_in(block):
        COMMANDS[words[0]].make_context(words[0], words[1:])
        if NOT_RUN.intersection(words):
            continue
        provide(words[1:])
        if "job.yaml" in words:
            provide_job(next(text for language, text in FENCE.findall(PAGES[page]) if language == "yaml"))
        result = CliRunner().invoke(flags.app, [local(word) for word in words], catch_exceptions=False)
        assert result.exit_code == 0, f"reshard {shlex.join(words)}\n{result.output}"


@pytest.mark.parametrize(("page", "block"), list(blocks("yaml")))
def test_job_files_and_recipes(page, block):
    if "base_model" in block:
        parse_yaml(block, Recipe, page)
    else:
        provide_job(block)
        assert {output.status for output in reshard.run("job.yaml").outputs} == {"done"}


def test_the_readme_in_python():
    provide(["model"])
    names = {}
    exec(next(text for language, text in FENCE.findall(PAGES["README.md"]) if language == "python"), names)
    assert names["report"].status == "done" and names["state"]


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", FENCE.sub("", PAGES[page])):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in PAGES["README.md"]] == []


def test_every_command_and_option_is_in_the_reference():
    reference = PAGES["docs/commands.md"]
    assert [name for name in COMMANDS if f"| `{name}" not in reference] == []
    assert [key for key in keys_of(Options) if f"`--{key.replace('_', '-')}" not in reference] == []
    assert [name for name in dir(reshard) if name.endswith("Error") and name not in reference] == []


def test_the_table_of_layouts_is_current():
    assert layout_table.updated() == PAGES["README.md"], "run python -m tests.support.layout_table"
