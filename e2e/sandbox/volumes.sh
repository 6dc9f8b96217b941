# shellcheck shell=bash
# The sandbox's default StorageClass: a pool of directories, each emptied and offered again when its claim goes.

VOLUMES=/var/lib/volumes

# Unlike hostPath, `local` honours fsGroup.
storage() {
  local number
  cat <<END
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: standard, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}
provisioner: kubernetes.io/no-provisioner
END
  for number in {1..30}; do
    mkdir -p "$VOLUMES/local-$number"
    cat <<END
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: local-$number}
spec:
  storageClassName: standard
  capacity: {storage: 10Gi}
  accessModes: [ReadWriteOnce]
  local: {path: $VOLUMES/local-$number}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}}
END
  done
}

# The server ends a watch now and then.
recycle_volumes() {
  local name phase
  while true; do
    while read -r name phase; do
      [[ $phase == Released ]] || continue
      find "$VOLUMES/${name:?}" -mindepth 1 -delete
      kubectl patch persistentvolume "$name" --patch '{"spec": {"claimRef": null}}'
    done < <(kubectl get persistentvolumes --watch -o 'jsonpath={.metadata.name} {.status.phase}{"\n"}')
  done
}
