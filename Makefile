PYTHON ?= python3
VENV := .venv
CONSTRAINTS := constraints.txt
MARKERS := not slow
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed

DEMO := runs/demo
VITALS := --data $(DEMO)/generated_vitals.csv --notes $(DEMO)/generated_notes.csv
SOURCE := $(VITALS) --history 24h --horizon 6h --store $(DEMO)/stores \
	--description "The data are generated vital signs of patients on a ward."
FUSION := $(SOURCE) --stride 6h --limit 40 --set embed.note_input=prompt
PAPER := $(SOURCE) --stride 6h --limit 16 --config paper
BRIEF_TRAINING := --set train.epochs=5 --set model.members=1 --no-refit

# Compiling the modules that are used, on first use, takes a fraction of compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo demo-paper docs test lint pytest test-slow test-colab

install: $(INSTALLED)

$(INSTALLED): setup.cfg $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --constraint $(CONSTRAINTS) \
		--editable '.[embed,serve,spark,sktime,tensorboard,docs,dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/python -m mmists_jax.demo --out $(DEMO)
	$(BIN)/python -m embed.extract $(SOURCE)
	$(BIN)/python -m mmists_jax.train $(SOURCE) --run $(DEMO)/run
	$(BIN)/python -m mmists_jax.evaluate --run $(DEMO)/run
	$(BIN)/python -m mmists_jax.predict --run $(DEMO)/run $(VITALS) --every 30min \
		--out $(DEMO)/forecasts.csv --plot $(DEMO)/forecast.png
	$(BIN)/python -m mmists_jax.report --run $(DEMO)/run --out $(DEMO)/report.html
	$(BIN)/python -m embed.extract $(FUSION)
	$(BIN)/python -m mmists_jax.train $(FUSION) $(BRIEF_TRAINING) --run $(DEMO)/fusion
	$(BIN)/python -m mmists_jax.evaluate --run $(DEMO)/fusion
	@echo "These data are generated, with notes that announce what follows, for the MLLM to read."
	@echo "See $(DEMO)/forecast.png and $(DEMO)/report.html."
	@echo "The second run, $(DEMO)/fusion, briefly trained the paper's QBE, alignment and gate."

demo-paper: $(INSTALLED)
	$(BIN)/python -m mmists_jax.demo --out $(DEMO)
	$(BIN)/python -m embed.extract $(PAPER)
	$(BIN)/python -m mmists_jax.train $(PAPER) $(BRIEF_TRAINING) --run $(DEMO)/paper
	$(BIN)/python -m mmists_jax.evaluate --run $(DEMO)/paper
	$(BIN)/python -m mmists_jax.report --run $(DEMO)/paper --out $(DEMO)/paper.html
	@echo "This run is too small to be accurate. $(DEMO)/paper.html shows its image, prompt and gate."

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

test: $(INSTALLED)
	$(MAKE) --jobs 2 lint pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "$(MARKERS)"

test-slow:
	$(MAKE) pytest MARKERS=slow

# The same tests on the versions of Colab's TPU runtime, which has Python 3.13.
test-colab:
	$(MAKE) pytest VENV=.venv-colab CONSTRAINTS=constraints-colab.txt MARKERS=
