PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test lint redis-server chromium

demo: .venv/router-installed
	$(BIN)/prefix-router demo

test: .venv/dev-installed redis-server chromium
	$(BIN)/pytest -n 2

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/router-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

redis-server:
	@command -v $@ >/dev/null \
	  || { command -v brew >/dev/null && brew install redis; } \
	  || { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq $@; }

# For the live page's test. Where apt has no real Chromium, Playwright fetches its own.
chromium: .venv/dev-installed
	@command -v $@ >/dev/null \
	  || { grep -qsx ID=debian /etc/os-release \
	       && $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq --no-install-recommends $@; } \
	  || $(BIN)/playwright install --with-deps --only-shell chromium
