# Every target but gpu-check installs what it needs: into .venv, or for other versions under build/.
PYTHON ?= python3
TORCH ?= torch==2.13.0
RESULTS ?= benchmarks/results
WHEEL_ARCHS ?= 7.5 8.0 9.0 10.0 12.0+PTX
WHEEL_TORCHES ?= torch==2.10.0 torch
OLDEST_PYTHON ?= 3.10

BIN := $(CURDIR)/.venv/bin
TOOLS := $(CURDIR)/build/tools/bin
UV := $(TOOLS)/uv --quiet
NATIVE := $(shell find csrc cmake -type f) $(wildcard build_tools/*.py) cibext/_nvidia.py CMakeLists.txt setup.py
WORKERS ?= -n auto --maxprocesses 8 --dist loadfile

# One thread per worker: OpenMP teams that share cores spend their time waiting for each other.
pytest = PATH="$(1):$$PATH" OMP_NUM_THREADS=1 $(1)/pytest -q -rsfE

.PHONY: demo wheel test test-slow test-stacks test-llamafactory test-swift test-oldest test-wheel test-arm
.PHONY: lint docs bench bench-critics bench-dvqa bench-demo study resume-check gpu-check clean

# The demo alone needs no development tools, and only the kernels that this machine runs.
demo: $(if $(wildcard .venv/.built),.venv/.built,.venv/.demo)
	$(BIN)/cibext demo

# From an sdist, so that nothing of an earlier build gets in. The wheel uses torch's OpenMP: a second copy would start
# a second pool of threads.
wheel: build/tools/.built
	rm -rf build/wheel dist/cibext-*.whl
	CIBEXT_CUDA=1 CIBEXT_NATIVE=0 CUDA_VISIBLE_DEVICES= TORCH_CUDA_ARCH_LIST="$(WHEEL_ARCHS)" \
		$(TOOLS)/python -m build --outdir build/wheel
	PATH="$(TOOLS):$$PATH" auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl
	@ls -lh dist/*.whl

test: .venv/.built
	$(call pytest,$(BIN)) $(WORKERS) -m "not slow"

test-slow: .venv/.built
	$(call pytest,$(BIN)) $(WORKERS) -m slow

test-stacks: .venv/.built
	$(BIN)/pip install --quiet deepspeed liger-kernel lightning
	$(call pytest,$(BIN)) python_tests/stacks

# These two need older libraries than .venv has. They run on the kernels that were built for .venv.
test-llamafactory test-swift: test-%: .venv/.built build/tools/.built
	$(UV) venv --clear --python $(BIN)/python build/$*
	$(UV) pip install --python build/$* --requirements pyproject.toml $(subst swift,ms-swift,$*) pytest
	$(call pytest,$(CURDIR)/build/$*/bin) python_tests/stacks/test_$*.py

# $(call oldest,LISTS) pins each lower bound in those lists of pyproject.toml.
oldest = sed -nE '/^($(1)) = \[/,/\]$$/p' pyproject.toml | grep -oE '[a-z0-9_-]+>=[0-9.]+' | $(UV) pip compile \
	--python build/oldest --no-deps --resolution lowest-direct - --output-file build/oldest/pins.txt --upgrade
# First the core on its own bounds, then the toolkit on its higher ones.
test-oldest: build/tools/.built
	$(UV) venv --clear --python $(OLDEST_PYTHON) build/oldest
	$(call oldest,requires|dependencies|dev)
	$(UV) pip install --python build/oldest -r build/oldest/pins.txt -r pyproject.toml \
		peft==0.18.1 bitsandbytes matplotlib ninja pytest pytest-benchmark pytest-xdist torchvision
	PATH="$(CURDIR)/build/oldest/bin:$$PATH" CIBEXT_CUDA=0 CIBEXT_NATIVE=1 \
		$(UV) pip install --python build/oldest --no-build-isolation --no-deps --editable .
	$(call pytest,$(CURDIR)/build/oldest/bin) $(WORKERS) -m "not slow" --ignore python_tests/vqa
	$(call oldest,dependencies|vqa)
	$(UV) pip install --python build/oldest -r build/oldest/pins.txt -r pyproject.toml --extra vqa
	$(call pytest,$(CURDIR)/build/oldest/bin) $(WORKERS) -m "not slow" python_tests/vqa

test-wheel: build/tools/.built
	bash build_tools/check_wheel.sh $(TOOLS) dist/cibext-*.whl $(WHEEL_TORCHES)

# Needs aarch64-linux-gnu-g++ and qemu-aarch64: on Debian or Ubuntu, g++-aarch64-linux-gnu and qemu-user.
test-arm: export PATH := $(BIN):$(PATH)
test-arm: .venv/.built
	cmake -S . -B build/arm/server -G Ninja -DCIBEXT_ARM_TEST=server -DCIBEXT_WERROR=ON \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake -S . -B build/arm/client -G Ninja -DCIBEXT_ARM_TEST=client -DPython_EXECUTABLE=$(BIN)/python
	cmake --build build/arm/server $(if $(MAX_JOBS),--parallel $(MAX_JOBS))
	cmake --build build/arm/client $(if $(MAX_JOBS),--parallel $(MAX_JOBS))
	OMP_NUM_THREADS=1 python -m pytest -q -p python_tests.arm --arm-build=build/arm python_tests/ops -m kernel

lint: .venv/.built
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	find csrc python_tests -regex '.*\.\(cpp\|h\|cu\|cuh\)' | xargs $(BIN)/clang-format --dry-run --Werror

docs: .venv/.built
	$(BIN)/mkdocs build --strict

bench: .venv/.built
	$(BIN)/python -m pytest -q benchmarks --results "$(RESULTS)"
	$(BIN)/python -m benchmarks.report $(if $(filter benchmarks/results,$(RESULTS)),,"$(RESULTS)")

bench-critics: .venv/.built
	$(BIN)/python -m benchmarks.critics "$(RESULTS)"

bench-dvqa: .venv/.built
	$(BIN)/python -m benchmarks.dvqa "$(RESULTS)"

bench-demo: .venv/.built
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.demo build/demo.json

# The study of CIB in docs/evidence.md. It takes hours.
study: .venv/.built
	$(BIN)/python examples/study_cib.py --data "$(DATA)" --output build/study

resume-check: .venv/.built
	$(BIN)/python -m benchmarks.resume "$(DATA)"

gpu-check:
	PYTHON="$(PYTHON)" bash benchmarks/gpu_check.sh "$(RESULTS)"

clean:
	rm -rf .venv build dist cibext.egg-info cibext/_C.*.so

# $(call install,EXTRA,BUILD VARIABLES,PIP FLAGS)
define install
	@echo "Installing into .venv and compiling the kernels."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(3) "$(TORCH)"
	$(2) $(BIN)/pip install --quiet $(3) --editable ".[$(1)]"
	@$(BIN)/python -c 'import cibext; print("Built:", cibext.build_info())'
	@touch $@
endef

build/tools/.built:
	$(PYTHON) -m venv build/tools
	$(TOOLS)/pip install --quiet "auditwheel>=6.4" build patchelf uv
	@touch $@

.venv/.demo: pyproject.toml $(NATIVE)
	$(call install,vqa,CIBEXT_NATIVE=1,--no-compile)

.venv/.built: pyproject.toml $(NATIVE)
	$(call install,dev)
