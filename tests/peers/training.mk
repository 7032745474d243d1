# The real PyTorch and DeepSpeed save checkpoints on 4 CPU ranks, which we read; and `dcp.load` loads ours.
.PHONY: test-fsdp test-deepspeed

.tools/deepspeed/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints-dev.txt torch
	DS_BUILD_OPS=0 $(@D)/bin/pip install --quiet --constraint constraints-dev.txt deepspeed==0.20.4 transformers
	touch $@

test-fsdp: $(BIN)/reshard
	$(BIN)/python -m pytest -m peers tests/peers/test_training.py -k fsdp

test-deepspeed: $(BIN)/reshard .tools/deepspeed/installed
	$(BIN)/python -m pytest -m peers tests/peers/test_training.py -k deepspeed

# The training suite saves its ZeRO checkpoints with DeepSpeed, and times its zero_to_fp32.py.
bench: .tools/deepspeed/installed
