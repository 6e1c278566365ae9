PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint requirements/constraints.txt
IN_PARALLEL := --numprocesses 2 --dist worksteal

.PHONY: demo test lint test-cuda test-gpu test-compat

demo: .venv/.package
	$(BIN)/lightning-steptime demo

test: lint
	$(BIN)/pytest $(IN_PARALLEL)

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A real CUDA build of torch without a GPU. It sets itself up, with a download of 5.5 GB.
test-cuda:
	PYTHON=$(PYTHON) tests/cuda_stand_in/run pytest -p no:cacheprovider tests/cuda_stand_in

# With whatever torch, Lightning, psutil and pytest that Python has: it installs nothing.
test-gpu:
	$(PYTHON) benchmarks/gpu.py gpu-results.json

.venv/.package: setup.cfg requirements/constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[plot]'
	touch $@

# The tests need timm's schedulers only, not the torchvision that it depends on.
.venv/.tools: .venv/.package
	$(INSTALL) --editable '.[test,trackers,lint]'
	$(INSTALL) --no-deps timm
	touch $@

# Each entry is python_torch_lightning. That Python must be on PATH, as python3.10 and so on.
COMPAT ?= 3.10_2.4.1_2.0.9 3.11_2.13.0_2.2.5 3.11_2.13.0_2.4.0 3.13_2.13.0_2.6.6
part = $(word $1,$(subst _, ,$*))

test-compat: $(COMPAT:%=compat-%)

compat-%: .venv-%/.tools
	.venv-$*/bin/pytest $(IN_PARALLEL)
	STEPTIME_TEST_PACKAGE=lightning.pytorch .venv-$*/bin/pytest $(IN_PARALLEL)

# Older Lightning releases fail with a newer setuptools or rich.
.PRECIOUS: .venv-%/.tools
.venv-%/.tools: setup.cfg
	python$(call part,1) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --editable '.[test]' 'setuptools<80' 'rich<14.1' \
		torch==$(call part,2) pytorch-lightning==$(call part,3) lightning==$(call part,3)
	.venv-$*/bin/pip install --quiet --no-deps timm
	touch $@
