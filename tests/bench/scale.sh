#!/usr/bin/env bash
# Runs both sides of the fleet's benchmark at each size, on a new host each. Usage: scale.sh BENCH_BINARY COUNT...
set -euo pipefail
figures=$(mktemp -d) status=0
trap 'rm -rf "$figures"' EXIT
for count in "${@:2}"; do
  for side in fleet plain-fleet; do "$(dirname "$0")/../host.sh" "$1" $side "$count" "$figures" || status=1; done
done
exit $status
