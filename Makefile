# Every target works from a fresh clone, without root. All that is installed goes into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
BOOTSTRAP = $(PYTHON) scripts/bootstrap.py
# Tests of one file share kernels and clusters, so a worker takes whole files.
TEST_OPTIONS = -n 2 --dist loadfile -m "not torch and not analysis"

.PHONY: help demo test lint check-gpu check-package test-oldest clean

help:
	@echo "make demo           run matrix products through each policy (ARGS='--trace run.html')"
	@echo "make test           run the tests (ARGS='-k discovery')"
	@echo "make lint           check style, types and import rules"
	@echo "make check-gpu      test and measure on this machine's GPU, and write gpu-report.json"
	@echo "make check-package  build the sdist and the wheel, install them elsewhere, and run the demo there"
	@echo "make test-oldest    run the tests on the oldest dependencies that pyproject.toml allows"
	@echo "make clean          remove the virtual environments and build products"

demo:
	@$(BOOTSTRAP) $(VENV)
	$(BIN)/dselect demo $(ARGS)

test:
	@$(BOOTSTRAP) $(VENV) --extra test
	$(BIN)/pytest $(TEST_OPTIONS) $(ARGS)

lint:
	@$(BOOTSTRAP) $(VENV) --extra lint --no-driver
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/check_cycles.py

check-gpu:
	@$(BOOTSTRAP) $(VENV) --extra test --no-driver
	$(BIN)/python benchmarks/check_gpu.py $(ARGS)

check-package:
	@$(BOOTSTRAP) $(VENV) --extra lint --no-driver
	$(BIN)/python scripts/check_package.py

test-oldest:
	@$(BOOTSTRAP) $(VENV)-oldest --extra test --oldest
	$(VENV)-oldest/bin/pytest $(TEST_OPTIONS) $(ARGS)

clean:
	rm -rf .venv .venv-* build dist *.egg-info .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
