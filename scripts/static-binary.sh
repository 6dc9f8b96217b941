#!/usr/bin/env bash
# Builds the binary as the Dockerfile does, and prints its path. Usage: static-binary.sh dev|release
set -euo pipefail
. "$(dirname "$0")/env.sh"

cd "$REPO"
# Packed relocations leave fewer pages to read at each start.
cargo rustc --locked --profile "$1" --bin matryoshka -- -C target-feature=+crt-static -C link-arg=-Wl,-z,pack-relative-relocs
# The next ordinary build replaces Cargo's copy.
install -D "$TARGET/${1/dev/debug}/matryoshka" "$TARGET/static/$1/matryoshka"
echo "$TARGET/static/$1/matryoshka"
