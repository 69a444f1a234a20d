PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint gpu install

demo: $(INSTALLED)
	$(BIN)/heron-bench run demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: $(INSTALLED)
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/pytest tests/test_gpu.py tests/models tests/training
	$(BIN)/python benchmarks/speed/training.py --victim FacebookAI/roberta-base --steps 651 --precisions bfloat16
	$(BIN)/python benchmarks/speed/dbs.py --victim FacebookAI/roberta-base

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
