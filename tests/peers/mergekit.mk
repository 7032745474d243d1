# mergekit-moe and reshard on the same configs, and transformers 4 on what reshard writes.
.PHONY: mergekit test-mergekit

.tools/mergekit/bin/mergekit-moe:
	$(PYTHON) -m venv .tools/mergekit
	.tools/mergekit/bin/pip install --quiet torch==2.13.0
	.tools/mergekit/bin/pip install --quiet mergekit==0.1.5

.tools/transformers4/transformers: | $(BIN)/reshard
	$(BIN)/pip install --quiet --no-warn-conflicts --target $(@D) transformers==4.57.6

mergekit: .tools/mergekit/bin/mergekit-moe

test-mergekit: $(BIN)/reshard mergekit .tools/transformers4/transformers
	$(BIN)/python -m pytest -m peers tests/peers/test_mergekit.py
