#!/usr/bin/env bash
# Builds a test target, and prints its path. Building needs a network, and running must have none.
set -euo pipefail
. "$(dirname "$0")/env.sh"

cd "$REPO"
cargo test --locked --no-run --test "$1" --message-format json-render-diagnostics |
  jq -er --arg name "$1" 'select(.target.name == $name and .executable).executable'
