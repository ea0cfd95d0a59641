# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := .venv/bin/python -m pip install --quiet --constraint constraints.txt $(PIP_FLAGS)
# Two workers with one thread each: with fewer, state leaks from one notebook to the next.
# glibc is told to keep freed memory, which spares a tenth of a training step.
NOTEBOOKS := OMP_NUM_THREADS=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=1073741824 \
	PATH="$(BIN):$$PATH" "$(BIN)/nbdev_test" --n_workers 2 --do_print
PYTEST := OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile
BENCHMARKS := $(wildcard nbs/reference/study/*_benchmark.ipynb)
BENCHMARK_RESULTS := $(wildcard nbs/5_results/*_speed.ipynb nbs/5_results/*_scale.ipynb)
# Each floor in settings.ini, as a pin: torch>=2.6 becomes torch==2.6.*
FLOORS := $(shell sed -n 's/^requirements = //p' settings.ini | tr ' ' '\n' | sed -n 's/>=\([^,]*\).*/==\1.*/p')
OLD_TORCH := $(patsubst torch==%.*,%,$(filter torch==%,$(FLOORS)))
LOWEST := .venv/torch-$(OLD_TORCH)

.PHONY: demo lab test notebooks pytest test-full test-lowest sync lint export docs bench gpu

demo: .venv/base-installed
	.venv/bin/eara demo

lab: .venv/dev-installed
	PATH="$(BIN):$$PATH" .venv/bin/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root)

# Four targets, so that with --jobs no core waits for the type checker or for the last notebook.
test: sync lint notebooks pytest

notebooks: sync
	$(call run_notebooks,)

pytest: .venv/dev-installed
	$(PYTEST)

# Adds the slow checks. Those on open data skip unless EARA_DATA names its folder.
test-full: sync lint
	$(call run_notebooks,$(if $(EARA_DATA),--flags slow))
	$(PYTEST) -m 'not gpu'

# The tests that lean most on torch and transformers, on the oldest releases that settings.ini admits.
test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/python -m pip list 2> /dev/null | grep -E '^(torch|transformers) '
	OMP_NUM_THREADS=1 $(LOWEST)/bin/python -m pytest -m '' -k 'not slow or resumes' \
		tests/test_checkpoints.py tests/test_install.py tests/test_export.py

# Export a copy from nothing, so that stale and orphaned modules both show, and your files are not touched.
sync: .venv/dev-installed
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -R nbs settings.ini "$$copy" \
	&& (cd "$$copy" && "$(BIN)/nbdev_export" && "$(BIN)/nbdev_clean") \
	&& diff -r -q -x __pycache__ -x py.typed -x __init__.pyi eara_nb "$$copy/eara_nb" && diff -r -q nbs "$$copy/nbs" \
	|| { echo "The package and the notebooks are out of step: run 'make export', and delete any orphaned module."; exit 1; }

lint: .venv/dev-installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache --no-logo

export: .venv/dev-installed
	.venv/bin/ruff format .
	.venv/bin/nbdev_clean
	.venv/bin/nbdev_export

# Renders a copy, with the outputs that the notebooks have kept. Quarto reads `#|` lines as its own, so translate nbdev's.
docs:
	@command -v quarto > /dev/null || { echo "Quarto is not on PATH: see docs/CONTRIBUTING.md."; exit 1; }
	rm -rf _proc && mkdir -p _proc
	cp -R docs/site/* docs data LICENSE CITATION.cff _proc && rm -r _proc/docs/site && cp README.md _proc/index.md
	@for notebook in nbs/*.ipynb nbs/*/*.ipynb nbs/*/*/*.ipynb; do mkdir -p "_proc/$${notebook%/*}"; \
		sed -E -e 's/^( *"#\|) export[a-z]*/\1 classes: exported/' -e 's/^( *"#\|) default_exp [a-z_.]*/\1 include: false/' \
		-e 's/^( *"#)\| (slow|gpu)/\1 \2/' "$$notebook" > "_proc/$$notebook" || exit 1; done
	quarto render _proc
	@# Quarto adds scripts from a CDN to any page with an HTML output. Ours use none of them.
	perl -pi -e 's{<script[^>]*(cdn\.jsdelivr\.net[^>]*>|>define\(.jquery[^<]*)</script>}{}g' _proc/_site/nbs/*.html _proc/_site/nbs/*/*.html _proc/_site/nbs/*/*/*.html
	rm -rf _docs && mv _proc/_site _docs && rm -r _proc
	@echo "Open _docs/index.html."

# Measures afresh into data/results, and redraws the notebooks that show it. Keep the machine idle.
bench: .venv/dev-installed
	EARA_BENCH=1 PATH="$(BIN):$$PATH" .venv/bin/jupyter execute $(BENCHMARKS)
	PATH="$(BIN):$$PATH" .venv/bin/jupyter execute --inplace --allow-errors $(BENCHMARK_RESULTS)
	.venv/bin/nbdev_clean
	@echo "The tables are in docs/speed.md and $(BENCHMARK_RESULTS). A failed assert there marks a sentence that the new figures do not bear out."

# Uses the machine's own Python and torch, and installs nothing: a GPU node may have no network, and no Jupyter.
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest tests/test_gpu.py tests/test_benchmarks.py -m gpu

# nbdev_test succeeds when it finds nothing to run, so count what ran.
define run_notebooks
	@log=$$(mktemp) && trap 'rm -f "$$log"' EXIT && { $(NOTEBOOKS) $(1) > "$$log" 2>&1 || { cat "$$log"; exit 1; }; } \
	&& ran=$$(grep -c -e '- Completed' "$$log") && echo "nbdev_test: $$ran notebooks ran" \
	&& test "$$ran" -eq $$(find nbs -name '*.ipynb' -not -path '*/.*' | wc -l)
endef

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/base-installed: settings.ini setup.py constraints.txt | .venv/bin/python
	$(INSTALL) --editable .
	touch $@

.venv/dev-installed: settings.ini setup.py constraints.txt | .venv/bin/python
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/base-installed

# On Linux pip's torch brings several GB of CUDA, so take conda-forge's CPU build where micromamba can fetch it.
$(LOWEST)/installed: settings.ini setup.py
	test -x $(LOWEST)/bin/python || if command -v micromamba > /dev/null; \
	then micromamba create --quiet --yes --prefix "$(CURDIR)/$(LOWEST)" --override-channels --channel conda-forge \
		python=3.11 pip 'pytorch=$(OLD_TORCH).*=cpu_generic*'; \
	else $(PYTHON) -m venv $(LOWEST); fi
	$(LOWEST)/bin/python -m pip install --quiet --no-compile --editable . $(FLOORS:%='%') pytest hypothesis sentence-transformers
	touch $@
