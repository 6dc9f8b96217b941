#!/usr/bin/env bash
# Runs the fleet benchmark at each size, for the operator and for a plain client, each time in a new host cluster.
# Usage: scale.sh BENCH_BINARY COUNT...
set -euo pipefail
figures=$(mktemp -d) status=0
trap 'rm -rf "$figures"' EXIT
for count in "${@:2}"; do
  for side in fleet plain-fleet; do "$(dirname "$0")/../host.sh" "$1" $side "$count" "$figures" || status=1; done
done
exit $status
