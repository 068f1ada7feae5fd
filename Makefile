PYTHON ?= python3
VENV ?= .venv
GPU := $(shell nvidia-smi -L 2>/dev/null | grep ^GPU)
# Unpinned, pip passes over a CPU build of this release that its configuration offers, for the newest CUDA build of
# several GB. With a GPU, the newest is the right one.
TORCH ?= $(if $(GPU),torch,torch==2.13.0)
# The oldest releases that we support, and those of the GPU figures. PINS= takes the newest. With a GPU, torch picks Triton.
PINS ?= 'transformers==5.17.*' $(if $(GPU),,'triton==3.6.*')

PIP := $(VENV)/bin/python -m pip
PYTEST := OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -n logical --maxprocesses 4 --dist loadfile
# Something of most packages. It leaves out kernels, images, live servers, several ranks and the browser.
QUICK := data overrides cache layers evaluation test_api.py released/test_files.py drafters/test_baselines.py \
	engine/test_errors.py engine/test_speculation.py engine/test_stops.py engine/test_text.py engine/test_trees.py \
	targets/test_chats.py targets/test_decoder.py training/test_loss.py training/test_objective.py \
	training/test_regenerate.py quant/test_checkpoints.py server/test_fields.py jobs/test_other_engines.py

.PHONY: run test quick lint install

run: $(VENV)/.installed
	$(VENV)/bin/specdec run $(ARGS)

test: $(VENV)/.installed-dev
	$(PYTEST) $(ARGS)

quick: $(VENV)/.installed-dev
	$(PYTEST) $(addprefix tests/,$(QUICK)) $(ARGS)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

install: $(VENV)/.installed

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("specdec needs Python 3.11 or later: pass PYTHON=python3.11 to make")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(PIP) install '$(TORCH)'
	$(PIP) install -e '.$(if $(GPU),[hybrid])' $(PINS)
	touch $@

# dflash and speculators are the tests' oracles. Their pins would replace our dependencies, so they come without them.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) install -e '.[dev]' $(PINS)
	$(PIP) install --no-deps dflash==0.1.0 speculators==0.9.0 hs-connectors==0.9.0
	touch $@
