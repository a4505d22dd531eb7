BIN := .venv/bin
# networkx, which torch needs, excludes 3.14.1.
SUPPORTED := import sys; v = sys.version_info[:3]; sys.exit(v < (3, 14) or v == (3, 14, 1))
# A venv stays with the Python that made it. 3.14 comes first, since Ray, onnxruntime and ale-py have no build for 3.15.
PYTHONS := $(or $(wildcard $(BIN)/python),$(PYTHON),python3.14 python3 python3.15)
RUN := runs/memory-$(shell date +%Y%m%d-%H%M%S)

.PHONY: train thesis test check setup

train: setup
	$(BIN)/vsmm train --stop-at 0.95 --run-dir $(RUN)
	$(BIN)/vsmm eval $(RUN)
	$(BIN)/vsmm replay $(RUN) --out $(RUN)/episode.gif
	@echo "The run is in $(RUN). Look at it with: $(BIN)/vsmm watch $(RUN)"

# Interrupted, it continues where it was.
thesis: setup
	for name in thesis thesis-mortar thesis-noise; do \
		$(BIN)/vsmm study studies/$$name.toml && $(BIN)/vsmm report runs/$$name || exit; \
	done

test: .venv/dev-installed
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

check: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports --no-cache

setup: .venv/installed

# memory-gym pins versions of Gymnasium and pygame that MiniGrid cannot use, and works with MiniGrid's.
.venv/installed: pyproject.toml requirements.txt
	@for python in $(PYTHONS); do \
		if $$python -c '$(SUPPORTED)' 2>/dev/null; then set -x; exec $$python -m venv .venv; fi; \
	done; \
	echo "vsmm needs Python 3.14 or later, except 3.14.1. Tried: $(PYTHONS)." \
		"$(if $(wildcard $(BIN)/python),Delete .venv and run make again,Install one and run: make PYTHON=ITS_PATH)" >&2; \
	exit 1
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements.txt -e .
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps memory-gym==1.0.2
	touch $@

.venv/dev-installed: .venv/installed requirements-dev.txt
	$(BIN)/pip install --quiet --disable-pip-version-check --no-warn-conflicts -c requirements.txt -r requirements-dev.txt
	touch $@
