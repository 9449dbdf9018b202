PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow gpu-check gpu-benchmark lint reference docs install

demo: install
	$(BIN)/synthtrial run config/config.yaml

test: install
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: install
	$(BIN)/pytest -m slow

gpu-check: install
	$(BIN)/pytest -n 8 tests/workflow/test_gpu.py tests/training/test_gpu_augmentation.py tests/training/test_replay.py

gpu-benchmark: install
	$(BIN)/python benchmarks/against_stock.py --gpu --imgsz 640 --mosaic --runs-per-gpu 4 --alone 4

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakemake --lint

reference: install
	$(BIN)/python tools/write_reference.py
	$(BIN)/python tools/write_benchmark_tables.py

docs: install
	$(BIN)/mkdocs build

install: .venv/installed

.venv/installed: pyproject.toml envs/requirements.txt envs/requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r envs/requirements.txt -r envs/requirements-dev.txt -e .
	touch $@
