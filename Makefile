PYTHON ?= python3
VENV ?= .venv
OLDEST = .venv-triton-3.6
# One thread a worker: the tests are small, and threads would only wait for each other.
PYTEST = -m pytest -n auto --maxprocesses 4 --dist loadgroup
ONE_THREAD = OMP_NUM_THREADS=1

.PHONY: install demo test lint test-triton-3.6

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -e ".[dev]"
	touch $@

demo: install
	$(VENV)/bin/fslfast train proto --way 20 --episodes 1000 --out runs/demo --overwrite
	$(VENV)/bin/fslfast eval runs/demo --way 20 --shot 5
	$(VENV)/bin/fslfast bench --support-size 500

test: install
	$(ONE_THREAD) $(VENV)/bin/python $(PYTEST)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# The oldest versions that fslfast supports. Triton 3.6's interpreter fails on NumPy 2.4.
$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install -e ".[dev]" "torch==2.11.*" "triton==3.6.*" "numpy<2.4"
	touch $@

test-triton-3.6: $(OLDEST)/installed
	$(ONE_THREAD) $(OLDEST)/bin/python $(PYTEST)
