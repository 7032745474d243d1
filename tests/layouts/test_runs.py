"""Pointing at the folder that people have, and exporting a run's newest complete step."""

import shutil

import pytest

import reshard
from reshard.errors import InputError
from tests.support import models
from tests.support.outside import sample
from tests.support.servers import s3_client

VERL, ZERO, DCP = "verl-fsdp2-4-ranks", "zero2-bf16-3-ranks", "dcp-fsdp2-4-ranks"


def copied(source, destination):
    return shutil.copytree(source, destination, copy_function=shutil.copyfile, dirs_exist_ok=True)


@pytest.mark.parametrize(("name", "home"), [(VERL, "global_step_2/actor/huggingface"), (ZERO, "")])
def test_whole_weights_beside_a_trainers_state_are_taken(name, home, tmp_path):
    run = copied(sample(name) / "native", tmp_path / "run")
    rounded = {key: tensor.bfloat16() for key, tensor in models.tensors(sample(name) / "hf").items()}
    models.write(run / home, rounded, models.config_of(sample(name) / "hf"))
    report = reshard.convert(run, tmp_path / "whole")
    models.assert_same(models.tensors(tmp_path / "whole"), rounded)
    assert any("took the hf one" in note for note in report.notes)
    assert not [path for path in models.contents(tmp_path / "whole") if path.endswith((".pt", "latest"))]
    reshard.convert(run, tmp_path / "state", from_="dtensor" if name == VERL else "zero")
    models.assert_same(models.tensors(tmp_path / "state"), models.tensors(sample(name) / "hf"))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(("name", "folder"), [(ZERO, "global_step2"), (DCP, "pytorch_model_fsdp_0")])
def test_a_transformers_checkpoint_gives_its_config(name, folder, inside, tmp_path):
    checkpoint = tmp_path / "checkpoint-2"
    copied(sample(name) / "native", checkpoint / folder if name == DCP else checkpoint)
    shutil.copy(sample(name) / "hf/config.json", checkpoint)
    (checkpoint / "trainer_state.json").write_text("{}")
    assert reshard.convert(checkpoint / folder if inside else checkpoint, tmp_path / "out").family == "llama"
    assert sorted(models.contents(tmp_path / "out")) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("text", ["global_step9\n", "../elsewhere", ""])
def test_a_stale_tracker_is_named_unless_there_are_weights_beside_it(text, tmp_path):
    (tmp_path / "latest").write_text(text)
    with pytest.raises(InputError, match=f"latest names '{text.strip()}', which is missing"):
        reshard.inspect(tmp_path)
    reshard.inspect(copied(sample(ZERO) / "hf", tmp_path))


@pytest.mark.parametrize(
    ("name", "step", "lost"),
    [
        (VERL, "global_step_{}", "actor/model_world_size_4_rank_1.pt"),
        (ZERO, "global_step{}", "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"),
        ("torchtitan-llama3", "step-{}", ".metadata"),
    ],
)
def test_export_passes_over_a_step_that_is_being_saved(name, step, lost, tmp_path):
    run = copied(sample(name) / "native", tmp_path / "run")
    (copied(run / step.format(2), run / step.format(10)) / lost).unlink()
    reshard.export(run, tmp_path / "out", config=sample(name) / "hf")
    models.assert_same(models.tensors(tmp_path / "out/step-2"), models.tensors(sample(name) / "hf"))


@pytest.mark.parametrize("name", [DCP, VERL, "zero3-bf16-3-ranks"])
def test_one_command_goes_from_bucket_to_bucket(name, s3, s3_endpoint, tmp_path):
    native, client, bucket = sample(name) / "native", s3_client(s3_endpoint), s3.url.removeprefix("s3://")
    for path, content in models.contents(native).items():
        client.put_object(Bucket=bucket, Key=f"run/{path}", Body=content)
    options = {"to": "vllm", "tp": 2 if name == DCP else 1, "config": sample(name) / "hf"}
    reshard.convert(s3 / "run", s3 / "served", src_option=s3.options, dst_option=s3.options, **options)
    reshard.convert(sample(name) / "hf", tmp_path, **options)
    for path in tmp_path.glob("*.safetensors"):
        assert client.get_object(Bucket=bucket, Key=f"served/{path.name}")["Body"].read() == path.read_bytes()
