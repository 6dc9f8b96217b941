# shellcheck shell=bash
# The sandbox's default StorageClass: a pool of directories on each node, each emptied and offered again when its claim goes.

# create_volumes NODE. Unlike hostPath, `local` honours fsGroup.
create_volumes() {
  local number
  for number in {1..30}; do
    mkdir -p "$(node_directory "$1")/lib/volumes/$1.$number"
    cat <<END
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: $1.$number}
spec:
  storageClassName: standard
  capacity: {storage: 10Gi}
  accessModes: [ReadWriteOnce]
  local: {path: /var/lib/volumes/$1.$number}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [$1]}]}]}}
END
  done | kubectl create -f - >/dev/null
}

recycle_volumes() {
  local name class phase
  while read -r name class phase; do
    [[ $class == standard && $phase == Released ]] || continue
    find "$(node_directory "${name%.*}")/lib/volumes/$name" -mindepth 1 -delete
    kubectl patch persistentvolume "$name" --patch '{"spec": {"claimRef": null}}'
  done < <(kubectl get persistentvolumes --watch -o 'jsonpath={.metadata.name} {.spec.storageClassName} {.status.phase}{"\n"}')
}
