PYTHON ?= python3
VENV ?= .venv
NAME ?= demo
BIN = $(VENV)/bin
INSTALLED = $(VENV)/.installed

# Single quotes keep a name or path as text, whatever it holds.
quoted = '$(subst ','\'',$(value $(1)))'
EXPERIMENT = $(call quoted,NAME) $(if $(value DATA),data.root=$(call quoted,DATA)) $(ARGS)

.PHONY: experiment sweep test lint bench

experiment: $(INSTALLED)
	@$(BIN)/dr-lab run $(EXPERIMENT)

sweep: $(INSTALLED)
	@$(BIN)/dr-lab sweep $(EXPERIMENT) $(if $(value CLUSTER),--cluster $(call quoted,CLUSTER))

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks.speed $(if $(value DATA),--data $(call quoted,DATA)) $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
