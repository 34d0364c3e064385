PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := pip install --quiet --constraint constraints.txt
# The libraries that `make bench` installs and runs, such as PEERS=sb3 or PEERS=none.
PEERS := $(filter-out d3rlpy,$(basename $(notdir $(wildcard benchmarks/requirements/*.txt))))
# `make test SAMPLE_SEED=...` repeats the sample of an earlier run.
CASES := --sample --sample-seed=$(SAMPLE_SEED)
PLATFORMS := windows arm oldest

.PHONY: demo test test-all lint docs pytest bench test-cortex-m4 $(PLATFORMS:%=test-%)

demo: .venv/installed
	$(BIN)/rl-training train --config configs/n_step_dqn/cartpole.yaml

test: .venv/installed-dev
	$(MAKE) --no-print-directory --jobs 2 pytest lint docs

test-all:
	$(MAKE) --no-print-directory test CASES=

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site goes to build/site. A broken link fails the build.
docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

# Tests share the cores, so idle threads must not spin on them. Each skip is listed with its reason.
pytest: .venv/installed-dev
	OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist worksteal -rfEs $(CASES)

# docs/platforms.md says what these run. TESTS chooses other tests.
$(PLATFORMS:%=test-%): TESTS = @platforms/$*/tests
$(PLATFORMS:%=test-%): test-%: .platforms/%/installed
	OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 platforms/$*/python -m pytest $(TESTS)

test-cortex-m4: .venv/installed-dev
	platforms/cortex-m4/install
	$(BIN)/pytest tests/export/test_c.py -k cortex_m4

bench: .venv/installed-dev $(patsubst %,.venv-bench/%/installed,$(filter-out none,$(PEERS)))
	$(BIN)/python -m benchmarks.speed --peers $(PEERS) $(ARGS)

# Most of what is installed is never imported, so Python compiles each module on its first use.
unexport PYTHONDONTWRITEBYTECODE
.venv/installed: pyproject.toml constraints.txt
	@echo "Installing into .venv. The first time, this downloads PyTorch."
	$(PYTHON) -m venv .venv
	$(BIN)/$(PIP_INSTALL) --no-compile --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/$(PIP_INSTALL) --no-compile --editable ".[dev]"
	touch $@

.venv-bench/%/installed: benchmarks/requirements/%.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(PIP_INSTALL) --requirement $<
	touch $@

.platforms/%/installed: platforms/%/install platforms/installing.sh pyproject.toml constraints.txt
	$< $(@D)
	touch $@
