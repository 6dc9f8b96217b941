# Runs the function `step` once per `digest`, under a host-wide lock, and to completion even if the connection drops.
# If the step is already done, the function `recheck` runs instead, if the script has one.

STATE=/var/lib/matryoshka
LOCK=/run/matryoshka.lock

has() { command -v "$1" >/dev/null; }

fail() { echo "$*" >&2; exit 1; }

is_same() { [[ -f $1 && -f $2 && $(sha256sum <"$1") == "$(sha256sum <"$2")" ]]; }

is_tracked() { grep -qsxF -- "$1" $STATE/made; }

# track PATH: backs up PATH, so that the reset can remove it and restore the original.
track() {
  is_tracked "$1" && return
  [[ ! -e $1 ]] || cp -a --parents -- "$1" $STATE/before
  printf '%s\n' "$1" >>$STATE/made
}

# put PATH MODE <CONTENT
put() {
  [[ ! -d $1 ]] || fail "$1 is a directory"
  mkdir -p -- "${1%/*}/"
  track "$1"
  install -m "$2" /dev/stdin "$1.new"
  mv -f -- "$1.new" "$1"
}

put_files() {
  set -- "${files[@]}"
  while (($#)); do
    printf %s "$3" | base64 -d | put "$1" "$2"
    shift 3
  done
}

# fetch URL CHECKSUM_URL FILE: the checksum file holds either one checksum, or lines of checksum and file name.
fetch() {
  local get=(curl --fail --silent --show-error --location --retry 2 --connect-timeout 20 --globoff) sums sum
  [[ ! $download_proxy ]] || get+=(--proxy "$download_proxy")
  if [[ $download_authority ]]; then
    printf %s "$download_authority" >$STATE/downloads.crt
    get+=(--cacert "$STATE/downloads.crt")
  fi
  sums=$("${get[@]}" --url "$2") || fail "couldn't fetch $2"
  "${get[@]}" --url "$1" --output "$3" || fail "couldn't fetch $1"
  sum=$(sha256sum <"$3" | cut -c-64)
  grep -qE "^$sum(\$|[[:space:]]+\*?(.*/)?${1##*/})" <<<"${sums//$'\r'/}" || fail "$1 doesn't match its checksum in $2"
}

architecture() { uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/'; }

# Prints the version, or nothing if the host has no containerd.
installed_containerd() { containerd --version 2>/dev/null | awk '{sub(/^v/, "", $3); print $3}' || true; }

# A host's own containerd is left to its package manager. One that the operator installed is raised along with Kubernetes.
needs_containerd() {
  local oldest=1.6
  if is_tracked /usr/local/bin/containerd && [[ $(cat $STATE/version 2>/dev/null) != "$version" ]]; then oldest=$containerd_version; fi
  ! printf '%s\n' "$oldest" "$(installed_containerd)" | sort -VC
}

has_joined() { [[ -e /etc/kubernetes/kubelet.conf && ! -e $STATE/joining ]]; }

# Records the Machine that owns this host. Fails if another Machine or another cluster already has the host.
claim_host() {
  if [[ -s $STATE/owner ]]; then
    [[ $(<$STATE/owner) == "$owner" ]] || fail "the host belongs to $(<$STATE/owner). Delete that Machine first"
    return
  fi
  if [[ -e /etc/kubernetes/kubelet.conf && $(cat /etc/kubernetes/pki/ca.crt) != "${authority%$'\n'}" ]]; then
    fail "the host is a node of another cluster. Run kubeadm reset on it first"
  fi
  install -d -m 700 $STATE $STATE/{before,done,logs}
  touch $STATE/made
  echo "$owner" >$STATE/owner
}

main() {
  set -eo pipefail
  umask 022
  cd /
  export PATH=$bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C
  [[ $name != Reset || $(cat $STATE/owner 2>/dev/null) == "$owner" ]] || exit 0
  exec 9>>$LOCK
  # The lock file holds the PID of a `timeout` process, which forwards the signal to its whole step.
  flock -n 9 || { [[ $name != Reset ]] || kill "$(<$LOCK)" || true; flock 9; }
  echo $PPID >$LOCK
  claim_host
  if [[ $(cat "$STATE/done/$name" 2>/dev/null) == "$digest" ]]; then
    ! declare -F recheck >/dev/null || recheck </dev/null
    exit 0
  fi
  rm -f "$STATE/done/$name"
  trap 'tail -c 4000 "$STATE/logs/$name" 2>/dev/null || true' EXIT
  (step) </dev/null >"$STATE/logs/$name" 2>&1 9>&-
  [[ ! -d $STATE ]] || echo "$digest" >"$STATE/done/$name"
}
