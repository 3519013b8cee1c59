PYTHON ?= python3
BIN := .venv/bin
# The marker is renewed whenever the requirements change.
INSTALLED := .venv/.installed

# Compiling only the modules that get imported is a minute faster than having pip compile them all.
INSTALL := install --quiet --no-compile --constraint constraints.txt --editable
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo test test-quick combinations lint docs reference benchmark time-to-score scores ecosystem gpu-check floors

demo: .venv/.core
	run=$$($(BIN)/reinforge train CartPole-v1 --steps 1e5) && $(BIN)/reinforge evaluate "$$run"

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto --maxprocesses 4

test-quick: $(INSTALLED)
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow"

combinations: $(INSTALLED)
	$(BIN)/pytest -q -n auto tests/combinations/test_pairwise.py --combinations $(or $(SEED),0)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into site/. A broken link or anchor is an error.
docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

reference: $(INSTALLED)
	$(BIN)/python scripts/reference.py

benchmark: $(INSTALLED) .venv-peers/.installed
	$(BIN)/python benchmarks/speed.py $(WORKLOADS)
	$(if $(WORKLOADS),,$(BIN)/python benchmarks/dreamer_speed.py)

time-to-score: $(INSTALLED) .venv-peers/.installed
	$(BIN)/python benchmarks/time_to_score.py $(ENVS)

scores: $(INSTALLED)
	$(BIN)/python benchmarks/scores.py $(ENTRIES)

ecosystem: .venv-ecosystem/.installed
	.venv-ecosystem/bin/python benchmarks/ecosystem.py $(ENVS)

# It installs nothing, since the build of PyTorch must fit the machine's CUDA. It needs the core packages and pytest.
gpu-check: export PYTHONPATH := $(CURDIR)/src:$(CURDIR):$(PYTHONPATH)
gpu-check:
	$(PYTHON) -c "import torch; print(torch.__version__, torch.cuda.get_device_name())"
	$(PYTHON) -m pytest -q -o addopts=--import-mode=importlib tests/capture/test_gpu.py
	$(PYTHON) benchmarks/gpu.py

floors:
	$(PYTHON) scripts/floors.py

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(INSTALL) .
	touch $@

# uv installs these many packages a minute sooner than pip. PyTorch is left to pip, whose settings choose its build.
$(INSTALLED): .venv/.core
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip $(INSTALL) ".[dev]" --python $(BIN)/python --no-cache
	touch $@

# These env packages take gigabytes, so they stay out of the environment that runs the tests.
.venv-ecosystem/.installed: pyproject.toml constraints.txt benchmarks/ecosystem.txt
	$(PYTHON) -m venv .venv-ecosystem
	.venv-ecosystem/bin/pip $(INSTALL) ".[atari,games,video]" --requirement benchmarks/ecosystem.txt
	touch $@

# The peers get an environment of their own, since RLlib pins an older Gymnasium.
.venv-peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --no-compile --requirement benchmarks/peers.txt
	touch $@
