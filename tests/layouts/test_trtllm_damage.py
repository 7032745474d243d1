"""Whatever a TensorRT-LLM config holds, planning ends in a plan or in an InputError."""

import json
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reshard
from tests.support import seq2seq

JUNK = st.sampled_from([None, True, 0, -1, 1, 3, 10**9, 10**30, 0.5, "", "x", "%", [], [2], {}, {"type": [1]}])


@pytest.fixture(scope="module", params=["mixtral", "t5", "bart", "bin"])
def written(request, tiny, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("damaged"), request.param
    source = tiny(kind) if kind == "mixtral" else seq2seq.save(folder / "hf", kind.replace("bin", "t5"))
    reshard.convert(source, folder / "native", to="trtllm-bin" if kind == "bin" else "trtllm", tp=2)
    return folder / "native"


def damaged(file, data):
    if file.suffix == ".ini":
        key = data.draw(st.sampled_from(re.findall(r"(?m)^\w+", file.read_text())))
        return re.sub(rf"(?m)^{key} = .*", f"{key} = {data.draw(JUNK)}", file.read_text())
    config = json.loads(file.read_text())
    section = data.draw(st.sampled_from([config, *(value for value in config.values() if isinstance(value, dict))]))
    section[data.draw(st.sampled_from(sorted(section)))] = data.draw(JUNK)
    return json.dumps(config)


@settings(max_examples=30)
@given(data=st.data())
def test_damaged_configs(written, data):
    file = data.draw(st.sampled_from(sorted(written.rglob("config.*"))))
    original = file.read_text()
    file.write_text(damaged(file, data))
    try:
        with suppress(reshard.InputError):
            reshard.convert(written, written.parent / "out", to="trtllm", dry_run=True)
    finally:
        file.write_text(original)
