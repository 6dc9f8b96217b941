#!/usr/bin/env bash
# Runs a command with the project's tools on its PATH.
. "$(dirname "$0")/env.sh"
export PATH
exec "$@"
