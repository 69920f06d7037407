# Each target first installs what it needs, or names what is missing.
.PHONY: build demo test lint fuzz bench

VENV := target/venv
CONSOLE := node/master/console

build:
	@scripts/setup build
	cargo build --release --locked

demo: build
	target/release/covey demo

test:
	@scripts/setup test
	@$(MAKE) --no-print-directory $(VENV)/ready
	cargo test --locked --no-fail-fast

lint:
	@scripts/setup lint
	@$(MAKE) --no-print-directory $(VENV)/ready $(CONSOLE)/node_modules
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked -p covey --no-default-features -- -D warnings
	cargo clippy --locked -p covey-fuzz --features libfuzzer -- -D warnings
	shellcheck .ci/run scripts/* examples/*.sh
	npm --prefix $(CONSOLE) run --silent lint
	$(VENV)/bin/ruff format --check bench tests
	$(VENV)/bin/ruff check bench tests
	$(VENV)/bin/mypy --config-file bench/pyproject.toml bench

# `make fuzz SECONDS=600 TARGETS='door api'` runs only some, for longer.
fuzz:
	@scripts/setup build
	scripts/fuzz $(or $(SECONDS),60) $(TARGETS)

# Needs root. `make bench CASES='shaped slow'` runs only some.
bench: build
	@scripts/setup bench
	@$(MAKE) --no-print-directory $(VENV)/ready
	$(VENV)/bin/python bench/run.py $(CASES)

$(VENV)/ready: bench/requirements.txt tests/requirements.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(addprefix -r ,$^)
	@touch $@

$(CONSOLE)/node_modules: $(CONSOLE)/package-lock.json
	npm --prefix $(CONSOLE) ci --silent --ignore-scripts
	@touch $@
