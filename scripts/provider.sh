#!/usr/bin/env bash
# Writes the files with which clusterctl installs us as a control-plane provider.
#   provider.sh DIRECTORY [HELM_ARGUMENT...]
set -euo pipefail
. "$(dirname "$0")/env.sh"

directory=${1:?give the directory to write to}
label='cluster.x-k8s.io/provider: control-plane-matryoshka'
IFS=. read -r major minor _ < <(sed -n 's/^version: //p' "$REPO/charts/matryoshka/Chart.yaml")
mkdir -p "$directory"

# Our Cluster and Machine would share their short names with Cluster API's. `clusterctl upgrade` deletes every component
# first, which would include the backup store's volume.
manifests=$(helm template matryoshka "$REPO/charts/matryoshka" --namespace matryoshka-system \
  --set apis.devops=false,apis.etcdadm=false,backupStore.enabled=false "${@:2}")

# documents 0|1: those of the shared gateway, or all others. Helm names each document's template in its second line.
documents() {
  awk -v wanted="$1" '/^---$/ {next} /^# Source: / {is_shown = ($0 ~ /templates\/gateway/) == wanted; if (is_shown) print "---"} is_shown' <<<"$manifests"
}

# clusterctl wants a container "manager".
{
  printf 'apiVersion: v1\nkind: Namespace\nmetadata:\n  name: matryoshka-system\n  labels:\n    %s\n' "$label"
  documents 0 | sed -e "s|app.kubernetes.io/managed-by: Helm\$|$label|" -e 's|^      - name: operator$|      - name: manager|'
} >"$directory/control-plane-components.yaml"

# The gateway stays apart, because an upgrade would stop it and recreate its Service, which may get another address.
documents 1 | sed '/app.kubernetes.io\/managed-by: Helm$/d' >"$directory/gateway.yaml"
[[ -s $directory/gateway.yaml ]] || rm "$directory/gateway.yaml"

{
  printf 'apiVersion: clusterctl.cluster.x-k8s.io/v1alpha3\nkind: Metadata\nreleaseSeries:\n'
  for series in $(seq "$minor" -1 $((major == 0))); do
    printf -- '- {major: %s, minor: %s, contract: v1beta2}\n' "$major" "$series"
  done
} >"$directory/metadata.yaml"
cp "$REPO/examples/cluster-api/cluster-template.yaml" "$directory"
