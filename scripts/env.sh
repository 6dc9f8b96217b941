# shellcheck shell=bash
# shellcheck disable=SC2034 # the scripts that source this file use the variables
# Sourced by every script: where things are, and a few small helpers.
# Everything outside e2e/sandbox also runs on the bash 3.2 and BSD tools of macOS.

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
MATRYOSHKA_CACHE=${MATRYOSHKA_CACHE:-$HOME/.cache/matryoshka}
TOOLS=$MATRYOSHKA_CACHE/tools
TARGET=${CARGO_TARGET_DIR:-$REPO/target}
CURL_IMAGE=docker.io/curlimages/curl:8.11.1
PATH=$TOOLS/clients/bin:$TOOLS/lint/bin:$TOOLS/deny/bin:$PATH:$HOME/.cargo/bin:$TOOLS/bin:/usr/sbin:/sbin

die() { echo "error: $*" >&2; exit 1; }

skipped() { printf '\n*** SKIPPED: %s ***\n\n' "$*" >&2; }

as_root() { if [[ $(id -u) == 0 ]]; then "$@"; else sudo "$@"; fi; }

# shellcheck disable=SC2016 # apt expands it
debian_mirror() { apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -v security | sed -n 1p; }

# wait_for SECONDS COMMAND...: poll until COMMAND succeeds.
wait_for() {
  local deadline=$((SECONDS + $1)) output
  shift
  until output=$("$@" 2>&1); do
    ((SECONDS < deadline)) || die "timed out waiting for: $*"$'\n'"$output"
    sleep "${POLL:-0.2}"
  done
}
