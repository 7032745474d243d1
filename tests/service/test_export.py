import os
import shutil
import time

import pytest

import reshard
from reshard.errors import InputError, StaleError


@pytest.fixture
def run(tiny, tmp_path):
    def save(name):
        return shutil.copytree(tiny(), tmp_path / "run" / name, copy_function=shutil.copy)

    save.path = tmp_path / "run"
    return save


def listing(root):
    return sorted(path.name for path in root.iterdir()), (root / "LATEST").read_text().strip()


@pytest.mark.parametrize(
    "name", ["checkpoint-{}", "step-{}", "step_{}", "global_step_{}", "global_step{}", "iter_{:07}", "{}"]
)
def test_the_newest_step_by_number(run, tmp_path, name):
    for step in (9, 10):
        run(name.format(step))
    run("final")
    assert reshard.export(run.path, tmp_path / "root").step == 10
    assert listing(tmp_path / "root") == (["LATEST", "step-10"], "step-10")


def test_unfinished_steps_are_skipped_with_the_reason(run, tmp_path):
    (run("step-1") / "trainer_state.json").write_text("{}")
    run("step-2")
    os.truncate(run("step-3") / "model.safetensors", 9000)
    (run("step-4") / "config.json").unlink()
    (run.path / "step-5").mkdir()
    report = reshard.export(run.path, tmp_path / "root")
    assert report.step == 1 and list(report.skipped) == ["step-5", "step-4", "step-3", "step-2"]
    assert "cut short" in report.skipped["step-3"] and "trainer_state.json" in report.skipped["step-2"]
    assert reshard.export(run.path, tmp_path / "root").status == "unchanged"
    shutil.rmtree(run.path / "step-1")
    shutil.rmtree(run.path / "step-2")
    (run.path / "step-4/model.safetensors").unlink()
    with pytest.raises(InputError, match="no complete step"):
        reshard.export(run.path, tmp_path / "root")
    assert listing(tmp_path / "root")[1] == "step-1"


def test_keep_deletes_only_its_own_exports(run, tiny, tmp_path):
    root = tmp_path / "root"
    reshard.convert(tiny(), root / "step-2")
    for step in (1, 3, 4, 5):
        run(f"step-{step}")
        report = reshard.export(run.path, root, keep=2)
        if step == 3:
            (root / "step-3/notes.txt").write_text("mine")
    assert report.pruned == [str(root / "step-3")]
    assert listing(root) == (["LATEST", "step-2", "step-3", "step-4", "step-5"], "step-5")
    assert os.listdir(root / "step-3") == ["notes.txt"] and reshard.verify(root / "step-2").ok


def test_a_rolled_back_run_needs_overwrite(run, tmp_path):
    root = tmp_path / "root"
    for step in (1, 2, 3):
        run(f"step-{step}")
        reshard.export(run.path, root)
    shutil.rmtree(run.path / "step-3")
    with pytest.raises(InputError, match="LATEST is at step 3, ahead of"):
        reshard.export(run.path, root)
    reshard.export(run.path, root, overwrite=True, keep=2)
    assert listing(root) == (["LATEST", "step-1", "step-2", "step-3"], "step-2")
    run("step-3")
    with pytest.raises(InputError, match=r"rolled back.*other source bytes"):
        reshard.export(run.path, root)
    assert listing(root)[1] == "step-2"
    assert reshard.export(run.path, root, overwrite=True).status == "done" and listing(root)[1] == "step-3"
    with pytest.raises(InputError, match=r"rolled back.*another job"):
        reshard.export(run.path, root, dtype="bf16")


def test_a_stale_run_is_exported_and_raises_the_alarm(run, tmp_path, cli):
    for path in run("step-1").iterdir():
        os.utime(path, (time.time() - 40 * 3600,) * 2)
    with pytest.raises(StaleError, match=r"40\.0 h old"):
        reshard.export(run.path, tmp_path / "root", max_age="36h")
    assert listing(tmp_path / "root")[1] == "step-1"
    cli("export", run.path, tmp_path / "root", "--max-age", "36h", status=3)
    cli("export", run.path, tmp_path / "root", "--max-age", "2d")


def test_no_latest_moves_until_every_output_is_complete(run, tmp_path):
    from tests.support import models

    state = models.tensors(folder := run("step-1"))
    state["model.norm.weight"][0] = 1e6
    models.write(folder, state)
    outputs = f"[{{destination: {tmp_path}/a}}, {{destination: {tmp_path}/b, dtype: fp16}}]"
    (tmp_path / "job.yaml").write_text(f"source: {run.path}\nexport:\noutputs: {outputs}\n")
    with pytest.raises(reshard.ValuesError):
        reshard.run(tmp_path / "job.yaml")
    assert os.listdir(tmp_path / "a") == ["step-1"] and not (tmp_path / "b/LATEST").exists()
