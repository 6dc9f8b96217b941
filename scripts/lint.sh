#!/usr/bin/env bash
# Every check that needs no cluster and is no test of the Rust code.
set -euo pipefail
. "$(dirname "$0")/env.sh"

cd "$REPO"
scripts/tools.sh lint prometheus
cargo fmt --check
cargo clippy --locked --all-targets -- -D warnings
# --all-targets passes over these, even when they are named beside it.
cargo clippy --locked --test api --test bench -- -D warnings
find .ci/run e2e scripts src tests -name artifacts -prune -o \( -name '*.sh' -o -name run \) -exec shellcheck {} +
actionlint .github/workflows/*.yaml
helm lint --strict --quiet charts/matryoshka
helm lint --strict --quiet charts/matryoshka --set apis.sites=true,admissionPolicy.enabled=false,networkPolicies.enabled=true
helm lint --strict --quiet charts/matryoshka --set watchNamespace=team,metrics.podMonitor.enabled=true,crds.install=false \
  --set gateway.enabled=true,gateway.domain=example.test,apis.devops=false,apis.etcdadm=false
helm lint --strict --quiet charts/matryoshka --set=metrics.{serviceMonitor,rules,dashboard}.enabled=true --set 'shards={a,b}'
"$TOOLS/prometheus/bin/promtool" check rules --lint-fatal charts/matryoshka/monitoring/rules.yaml
"$TOOLS/prometheus/bin/promtool" test rules tests/alerts.yaml

version=$(cargo pkgid | sed 's/.*[#@]//')
[[ $(grep -cE "^(version|appVersion): $version\$" charts/matryoshka/Chart.yaml) == 2 ]] ||
  die "set version and appVersion in Chart.yaml to $version, as in Cargo.toml"
scripts/generate.sh --check
scripts/check-build-context.sh
