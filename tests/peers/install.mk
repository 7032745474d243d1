# The demo's job, from a wheel and from a git URL, each installed outside the checkout.
.PHONY: test-install

test-install: $(BIN)/reshard
	$(BIN)/python tests/support/download.py
	$(BIN)/python -m pytest -m peers tests/peers/test_install.py
