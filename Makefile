# KUBERNETES=1.23 to 1.34 and HELM=3 or 4 choose the local cluster's versions.
export LASTCALL_TEST_KUBERNETES ?= $(KUBERNETES)
export LASTCALL_TEST_HELM ?= $(HELM)

# The cluster tests mostly wait, so more of them run at once than a small machine has cores.
export RUST_TEST_THREADS ?= 8

IMAGE ?= lastcall:$(shell deploy/version)
ENGINE ?= docker

BIN := $(or $(CARGO_TARGET_DIR),target)/debug

.PHONY: toolchain programs publish test-release
.PHONY: build test test-slow test-nodes test-upgrade dist test-package lint lint-library pin demo chaos model-check crd settings image
.PHONY: bench bench-quick bench-soak bench-large bench-pool bench-drains bench-autoscalers bench-outages

build:
	cargo build --workspace --locked

test: lint
	cargo test --workspace --locked --no-fail-fast

test-slow: build
	LASTCALL_TEST_KUBERNETES=1.23 LASTCALL_TEST_HELM=3 cargo test --workspace --locked --test e2e -- races::
	$(BIN)/bench drains --short --load=tolerating
	$(BIN)/chaos

# Compiles everything again, so it is too slow to be part of `test`.
test-package: build
	cargo test --workspace --locked --test package -- --skip release::

# Needs the programs for both architectures, and skopeo, docker-registry and qemu-user-static.
test-release: build programs
	cargo test --workspace --locked --test package -- release::

# The image and the chart in dist/, on real kubelets.
test-nodes: build dist
	tests/nodes/run $(BIN)/find-tool

# Builds the last release from this repository's history, upgrades from it, and rolls back.
RELEASED := a8a893a
RELEASED_DIR := $(abspath $(dir $(BIN))released)
test-upgrade: build
	mkdir -p $(RELEASED_DIR) && git archive $(RELEASED) | tar -x -C $(RELEASED_DIR)
	cd $(RELEASED_DIR) && CARGO_TARGET_DIR=target \
		cargo build --workspace --locked --bin lastcall --bin kubectl-lastcall
	LASTCALL_TEST_RELEASED=$(RELEASED_DIR) cargo test --workspace --locked --test upgrade -- --nocapture

toolchain:
	version=$$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml) && \
		rustup toolchain install "$$version" --component clippy,rustfmt && rustup override set "$$version"

# TARGET is a Rust target, such as aarch64-unknown-linux-gnu. Without it, each is built that can be.
programs:
	deploy/programs $(TARGET)

FIND_HELM = "$$(command -v helm || { $(MAKE) build >&2 && $(BIN)/find-tool helm; })"
dist: programs
	deploy/pack $(FIND_HELM) dist

# Pushes what dist/ holds. The release workflow sets TAG, REPOSITORY and DOWNLOADS.
publish:
	deploy/publish $(FIND_HELM) dist "$$TAG" "$$REPOSITORY" "$$DOWNLOADS"

lint: build lint-library
	cargo fmt --all --check
	tests/layers/test
	cargo clippy --workspace --all-targets --test package --test upgrade --locked -- -D warnings
	helm=$$($(BIN)/find-tool helm) && "$$helm" lint --strict deploy/helm/lastcall
	actionlint=$$($(BIN)/find-tool actionlint) && "$$actionlint" .github/workflows/*.yml
	go=$$($(BIN)/find-tool go) && cd hook-client/go && CGO_ENABLED=0 "$$go" vet ./... && \
		diff=$$("$$("$$go" env GOROOT)/bin/gofmt" -d .; echo "$$?") && { [ "$$diff" = 0 ] || ! echo "$$diff"; }

# Without its command line, the Rust client has no clap, no nix and no Kubernetes version of its own.
CLIENT_TREE := cargo tree --locked --package lastcall-client --edges normal --prefix none --format '{p} {f}'
COMMAND_LINE_ONLY := '^(clap|nix) |^k8s-openapi .*(v1_|latest|earliest)'
lint-library:
	$(CLIENT_TREE) | grep -E $(COMMAND_LINE_ONLY) > /dev/null
	tree=$$($(CLIENT_TREE) --no-default-features) && ! echo "$$tree" | grep -E $(COMMAND_LINE_ONLY)

# RELEASE is a directory with a release's lastcall, kubectl-lastcall and chart/.
pin:
	@test -d "$(RELEASE)/chart" || ! echo "set RELEASE to a directory with lastcall, kubectl-lastcall and chart/"
	LASTCALL_TEST_PIN=$(abspath $(RELEASE)) cargo test --workspace --locked --test e2e -- --include-ignored \
		released::server released::outputs released::stored::record released::flags released::chart_values

demo: build
	@$(BIN)/demo $(if $(filter-out 0,$(KEEP)),--keep)

SEED ?= $(shell date +%s)
DURATION ?= 10m
MODE ?= strict
VERDICTS ?= 0
FAULTS ?= 0

chaos:
	cargo build --workspace --locked --release --bin chaos --bin lastcall --bin kubectl-lastcall
	$(dir $(BIN))release/chaos --seed=$(SEED) --duration=$(DURATION) --mode=$(MODE) \
		--nodes=24 --verdicts=$(VERDICTS) --faults=$(FAULTS)

model-check:
	cargo test --workspace --locked --test model_check -- --include-ignored --nocapture

bench bench-quick bench-soak bench-large bench-pool bench-drains:
	cargo build --workspace --locked --release --bin bench --bin lastcall --bin kubectl-lastcall --example baseline
	@$(dir $(BIN))release/bench $(or $(patsubst bench-%,%,$(filter bench-%,$@)),full) $(ARGS)

bench-outages:
	@$(MAKE) bench-autoscalers ARGS="--outages --seed=1 --results=$(dir $(BIN))bench-outages $(ARGS)"

bench-autoscalers:
	cargo build --workspace --locked --release --bin bench-autoscalers --bin lastcall --bin kubectl-lastcall
	@$(dir $(BIN))release/bench-autoscalers $(ARGS)

crd: build
	$(BIN)/print-crd > deploy/helm/lastcall/files/crd.json
	$(BIN)/print-crd record > deploy/helm/lastcall/files/record-crd.json

settings: build
	$(BIN)/write-settings

image:
	$(ENGINE) build --file deploy/Dockerfile --tag $(IMAGE) .
