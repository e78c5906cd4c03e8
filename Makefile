# Every target but gpu-check sets up its own environment in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
RESULTS ?= benchmarks/results

BIN := $(CURDIR)/.venv/bin
NATIVE := $(shell find csrc cmake -type f) CMakeLists.txt setup.py

.PHONY: demo test lint bench gpu-check clean

demo: .venv/.built
	$(BIN)/cibext demo

# One thread per worker: OpenMP teams that share cores spend their time waiting for each other.
test: .venv/.built
	PATH="$(BIN):$$PATH" OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile

lint: .venv/.built
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	find csrc python_tests -regex '.*\.\(cpp\|h\|cu\|cuh\)' | xargs $(BIN)/clang-format --dry-run --Werror

bench: .venv/.built
	$(BIN)/python -m pytest -q benchmarks --results "$(RESULTS)"
	$(BIN)/python -m benchmarks.report "$(RESULTS)"

gpu-check:
	PYTHON="$(PYTHON)" bash benchmarks/gpu_check.sh "$(RESULTS)"

clean:
	rm -rf .venv build dist cibext.egg-info cibext/_C.*.so

.venv/.built: pyproject.toml $(NATIVE)
	@echo "Installing into .venv and compiling the kernels; the first time, this takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	@$(BIN)/python -c 'import cibext; print("Built:", cibext.build_info())'
	@touch $@
