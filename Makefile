PYTHON ?= python3
VENV ?= .venv
OLDEST = .venv-triton-3.6
# One thread a worker: the tests are small, and threads would only wait for each other.
PYTEST = -m pytest -n auto --maxprocesses 4 --dist loadgroup
ONE_THREAD = OMP_NUM_THREADS=1

NATIVE = kernels/fsl_kernels/native
SANITIZERS = FSLFAST_CXXFLAGS="-O1 -g1 -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"

.PHONY: install demo test lint test-sanitizers test-newest-triton test-firefox test-triton-3.6

# After an edit to the C++ source, this builds it once and not in each test process. It needs a compiler.
install: $(VENV)/installed
	-@$(VENV)/bin/python $(NATIVE)/build.py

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
	$(VENV)/bin/clang-format --dry-run -Werror $(NATIVE)/src/*
	FSLFAST_CXXFLAGS=-Werror $(VENV)/bin/python $(NATIVE)/build.py

# The native backend's tests under AddressSanitizer and UBSan, with GCC on Linux. Python itself frees little at exit.
test-sanitizers: install
	$(SANITIZERS) $(VENV)/bin/python $(NATIVE)/build.py
	$(SANITIZERS) $(ONE_THREAD) ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(VENV)/bin/python $(PYTEST) --capture=sys tests/kernels tests/library/test_randomness.py \
		-k "(native or compiled_draw) and not (native_build or torch_compile or fork)"

# torch pins the Triton of its own day. This lays the newest over it, from a folder that leaves the environment as it is.
test-newest-triton: install
	$(VENV)/bin/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/newest-triton triton
	PYTHONPATH=$(VENV)/newest-triton $(VENV)/bin/python -c "import triton; print('Triton', triton.__version__)"
	PYTHONPATH=$(abspath $(VENV))/newest-triton $(ONE_THREAD) $(VENV)/bin/python $(PYTEST) tests/kernels \
		-k "test_compile_audit or TestAtTheDriver or test_watch or (test_float32 and triton-split)"

# The labelling page's tests in the Firefox on the PATH. Playwright 1.66 sends a command that Firefox 157 lacks.
test-firefox: install
	$(VENV)/bin/python -m pip install --quiet --upgrade --target $(VENV)/firefox-playwright "playwright==1.58.*"
	PYTHONPATH=$(abspath $(VENV))/firefox-playwright FSLFAST_TEST_BROWSER=firefox $(ONE_THREAD) \
	$(VENV)/bin/python $(PYTEST) tests/cli/test_label_page*.py

# The oldest versions that fslfast supports. Triton 3.6's interpreter fails on NumPy 2.4.
$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install -e ".[dev]" "torch==2.11.*" "triton==3.6.*" "numpy<2.4"
	touch $@

test-triton-3.6: $(OLDEST)/installed
	$(ONE_THREAD) $(OLDEST)/bin/python $(PYTEST)
