#!/usr/bin/env bash
# Checks in seconds that the files which the Dockerfile copies are all that Cargo needs. Run it after a build of the binary.
set -euo pipefail
. "$(dirname "$0")/env.sh"

cd "$REPO"
context=$(mktemp -d)
trap 'rm -rf "$context"' EXIT
[[ $(sed -n 1p .dockerignore) == '*' ]] || die ".dockerignore must start with *, and then name what the build needs"

stage=0
while read -ra words; do
  [[ ${words[0]:-} != FROM ]] || stage=$((stage + 1))
  [[ ${words[0]:-} == COPY && ${words[1]} != --from=* ]] || continue
  last=$((${#words[@]} - 1))
  for source in "${words[@]:1:last-1}"; do
    grep -qxF "!$source" .dockerignore || die "the Dockerfile copies $source; add !$source to .dockerignore"
    ((stage > 1)) || cp -R "$source" "$context/${words[last]}"
  done
done <Dockerfile

cargo metadata --no-deps --offline --format-version 1 --manifest-path "$context/Cargo.toml" >/dev/null ||
  die "Cargo can't read its manifest with only the files that the Dockerfile copies"
# rustc lists each file that it read, also those of include_str!.
for file in Cargo.lock $(cut -d: -f2 "$TARGET/debug/matryoshka.d"); do
  [[ -e $context/${file#"$REPO/"} ]] || die "the build reads $file, which the Dockerfile doesn't copy"
done
