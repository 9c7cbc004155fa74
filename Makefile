PYTHON ?= python3.14
BIN := .venv/bin
OLDEST_RAY := 2.55.0

.PHONY: demo lint quick test oldest-ray

demo: .venv/has-package
	$(BIN)/evoseed demo

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

quick: lint
	$(BIN)/pytest -m "not slow and not ray"

test: lint
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# The old Ray comes first on the path of every process, and the installed one stays as it is.
oldest-ray: export PYTHONPATH := $(CURDIR)/.venv/ray-$(OLDEST_RAY)
oldest-ray: .venv/has-ray-$(OLDEST_RAY)
	$(BIN)/python -c 'import ray; assert ray.__version__ == "$(OLDEST_RAY)", ray.__version__'
	$(BIN)/pytest -m oldest_ray

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-package: setup.cfg | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/has-dev: setup.cfg | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/has-package

.venv/has-ray-%: | .venv/has-dev
	$(BIN)/pip install --no-deps --no-compile --upgrade --target .venv/ray-$* ray==$*
	touch $@
