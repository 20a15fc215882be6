PYTHON ?= python3.11
EXTRAS ?= dev,mujoco,onnx,atari,graph,video,multiagent
WORKERS ?= 2
DATA ?= ../shared/data
BIN := .venv/bin
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) python3)
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: setup demo test test-slow lint format bench scores gpu-check gpu-bench docs

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[$(EXTRAS)]'
	touch $@

demo: setup
	@run=$$($(BIN)/rollcast train cartpole) && $(BIN)/rollcast evaluate "$$run" --episodes 20

test: setup
	$(PYTEST)

# Only here, since RLlib imports DeepMind Control and OpenCV in every process if they are installed.
test-slow: setup
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dmc,simulators]' opencv-python-headless open-spiel
	$(PYTEST) -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: setup
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[bench]'
	$(BIN)/python benchmarks/run.py $(ONLY)

# The learning scores of docs/results.md. Those of DeepMind Control need `libosmesa6`.
scores: setup
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dmc,bench]'
	$(BIN)/python benchmarks/scores.py runs/scores
	$(BIN)/python benchmarks/scores.py runs/scores-overlap halfcheetah --episodes 20 \
		--seeds 21 22 23 --set config.num_env_runners=1 config.sample_while_learning=true
	$(BIN)/python benchmarks/preset_scores.py
	$(BIN)/python benchmarks/multi_agent_scores.py --set config.compile=false
	$(BIN)/python benchmarks/off_policy_scores.py $(DATA)
	$(BIN)/python benchmarks/offline_scores.py $(DATA)
	$(BIN)/python benchmarks/off_policy_evaluation.py $(DATA)
	$(BIN)/python benchmarks/exploration.py
	$(BIN)/pytest -s -m slow tests/algorithms/ppo/test_lagrangian.py \
		tests/algorithms/on_policy/test_rnd_and_ppg.py
	$(BIN)/rollcast train pendulum-dynamics 'data.paths=$(DATA)/rllib/pendulum/*.zip' \
		config.actions_in_input_normalized=true 'seeds=[0,1,2]'

# No `setup`, since a machine with a GPU may have its own torch and no network.
gpu-check gpu-bench:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) benchmarks/$(subst -,_,$@).py $(ONLY)

docs: setup
	$(BIN)/python docs/settings.py > docs/settings.md
	$(BIN)/python docs/schema.py > docs/experiment.schema.json
