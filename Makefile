CARGO ?= cargo
TARGET = $(abspath $(or $(CARGO_TARGET_DIR),target))
KPUSH = $(TARGET)/debug/kpush
SCRIPTS = .ci/run $(wildcard providers/*) $(addprefix tests/lab/,lab provider demo setup as-root lanes qemu in-guest) $(shell find src templates tests -name '*.sh')

# rustup's programs, which a shell that was started before their installation does not know.
export PATH := $(PATH):$(HOME)/.cargo/bin

.PHONY: build test test-all quick lab qemu lint setup bench dist demo demo-clean
.NOTPARALLEL:

build:
	@tests/lab/setup build
	$(CARGO) build --locked

# All but the lab's long scenarios.
test: quick lab

# Every test.
test-all: export KPUSH_LAB_ALL = 1
test-all: test

# The tests that need no lab.
quick:
	@tests/lab/setup build quick
	$(CARGO) test --locked

# Built as you and run as root. `make lab ONLY=ha::` picks scenarios by name, long ones too.
# The contract suite and the comparison of YAML with kubectl are tests of the library; `ONLY=contract` or `yaml` picks one.
lab:
	@tests/lab/setup build lab
	$(if $(filter-out contract%,$(ONLY)),,$(CARGO) test --locked --lib --config "target.'cfg(unix)'.runner = ['$(CURDIR)/tests/lab/as-root']" -- --ignored --nocapture contract_tests::)
	$(if $(filter-out yaml%,$(ONLY)),,KPUSH_TEST_KUBECTL=$$(KPUSH="$(KPUSH)" tests/lab/as-root tests/lab/lab program kubernetes 1.34.3)/kubectl $(CARGO) test --locked --lib --config "target.'cfg(unix)'.runner = ['$(CURDIR)/tests/lab/as-root']" -- --ignored kubectl_reads_generated_yaml_alike)
	$(if $(ONLY),KPUSH_LAB_ALL=1) $(CARGO) test --locked --test lab --config "target.'cfg(unix)'.runner = ['$(CURDIR)/tests/lab/as-root', '$(CURDIR)/tests/lab/lanes']" -- $(ONLY)

# The lab and `kpush up` in a guest with Debian's kernel and cgroup v2. Optimised, as it may be emulated.
qemu:
	@tests/lab/setup build lab qemu
	$(CARGO) build --locked --release
	@tests/lab/qemu "$(TARGET)/release/kpush"

# --all-targets leaves out a test that plain `cargo test` does not run, so the lab is named.
lint:
	@tests/lab/setup build lint
	$(CARGO) fmt --check
	$(CARGO) clippy --locked --all-targets -- -D warnings
	$(CARGO) clippy --locked --test lab -- -D warnings
	$(CARGO) check --locked
	shellcheck --external-sources $(SCRIPTS)

setup:
	@tests/lab/setup build quick lab lint

# `scale` times two of the library's tests, and the same two of the last release.
SCALES = $(filter scale,$(or $(ONLY),scale))
RELEASED = $(TARGET)/released
release_tests = "$$($(CARGO) test --locked --release --lib --no-run --manifest-path "$1/Cargo.toml" --target-dir "$2" \
	--message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')"

# kpush beside its baselines. `make bench ONLY="job scale" ROUNDS=5` picks benchmarks and their runs.
bench:
	@tests/lab/setup build lab bench
	$(CARGO) build --locked --release
	$(if $(SCALES),mkdir -p "$(RELEASED)" && git archive e6d2fc7 | tar -x -C "$(RELEASED)")
	$(if $(SCALES),KPUSH_BENCH_TESTS=$(call release_tests,$(CURDIR),$(TARGET))) \
	$(if $(SCALES),KPUSH_BENCH_RELEASED_TESTS=$(call release_tests,$(RELEASED),$(RELEASED)/target)) \
	tests/lab/as-root /usr/bin/python3 -B tests/bench "$(TARGET)/release/kpush" $(ONLY) --rounds $(or $(ROUNDS),3)

# An archive for this machine's platform, under target/dist.
dist:
	@tests/lab/setup build
	$(CARGO) build --locked --release
	set -eu; kpush="$(TARGET)/release/kpush"; name=$$("$$kpush" --version | tr ' ' -)-$$(rustc --print host-tuple); \
	out="$(TARGET)/dist/$$name"; rm -rf "$$out"; mkdir -p "$$out/completions"; \
	cp -R "$$kpush" README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs inventory playbooks providers templates "$$out"; \
	"$$kpush" manual "$$out/man"; \
	"$$kpush" schema >"$$out/kpush.schema.json"; \
	"$$kpush" completions bash >"$$out/completions/kpush.bash"; \
	"$$kpush" completions zsh >"$$out/completions/_kpush"; \
	"$$kpush" completions fish >"$$out/completions/kpush.fish"; \
	tar -C "$(TARGET)/dist" -czf "$$out.tar.gz" "$$name"; echo "$$out.tar.gz"

demo: build
	@tests/lab/setup lab
	@tests/lab/demo start "$(KPUSH)"

demo-clean:
	@tests/lab/demo clean
