# The real Megatron loads our checkpoints and saves its own, on the CPU. It takes minutes, so CI does not run this.
.PHONY: test-megatron

# 0.19 declares Python 3.12 and imports triton, but needs neither here. Only its wheel has Megatron-LM's own code.
.tools/megatron/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0
	$(@D)/bin/pip install --quiet torch==2.13.0 megatron-core==0.16.1 safetensors PyYAML omegaconf psutil einops
	$(@D)/bin/pip install --quiet --no-deps --ignore-requires-python --upgrade --target $(@D)/0.19 \
		megatron-core==0.19.2 triton==3.9.0
	touch $@

test-megatron: $(BIN)/reshard .tools/megatron/installed
	$(BIN)/python -m pytest -m peers tests/peers/test_megatron.py
