PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: run test test-deploy lint

run: $(INSTALLED)
	$(BIN)/tilewire serve

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 $(PYTEST_FLAGS)

# Needs the programs that .ci/install installs.
test-deploy: $(INSTALLED)
	$(BIN)/pip install -q -e '.[test-deploy]'
	$(BIN)/pytest -q -n 2 --dist loadfile tests/deploy $(PYTEST_FLAGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(INSTALLED): pyproject.toml .python-version $(wildcard kernels/csrc/*)
	$(PYTHON) -m venv .venv
ifneq ($(wildcard /dev/kfd),)
	$(BIN)/pip install -q torch --index-url https://download.pytorch.org/whl/rocm7.14
endif
	$(BIN)/pip install -q -e '.[test,lint]'
	touch $@
