# The real vLLM loads our files, on the CPU. It takes gigabytes and minutes, so CI does not run it.
.PHONY: test-vllm

VLLM_FOR_GPUS := torch|triton|nvidia|flashinfer|PyNvVideoCodec|tilelang|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming|xgrammar

.tools/vllm-%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0
	$(@D)/bin/pip install --quiet --no-deps vllm==$*.0 xgrammar
	sed -n 's/^Requires-Dist: //p' $(@D)/lib/*/site-packages/vllm-*.dist-info/METADATA \
		| grep -viE '^($(VLLM_FOR_GPUS))|extra ==' > $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet --no-warn-conflicts torch==2.13.0 --requirement $(@D)/requirements.txt
	touch $@

test-vllm: $(BIN)/reshard .tools/vllm-0.36/installed .tools/vllm-0.30/installed
	$(BIN)/python -m pytest -m peers tests/peers/test_vllm.py
