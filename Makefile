# Each target first installs what it needs, or names what is missing.
.PHONY: build demo deb dist test unit test-platforms test-install test-cgroups lint fuzz bench

VENV := target/venv
CONSOLE := node/master/console
CARGO_TOOLS := target/tools/cargo/bin
# `PROFILE=dev` makes `dist` and `test-platforms` quicker to build.
PROFILE := release
CRATE := covey-master-core
# The end-to-end tests mostly wait for daemons, so several share each core.
TEST_THREADS := $(shell echo $$((3 * $$(nproc))))

build:
	@scripts/setup build
	cargo build --release --locked -p covey

demo:
	@scripts/setup build
	cargo build --profile demo --locked -p covey
	target/demo/covey demo
	@echo 'That was the quick build. `make build` makes target/release/covey, which is fully optimized.'

deb: build
	@scripts/setup deb
	scripts/deb target/release/covey target/dist

# `make dist PLATFORMS='linux-i686 windows-x86_64'` builds only some.
dist:
	@scripts/setup dist
	@$(MAKE) --no-print-directory $(VENV)/ready
	PROFILE=$(PROFILE) scripts/dist $(PLATFORMS)

test:
	@scripts/setup test
	@$(MAKE) --no-print-directory $(VENV)/ready
	cargo test --locked --no-fail-fast -- --test-threads $(TEST_THREADS)

# `make unit CRATE=covey-swarm FILTER=tracker` runs some unit tests of one crate. `covey` has no library
# to test. Naming it gives every dependency the features that it has in `make test`, so none is rebuilt.
unit:
	cargo test --locked --lib -p $(CRATE) -p covey -- $(FILTER)

test-platforms: dist
	@scripts/setup platforms
	DIST=target/dist$(if $(filter dev,$(PROFILE)),-dev) cargo test --locked --test platforms

test-install:
	@scripts/setup install
	cargo test --locked --test install -- --test-threads 2

# The part of `test-install` that boots a kernel under QEMU, once with cgroups v2 and once with v1.
test-cgroups:
	@scripts/setup install
	cargo test --locked --test install -- --test-threads 2 cgroups

lint:
	@scripts/setup lint
	@$(MAKE) --no-print-directory $(VENV)/ready $(CONSOLE)/node_modules
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --test platforms --test install -- -D warnings
	cargo clippy --locked -p covey --no-default-features -- -D warnings
	cargo clippy --locked -p covey-fuzz --features libfuzzer -- -D warnings
	cargo tree --locked --workspace --edges normal --format '{p} {f}' | (! grep defects)
	scripts/cross clippy x86_64-pc-windows-gnu -- -D warnings
	scripts/cross clippy x86_64-unknown-freebsd -- -D warnings
	$(CARGO_TOOLS)/cargo-deny --locked check --hide-inclusion-graph --deny warnings bans licenses sources
	$(CARGO_TOOLS)/cargo-machete
	shellcheck .ci/run scripts/* examples/*.sh tests/*/*.sh packaging/post* packaging/prerm
	npm --prefix $(CONSOLE) run --silent lint
	$(VENV)/bin/ruff format --check bench tests
	$(VENV)/bin/ruff check bench tests
	$(VENV)/bin/mypy --config-file bench/pyproject.toml bench

# `make fuzz SECONDS=600 TARGETS='handshake api'` runs only some, for longer.
fuzz:
	@scripts/setup build
	scripts/fuzz $(or $(SECONDS),60) $(TARGETS)

# Needs root. `make bench CASES='shaped slow'` runs only some.
bench: build
	@scripts/setup bench
	@$(MAKE) --no-print-directory $(VENV)/ready
	cargo build --release --locked --bin covey-baseline --bin covey-crowd --bin covey-sim
	$(VENV)/bin/python bench/run.py $(CASES)

$(VENV)/ready: bench/requirements.txt packaging/requirements.txt tests/requirements.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(addprefix -r ,$^)
	@touch $@

$(CONSOLE)/node_modules: $(CONSOLE)/package-lock.json
	npm --prefix $(CONSOLE) ci --silent --ignore-scripts
	@touch $@
