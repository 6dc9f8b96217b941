#!/usr/bin/env bash
# Runs a command beside a real etcd, kube-apiserver and kube-controller-manager with our CRDs. All are
# in a network with no way out, and end with the command. There is no node, so pods never start.
set -euo pipefail
. "$(dirname "$0")/../scripts/env.sh"
. "$REPO/scripts/versions.sh"

if [[ ${1:-} != --inside ]]; then
  [[ $(uname) == Linux ]] || { skipped "$1 needs Linux's network namespaces"; exit; }
  "$REPO/scripts/tools.sh" clients netns proxy "etcd-$ETCD_VERSION" {control-plane,kubectl}-"$KUBE_VERSION"
  HOST_DIRECTORY=$(mktemp -d)
  export HOST_DIRECTORY
  trap 'rm -rf "$HOST_DIRECTORY"' EXIT
  unshare --map-root-user --net --pid --fork --kill-child --mount-proc "$0" --inside "$@"
  exit
fi

. "$REPO/scripts/pki.sh"
unset {http,https,all,no}_proxy {HTTP,HTTPS,ALL,NO}_PROXY
export PATH KUBECONFIG=$HOST_DIRECTORY/admin.conf
export KUBECACHEDIR=$HOST_DIRECTORY/cache ETCD_PROGRAMS
ip link set lo up

cd "$HOST_DIRECTORY"
new_roots
new_certificate apiserver /CN=apiserver IP:127.0.0.1,DNS:kubernetes
new_kubeconfig admin /O=system:masters/CN=admin https://127.0.0.1:6443
# The operator alone uses a service account, so the audit log holds its writes and no others.
cat >audit.yaml <<END
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
- {level: None, resources: [{group: coordination.k8s.io}]}
- {level: Metadata, userGroups: ["system:serviceaccounts"], verbs: [create, update, patch, delete]}
END

"$ETCD_PROGRAMS/etcd" --data-dir etcd --unsafe-no-fsync --quota-backend-bytes 8000000000 --listen-peer-urls http://127.0.0.1:2380 \
  --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 >etcd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 192.0.2.1 --endpoint-reconciler-type none \
  --service-cluster-ip-range 10.96.0.0/16,fd00:96::/108 --authorization-mode RBAC --client-ca-file ca.crt \
  --enable-admission-plugins OwnerReferencesPermissionEnforcement \
  --tls-cert-file apiserver.crt --tls-private-key-file apiserver.key --service-account-issuer https://host \
  --service-account-key-file sa.key --service-account-signing-key-file sa.key \
  --audit-policy-file audit.yaml --audit-log-path audit.log >apiserver.log 2>&1 &
(wait_for 120 kubectl get --raw /readyz) || die "$(tail apiserver.log)"

# A client-side apply, whose annotation must fit in 256 KiB. It goes first, so that the garbage
# collector knows the kinds from its start.
kubectl apply -f "$REPO/crds" >/dev/null
wait_for 60 kubectl get -f "$REPO/examples/components" --ignore-not-found
kube-controller-manager --kubeconfig admin.conf --leader-elect=false --secure-port 0 \
  --kube-api-qps 500 --kube-api-burst 1000 --flex-volume-plugin-dir volumes --service-account-private-key-file sa.key \
  --controllers deployment,replicaset,statefulset,garbagecollector,namespace,serviceaccount,serviceaccount-token,resourcequota,pvc-protection \
  >controller-manager.log 2>&1 &
wait_for 120 kubectl get serviceaccount default

cd "$REPO"
"${@:2}"
