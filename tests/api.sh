#!/usr/bin/env bash
# Runs the API tests. Those that need more than the host are marked as ignored, and run here if what they need is there.
#   api.sh BINARY [FILTER]
set -euo pipefail

"$@"
[[ ${MATRYOSHKA_UPSTREAM:-} ]] || skips+=(--skip upstream)
[[ -x $ETCD_PROGRAMS/etcdutl ]] || skips+=(--skip etcdutl)
"$@" --ignored "${skips[@]}"
