# Every target sets up .venv by itself, and rebuilds the kernels when their source has changed.

SHELL := bash
PYTHON ?= python3
RANKS ?= 4
JOBS ?= 2
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
KERNELS := CMakeLists.txt pyproject.toml cmake/modules.cmake fastdist/_core.pyx \
	$(shell find fastdist/_kernels -name '*.pyx' -o -name '*.pxi' -o -name '*.h')

.PHONY: train test test-slow lint bench sanitize torch frameworks bytecode clean

train: .venv/built
	$(BIN)/mpirun -n $(RANKS) $(BIN)/python train.py $(ARGS)

test: .venv/with-test bytecode
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile $(ARGS)

test-slow: .venv/with-test bytecode
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile -m "slow and not gpu" $(ARGS)

lint: .venv/with-lint .venv/with-test torch
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(filter %.pyx %.pxi, $(KERNELS)) bench/*.pyx
	$(BIN)/mypy

bench: .venv/with-bench torch
	$(BIN)/python -m bench $(ARGS)

sanitize: .venv/with-test
	.ci/sanitize $(ARGS)

# The tests start hundreds of Pythons, and with PYTHONDONTWRITEBYTECODE each would compile the package again.
bytecode: .venv/built
	@$(BIN)/python -m compileall -q fastdist bench tests

torch: .venv/with-torch

# timm's torchvision would tie the tests to one build of torch.
frameworks: torch .venv/with-frameworks
	$(BIN)/python -m pip install --quiet --constraint .ci/constraints.txt --no-deps timm

clean:
	rm -rf .venv build

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/built: $(KERNELS) | $(BIN)/python
	@echo "Installing into .venv, and compiling the kernels for each instruction set. This takes a minute or two, once."
	@set -o pipefail; $(BIN)/python -m pip install --verbose --editable ".[mpich,plot,tables,hdf5,images,onnx]" 2>&1 \
		| tee .venv/install.log | awk -F 'CMakeFiles/|[.]dir' '/Building C object/ { print "  " $$2; fflush() }' \
		|| { cat .venv/install.log; exit 1; }
	touch $@

# An extra's packages alone: asking pip for ".[extra]" would compile the kernels again.
.venv/with-%: .venv/built
	$(BIN)/python -c "import tomllib; \
		print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(BIN)/python -m pip install --quiet --constraint .ci/constraints.txt --requirement $@.txt
	touch $@
