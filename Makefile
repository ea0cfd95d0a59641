# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := .venv/bin/python -m pip install --quiet --constraint constraints.txt
# Two workers with one thread each: with fewer, state leaks from one notebook to the next.
NOTEBOOKS := OMP_NUM_THREADS=1 PATH="$(BIN):$$PATH" "$(BIN)/nbdev_test" --n_workers 2 --do_print
PYTEST := OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-full sync lint export bench gpu

demo: .venv/base-installed
	.venv/bin/eara demo

test: sync lint
	$(call run_notebooks,)
	$(PYTEST)

# Adds the slow checks. Those on open data skip unless EARA_DATA names its folder.
test-full: sync lint
	$(call run_notebooks,$(if $(EARA_DATA),--flags slow))
	$(PYTEST) -m 'not gpu'

# Export a copy from nothing, so that stale and orphaned modules both show, and your files are not touched.
sync: .venv/dev-installed
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -R nbs settings.ini "$$copy" \
	&& (cd "$$copy" && "$(BIN)/nbdev_export" && "$(BIN)/nbdev_clean") \
	&& diff -r -q -x __pycache__ -x py.typed eara_nb "$$copy/eara_nb" && diff -r -q nbs "$$copy/nbs" \
	|| { echo "The package and the notebooks are out of step: run 'make export', and delete any orphaned module."; exit 1; }

lint: .venv/dev-installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

export: .venv/dev-installed
	.venv/bin/ruff format .
	.venv/bin/nbdev_clean
	.venv/bin/nbdev_export

# Measures afresh, and rewrites these notebooks' outputs and their records in data/results. Keep the machine idle.
bench: .venv/dev-installed
	EARA_BENCH=1 PATH="$(BIN):$$PATH" .venv/bin/jupyter execute --inplace nbs/9*.ipynb
	.venv/bin/nbdev_clean
	@echo "The tables are in notebooks 900 to 908."

# Uses the machine's own Python and torch, and installs nothing: a GPU node may have no network.
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest tests/test_gpu.py -m gpu
	HF_HUB_OFFLINE=1 $(PYTHON) -c "from eara_nb.study._gpu import device_benchmark as run; print(run().to_string())"

# nbdev_test succeeds when it finds nothing to run, so count what ran.
define run_notebooks
	@log=$$(mktemp) && trap 'rm -f "$$log"' EXIT && { $(NOTEBOOKS) $(1) > "$$log" 2>&1 || { cat "$$log"; exit 1; }; } \
	&& ran=$$(grep -c -e '- Completed' "$$log") && echo "nbdev_test: $$ran notebooks ran" \
	&& test "$$ran" -eq $$(ls nbs/*.ipynb | wc -l)
endef

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/base-installed: settings.ini setup.py constraints.txt | .venv/bin/python
	$(INSTALL) --editable .
	touch $@

.venv/dev-installed: settings.ini setup.py constraints.txt | .venv/bin/python
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/base-installed
