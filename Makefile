PYTHON ?= python3
BIN := .venv/bin
# Compiling only the modules that get imported is a minute faster than having pip compile them all.
INSTALL := install --quiet --no-compile --constraint constraints.txt --editable
export PYTHONDONTWRITEBYTECODE :=

.PHONY: install demo test test-quick combinations lint docs reference benchmark time-to-score scores ecosystem
.PHONY: gpu-check platforms network floors

demo test install:
	$(PYTHON) run.py $@

test-quick:
	$(PYTHON) run.py test -m "not slow"

combinations: install
	$(BIN)/pytest -q -n auto tests/combinations/test_pairwise.py --combinations $(or $(SEED),0)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into site/. A broken link or anchor is an error.
docs: install
	$(BIN)/mkdocs build --strict

reference: install
	$(BIN)/python scripts/reference.py

benchmark: install .venv-peers/.installed
	$(BIN)/python benchmarks/speed.py $(WORKLOADS)
	$(if $(WORKLOADS),,$(BIN)/python benchmarks/dreamer_speed.py)

time-to-score: install .venv-peers/.installed
	$(BIN)/python benchmarks/time_to_score.py $(ENVS)

scores: install
	$(BIN)/python benchmarks/scores.py $(ENTRIES)

ecosystem: .venv-ecosystem/.installed
	.venv-ecosystem/bin/python benchmarks/ecosystem.py $(ENVS)

# It uses the packages of $(PYTHON), since the build of PyTorch must fit the machine's CUDA.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(if $(WHEELS),--wheels $(WHEELS)) $(if $(LOGS),--logs $(LOGS)) $(if $(DEVICE),--device $(DEVICE))

network: install
	$(BIN)/python scripts/network.py $(SCENARIOS)

platforms: install
	$(BIN)/python scripts/platforms.py

floors:
	$(PYTHON) scripts/floors.py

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
