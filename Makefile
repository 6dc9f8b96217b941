# Every target installs the tools that it needs, under ~/.cache/matryoshka.
export PATH := $(PATH):$(HOME)/.cargo/bin
CORE_SCENARIOS := controlplane components failures upstream

.PHONY: demo demo-down test lint unit simulate api monitoring e2e conformance bench bench-operator bench-network bench-hosts bench-sites bench-scale bench-startup bench-crowd bench-waking bench-backups bench-tenfold audit fuzz generate tools
.NOTPARALLEL:

demo:
	@e2e/demo.sh up

demo-down:
	@e2e/demo.sh down

# It never waits for Kubernetes to be built.
test: export PROGRAMS_FALLBACK := packaged
test: lint unit api
	e2e/run.sh $(CORE_SCENARIOS)

lint: tools
	scripts/lint.sh

unit: tools
	scripts/with-tools.sh cargo test --locked

# The lifecycle's simulator, with many more histories than the unit tests run.
simulate: tools
	HISTORIES=$(or $(HISTORIES),100000) scripts/with-tools.sh cargo test --locked --lib lifecycle::tests::simulator

# ONLY=word runs the tests whose names hold the word.
api: export PROGRAMS_FALLBACK := packaged
api: tools
	tests=$$(scripts/test-binary.sh api) && tests/host.sh tests/api.sh "$$tests" $(ONLY)

monitoring: export PROGRAMS_FALLBACK := packaged
monitoring: tools
	scripts/tools.sh prometheus
	binary=$$(scripts/static-binary.sh dev) && tests/host.sh tests/monitoring.sh "$$binary"

# ONLY=scenario runs one.
e2e:
	e2e/run.sh $(ONLY)

# FOCUS=regex runs the tests whose names match. With STORE=shared, the tenant's data is in a shared etcd.
conformance:
	E2E_PROVIDER=namespace e2e/run.sh conformance

# A part that misses a target doesn't keep the others from running.
bench:
	$(MAKE) --keep-going $(addprefix bench-,operator scale network hosts sites startup crowd waking backups tenfold)

bench-operator bench-network bench-hosts bench-sites: tools
	scripts/tools.sh $(if $(filter bench-network,$@),haproxy)
	binary=$$(scripts/static-binary.sh release) && bench=$$(scripts/test-binary.sh bench) && \
	  MATRYOSHKA_BINARY=$$binary tests/host.sh "$$bench" $(@:bench-%=%)

bench-scale: tools
	binary=$$(scripts/static-binary.sh release) && bench=$$(scripts/test-binary.sh bench) && \
	  MATRYOSHKA_BINARY=$$binary tests/bench/scale.sh "$$bench" $(or $(COUNTS),100 1000)

bench-startup bench-crowd bench-waking bench-backups bench-tenfold:
	PROFILE=release E2E_PROVIDER=namespace e2e/run.sh $(@:bench-%=%)

audit: tools
	scripts/tools.sh deny
	scripts/with-tools.sh cargo deny --locked check

# For SECONDS, or a minute. It needs cargo-fuzz and a C++ compiler.
fuzz: tools
	cargo fuzz run --sanitizer none hello -- -max_total_time=$(or $(SECONDS),60) -max_len=20000

generate: tools
	scripts/generate.sh

tools:
	@scripts/tools.sh rust clients
