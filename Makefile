# Every target does its own set-up. docs/architecture.md says what each one checks.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(PATH):$(BIN)
PIP := -m pip install --quiet
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses=8 $(PYTEST_FLAGS)
NATIVE := setup.py CMakeLists.txt $(shell find csrc -type f)
CXX_FILES = $(shell find csrc tests bench -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# The tests that run on every backend, and those without their slowest parts.
SUITE := $(patsubst %,tests/test_%.py,known_faults errors stored_forms xtr accuracy layouts search \
	memory torch gpu)
SMALL := -k "not test_large and not two_to_the_31 and not 65535"
SMALL_SUITE := $(SUITE) tests/test_cpu_codecs.py tests/test_shortlist.py $(SMALL)

.PHONY: demo test test-suite test-triton test-compiled test-sanitizers test-arm test-clang test-cross \
	test-windows test-full test-hosts test-packaging test-gpu gpu-wheels bench lint fields format

demo: .venv/built
	$(BIN)/python bench/demo.py

test: test-suite test-triton

test-suite: .venv/built .venv/extras
	$(PYTEST) -k "not triton"

# The oldest supported Triton and the newest. They are slow, so they share the tests out.
with_triton = PYTHONPATH=$(CURDIR)/.venv/triton-$(1) $(PYTEST)
test-triton: .venv/built .venv/extras .venv/triton-3.6.0 .venv/triton-3.9.0
	$(call with_triton,3.6.0) -k triton $(SUITE) tests/test_triton_launches.py
	$(call with_triton,3.9.0) -k triton $(filter-out $(SUITE),$(wildcard tests/test_*.py))

# The older Tritons compile the kernels. ttsem, which reads only 3.8's IR, runs those for sm_90 on the CPU.
COMPILED_TESTS ?= $(patsubst %,tests/test_%.py,compiled real_input triton_backward) \
	$(patsubst %,tests/test_accuracy.py::test_%,pairings dtypes_with_cosines documents_past_one_tile)
test-compiled: .venv/built .venv/extras .venv/triton-3.6.0 .venv/triton-3.8.0 .venv/ttsem-0.1.0
	$(call with_triton,3.6.0) tests/test_triton_compiles.py
	$(call with_triton,3.8.0) tests/test_triton_compiles.py tests/test_triton_launches.py
	TRITON_INTERPRET=0 PYTHONPATH=$(CURDIR)/.venv/triton-3.8.0:$(CURDIR)/.venv/ttsem-0.1.0 \
		$(PYTEST) --backends=compiled $(COMPILED_TESTS)

test-sanitizers: .venv/built .venv/extras
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(PYTEST) --capture=sys --backends=cuda,cpu-avx512_bf16,cpu-avx2,cpu-neon $(SMALL_SUITE)

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: .venv/built .venv/extras
	$(PYTEST) --backends=neon $(SMALL_SUITE)

# Needs clang++. It builds as a user's pip would, and tests that build.
CLANG_TESTS := $(patsubst %,tests/test_%.py,accuracy known_faults stored_forms cpu_codecs shortlist)
test-clang: .venv/built .venv/extras
	CXX=clang++ CUDACXX=none $(BIN)/python $(PIP) --no-deps --no-build-isolation --upgrade --target build/clang .
	PYTHONPATH=$(CURDIR)/build/clang $(PYTEST) --backends=cpu $(CLANG_TESTS) $(SMALL)

test-cross: .venv/extras .venv/ziglang
	tests/systems/cross.sh $(BIN)/python

# Needs Debian's wine and wine64, and micromamba.
WINDOWS_TESTS := $(patsubst %,tests/test_%.py,known_faults layouts stored_forms errors cpu_runtime \
	repeats corpus corpus_model storage search shortlist approximate)
test-windows: .venv/extras .venv/ziglang
	tests/systems/wine.sh $(BIN)/python $(WINDOWS_TESTS) -k "not reference and not cuda and not triton"

test-full:
	$(MAKE) test test-compiled test-sanitizers test-arm test-clang test-cross test-windows test-hosts \
		test-packaging PYTEST_FLAGS=--full

# PyLate pins torch 2.11 and sentence-transformers 5.3, so this is also the oldest torch's run.
test-hosts: .venv-hosts/built
	.venv-hosts/bin/pytest -q -n auto --maxprocesses=8 -k "not triton and not cuda and not install"

test-packaging: .venv/built .venv/extras .venv-hosts/built
	tests/packaging.sh

# For a GPU machine that has torch, Triton, pytest and the build tools, and perhaps no network.
# Each step also runs on its own: see docs/gpu.md. One that fails does not stop the others.
GPU_STEPS := $(addprefix gpu-,check bench tune search triton-values triton-forms triton-tiles triton-random cuda auto sanitizer)
RESULTS ?= bench/results
.PHONY: $(GPU_STEPS)
test-gpu:
	$(MAKE) --keep-going --jobs=1 $(GPU_STEPS)

$(GPU_STEPS): gpu-%: build/gpu/built
	PYTHON=$(PYTHON) RESULTS=$(RESULTS) tests/gpu_step.sh $*

# Peers are used if they are installed, or if `make gpu-wheels` has put them in .whl.
build/gpu/built: pyproject.toml $(NATIVE) $(shell find python triton_kernels -name '*.py')
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'no GPU was found'"
	$(PYTHON) $(PIP) --no-index --no-deps --no-build-isolation --upgrade --target build/gpu . $(wildcard .whl/*.whl)
	touch $@

gpu-wheels:
	$(PYTHON) -m pip download --no-deps -d .whl late-interaction-kernels flash-maxsim

bench: .venv/built .venv/extras
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python bench/run.py

# Approximate search beside its peers, which need torch 2.11. FOLDER is in BEIR's layout.
.PHONY: bench-approximate
bench-approximate: .venv/built .venv/extras .venv-peers/built
	$(BIN)/python bench/approximate.py embed $(FOLDER)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE .venv-peers/bin/python bench/approximate.py peers $(FOLDER)

.venv-peers/built: pyproject.toml $(NATIVE) $(shell find python -name '*.py') | .venv-peers/bin/python
	.venv-peers/bin/python $(PIP) --no-compile torch==2.11.0 fast-plaid==1.7.0.2110 xtr-warp-rs==2.1.0.2110 matplotlib ir-measures .
	touch $@

lint: .venv/built .venv/extras
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	rm -rf build/typed && mkdir -p build/typed && cp -r python/lateops build/typed && cp -r triton_kernels build/typed/lateops
	MYPYPATH=build/typed:examples $(BIN)/mypy build/typed/lateops bench examples setup.py csrc/write_fields.py

fields: .venv/built
	$(BIN)/python csrc/write_fields.py > csrc/fields.h

format: .venv/extras
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(CXX_FILES)

.venv/bin/python .venv-hosts/bin/python .venv-peers/bin/python:
	$(PYTHON) -m venv $(@:%/bin/python=%)
	$@ $(PIP) "pip>=25.1"

.venv/built: pyproject.toml $(NATIVE) | .venv/bin/python
	$(BIN)/python $(PIP) --no-compile -e .
	touch $@

.venv/ziglang: pyproject.toml | .venv/bin/python
	$(BIN)/python $(PIP) --no-compile --group cross
	touch $@

.venv/extras: pyproject.toml | .venv/bin/python
	$(BIN)/python $(PIP) --no-compile --group test --group formats --group lint --group examples --group bench
	touch $@

# Triton 3.6's interpreter needs NumPy below 2.4.
.venv/triton-%: | .venv/bin/python
	$(BIN)/python $(PIP) --no-compile --no-deps --target $@ triton==$* "numpy<2.4"

.venv/ttsem-%: | .venv/bin/python
	$(BIN)/python $(PIP) --no-compile --no-deps --target $@ ttsem==$*

.venv-hosts/built: pyproject.toml $(NATIVE) $(shell find python triton_kernels -name '*.py') | .venv-hosts/bin/python
	.venv-hosts/bin/python $(PIP) --no-compile torch==2.11.0 "numpy<2.4" pylate==1.6.0 colpali-engine --group test .
	touch $@
