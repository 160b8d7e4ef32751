# `make run` and `make test` need only make and the Python version in .python-version.
# Pass flags as `make run ARGS="--quick"`.
PYTHON_VERSION := $(strip $(shell cat .python-version))
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?=
INSTALLER ?= $(BIN)/python -m pip install --quiet
BCCD ?= BCCD_Dataset/BCCD
NO_PYTHON := Python $(PYTHON_VERSION) was not found as $(PYTHON). Install it with 'uv python install $(PYTHON_VERSION)' \
	or 'pyenv install $(PYTHON_VERSION)', or pass its path: make PYTHON=/path/to/python
# pip hides a failed build of an optional module.
NO_C_MODULE := The C module was not built, so TFRecord will be slow. \
	To build it, install a C compiler and Python's headers, and delete $(VENV).

.PHONY: run test lint benchmark reference python-path
.DELETE_ON_ERROR:

# The five classic formats, and then a short search. With ARGS, it is only `formatbench run` with those.
run: $(VENV)/.installed-photos
ifeq ($(ARGS),)
	$(BIN)/formatbench run --access shuffled --cache warm --deliver tensor
	$(BIN)/formatbench tune photos --budget 60s
else
	$(BIN)/formatbench run $(ARGS)
endif

# Two processes for each core keep it busy while tests wait for a disk or a server. Each process takes
# neighbouring tests, so that most fixtures are made once. ARGS=--everything adds the opt-in tests.
test: $(VENV)/.installed-test
	$(BIN)/python -m pytest --quiet -p no:benchmark -n $$(($$(getconf _NPROCESSORS_ONLN) * 2)) --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.installed-test
	$(BIN)/python -m pytest bench/loaders --benchmark-json=results/run-benchmark.json $(ARGS)

# Remakes results/ and reports/. BCCD is a clone of https://github.com/Shenggan/BCCD_Dataset.
reference: $(VENV)/.installed-all
	$(BIN)/formatbench run -f all -o results/synthetic.json
	$(BIN)/formatbench run $(BCCD) --need 500 -o results/bccd.json
	$(BIN)/formatbench tune $(BCCD) --budget 60s --no-images -o results/bccd-tune.json

# Prints the interpreter's real path, which also works outside the checkout, where pyenv picks another version.
python-path:
	@$(PYTHON) -c 'import sys; assert sys.version.startswith("$(PYTHON_VERSION)."); print(sys.executable)' 2>/dev/null \
		| grep . || { echo "$(NO_PYTHON)" >&2; exit 1; }

# The target's name has the version, so an environment of another version is replaced.
$(BIN)/pip$(PYTHON_VERSION):
	@python=$$($(MAKE) --silent --no-print-directory python-path) && "$$python" -m venv $$(test -f $(VENV)/pyvenv.cfg && echo --clear) $(VENV)

# One stamp for each extra. The C sources are listed so that a change to them is compiled.
$(VENV)/.installed-%: pyproject.toml setup.py $(wildcard bench/formatbench/*/*.[ch] bench/formatbench/*/*/*.[ch]) | $(BIN)/pip$(PYTHON_VERSION)
	@echo "Installing into $(VENV), which takes about a minute the first time."
	$(INSTALLER) --editable '.[$*]'
	@$(BIN)/python -m compileall -q bench/formatbench
	@$(BIN)/python -c 'import formatbench.core._native' 2>/dev/null || echo "$(NO_C_MODULE)" >&2
	@touch $@
