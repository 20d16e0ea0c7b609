PYTHON ?= python3
BIN := .venv/bin
DEMO_DIR ?= outputs/demo

.PHONY: demo test test-all lint docs gpu-check

demo: .venv/.installed
	$(BIN)/hf-rlft run motion/demo --output_dir $(DEMO_DIR)
	$(BIN)/hf-rlft generate $(DEMO_DIR) "a person waves with the right hand" --output $(DEMO_DIR)/wave.gif

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "not exhaustive"

test-all: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

gpu-check: .venv/.installed-dev
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	$(BIN)/python -m scripts.docs_reference
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[all,dev]"
	touch $@ .venv/.installed
