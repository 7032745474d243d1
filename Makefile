PYTHON ?= python3
BIN := .venv/bin
MODEL := hf://HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test lint bench minio

$(BIN)/reshard: pyproject.toml constraints-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints-dev.txt torch --editable '.[dev]'
	touch $@

# The test servers pin other versions of botocore than s3fs does, so they get an environment of their own.
.tools/servers/bin/moto_server:
	$(PYTHON) -m venv .tools/servers
	.tools/servers/bin/pip install --quiet 'moto[server]' gcp-storage-emulator

.tools/minio/bin/minio:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/minio --channel conda-forge minio-server

minio: .tools/minio/bin/minio

demo: $(BIN)/reshard
	$(BIN)/reshard convert $(MODEL) out/tp3 --tp 3 --pp 2 --ray local --overwrite
	$(BIN)/reshard convert out/tp3 out/merged --ray local --overwrite
	$(BIN)/reshard diff $(MODEL) out/merged

test: $(BIN)/reshard .tools/servers/bin/moto_server
	$(BIN)/python tests/support/download.py
	$(BIN)/python -m compileall -q reshard
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(TESTS)

lint: $(BIN)/reshard
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(BIN)/reshard minio
	$(BIN)/python -m benchmarks $(SUITES)

# Targets that run other projects' real tools.
-include tests/peers/*.mk
