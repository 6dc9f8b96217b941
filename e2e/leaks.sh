# shellcheck shell=bash
# That no key or token is in a log, an Event or a status. Every scenario ends with it.

# Private keys as PEM and in base64 at each of the three offsets, age keys, JSON web tokens and bootstrap tokens.
SECRET_SHAPES='PRIVATE KEY-----|UFJJVkFURSBLRVkt|SSVZBVEUgS0VZ|QUklWQVRFIEtFWS0t|AGE-SECRET-KEY-|eyJ[A-Za-z0-9_-]{10,}\.eyJ|[ =":][a-z0-9]{6}\.[a-z0-9]{16}([ "]|$)'

# A line of each key in the namespace, and its passwords and tokens.
known_secrets() {
  host get secrets -o json | jq -r '.items[].data // {} | to_entries[]
    | select(.key | test("key$|^key|token|password|passphrase|SECRET|encryption")) | .key as $key | .value | @base64d
    | if $key == "encryption.yaml" then scan("secret: \"?([^\\s\"]+)")[] else splits("\r?\n") end
    | select(length >= 12 and (test("^(-----|#)") | not))'
}

all_that_is_said() {
  local place pod
  kubectl get events -A -o json | jq -r '.items[].message'
  host get "$(kubectl get crds -o json | jq -r '[.items[].metadata.name, "pods"] | join(",")')" -o json | jq '.items[].status'
  for place in "$NAMESPACE" matryoshka-system; do
    for pod in $(kubectl --namespace "$place" get pods -o name); do
      kubectl --namespace "$place" logs "$pod" --all-containers --prefix 2>/dev/null || true
    done
  done
}

# leaks FILE: the start of each line that has one.
leaks() {
  known_secrets >"$WORK/known-secrets" || return
  { matching -aE "$SECRET_SHAPES" "$1" && matching -aF -f "$WORK/known-secrets" "$1"; } | cut -c-160
}

expect_no_leak() {
  all_that_is_said >"$WORK/said"
  expect '' leaks "$WORK/said"
}
