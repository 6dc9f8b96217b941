# shellcheck shell=bash
# From a Cluster and Machines alone, hosts become nodes over SSH, follow an upgrade, and are left clean.

. "$REPO/e2e/hosts.sh"
. "$REPO/e2e/proxy.sh"
BARE=11 EQUIPPED=12

prepare() {
  prepare_hosts
  "$REPO/scripts/tools.sh" proxy
  load_control_plane_images "$OLD_VERSION"
  load_control_plane_images "$KUBE_VERSION"
}

clean_up() {
  abandon_machines
  in_sandbox host_down $BARE
  in_sandbox host_down $EQUIPPED
}

tenant() { within site "$@"; }

# machine NAME N LOGIN [MORE_FIELDS]
machine() { devops Machine "$1" "clusterName: site, machine: {ip: 10.250.0.$2, $3}, ${4:-}"; }

SUDOER='username: admin, credentialsSecret: {name: password}'

scenario() {
  install_chart
  restricted_namespace "$NAMESPACE"
  offer_downloads "docker.io/library/matryoshka:$IMAGE_TAG"
  devops Cluster site "clusterType: hosted, version: $OLD_VERSION, publicAlternativeNames: [api.site.test], $HOST_SETTINGS,
    clusterCIDR: 10.245.0.0/16, properties: {maxNodePodNum: 64}, upgrade: {mode: Manual}, deletionPolicy: Delete,
    features: {ha: {thirdParty: {vip: $NODE_IP, vport: 30446}}, files: [$NETWORK_FILE], hooks: {postInstall: 'echo ran >>/tmp/hook'}},
    apiServerExtraArgs: {audit-policy-file: /etc/kubernetes/audit-policy.yaml, audit-log-path: /var/log/kubernetes/audit.log},
    controlPlane: {addons: {$KUBE_PROXY}}"
  in_sandbox bare_host_up $BARE
  add_sudoer $BARE
  in_sandbox equipped_host_up $EQUIPPED "$OLD_VERSION"
  authorize_key $EQUIPPED /root
  traces $BARE >"$WORK/bare"
  traces $EQUIPPED >"$WORK/equipped"
  start_private_site "${DOWNLOADS_URL##*:}"
  eventually prints Running standing cluster/site

  faults
  joining
  expect_use_of_proxy
  changed_key
  upgrade
  deletion
}

faults() {
  step "an unreachable host, a wrong password and a failing hook are named, and harm nothing"
  machine absent 99 "$SUDOER"
  machine bare $BARE 'username: admin, password: wrong'
  eventually prints 'Initializing: HostUnreachable: EnsureConnection: port 22 of 10.250.0.99: *' standing machine/absent
  eventually prints '*LoginRefused: EnsureConnection: the host refused the key or password of user "admin"' standing machine/bare
  machine bare $BARE "$SUDOER" "feature: {hooks: {preInstall: 'echo no disk >&2; exit 3'}}"
  eventually prints 'Initializing: StepFailed: EnsurePreInstallHook: exit code 3: no disk' standing machine/bare
  expect 'FailedProcess: exit code 3: no disk' condition EnsurePreInstallHook machine/bare

  step "a host whose cgroups the kubelet would refuse is named before anything is installed"
  machine bare $BARE "$SUDOER" "kubeletExtraArgs: {fail-cgroupv1: 'true'}"
  eventually prints 'Initializing: StepFailed: EnsurePreflight: *cgroup v1*' standing machine/bare

  step "a hook that hangs doesn't hold deletion up"
  machine bare $BARE "$SUDOER" "feature: {hooks: {preInstall: 'sleep 1000'}}"
  eventually on $BARE pgrep -x sleep
  host delete machine absent bare --timeout 60s >/dev/null
  expect_failure '' on $BARE pgrep -x sleep
  diff "$WORK/bare" <(traces $BARE)
}

joining() {
  step "a bare host joins, with downloads through a proxy, while the operator is killed"
  machine bare $BARE "$SUDOER, labels: {site: north}, taints: [{key: old, effect: PreferNoSchedule}]" \
    "downloads: {kubernetes: '$PRIVATE_SITE/kubernetes', proxy: '$PROXY_URL', certificateAuthority: $(jq -Rs . "$WORK/site/ca.crt")},
     kubeletExtraArgs: {provider-id: \"x://a b'\\\"\$(c)%H\$HOME\"}"
  POLL=0.05 wait_for "$PATIENCE" test -e "$MATRYOSHKA_CACHE/clusters/$CLUSTER/hosts/$BARE/root/var/lib/matryoshka/joining"
  kill_operator
  eventually prints Running standing machine/bare
  expect ran on $BARE cat /tmp/hook
  expect "True v$OLD_VERSION north old 64 x://a b'\"\$(c)%H\$HOME" tenant get node 10.250.0.$BARE -o \
    'jsonpath={.status.conditions[-1].status} {.status.nodeInfo.kubeletVersion} {.metadata.labels.site} {.spec.taints[*].key} {.status.capacity.pods} {.spec.providerID}'
  expect "10.250.0.$BARE Debian* containerd://$CONTAINERD_VERSION*" field machine/bare '.status.addresses[0].address} {.status.machineInfo.osImage} {.status.machineInfo.containerRuntimeVersion'
  tenant create deployment work --image "$CURL_IMAGE" -- sh -c 'trap exit TERM; echo working; sleep 10000 & wait' >/dev/null
  eventually prints working tenant logs deployment/work

  step "a host with its own containerd and kubelet fetches neither, and no second Machine gets it"
  local log=$MATRYOSHKA_CACHE/clusters/$CLUSTER/logs/downloads.log
  machine equipped $EQUIPPED 'credentialsSecret: {name: key}' 'upgrade: {mode: Auto}'
  eventually prints Running standing machine/equipped
  expect '' matching -E "^10.250.0.$EQUIPPED .* /(kubernetes|containerd|runc)/" "$log"
  # The bare one's came through the proxy, which is on the node.
  expect '*kubelet.sha256*' grep "^$NODE_IP " "$log"
  machine rival $EQUIPPED 'credentialsSecret: {name: key}'
  eventually prints "*the host belongs to Machine $NAMESPACE/equipped *" standing machine/rival
  host delete machine rival >/dev/null
  expect Running standing machine/equipped
  expect 'True' tenant get node 10.250.0.$EQUIPPED -o 'jsonpath={.status.conditions[-1].status}'

  step "a flag that the kubelet refuses is taken back"
  patch machine/equipped 'spec: {kubeletExtraArgs: {no-such-flag: x}}'
  eventually prints 'Running: StepFailed: EnsureKubelet: *old ones are back*no-such-flag*' standing machine/equipped
  patch machine/equipped 'spec: {kubeletExtraArgs: null}'
  eventually prints Running standing machine/equipped
  expect_failure '' on $EQUIPPED grep -r no-such-flag /etc/systemd/system

  step "labels and taints follow the spec, a deleted Node comes back, and the Cluster adds the nodes up"
  patch machine/bare 'spec: {machine: {labels: {site: null, rack: a}, taints: null}}'
  eventually prints '/a/' tenant get node 10.250.0.$BARE -o 'jsonpath={.metadata.labels.site}/{.metadata.labels.rack}/{.spec.taints}'
  tenant delete node 10.250.0.$EQUIPPED >/dev/null
  eventually tenant wait --for condition=Ready node/10.250.0.$EQUIPPED
  eventually prints '128 [1-9]*m 10.245.255.10' field cluster/site '.status.resource.capacity.pods} {.status.resource.allocated.cpu} {.status.dnsIP'
  expect "$NODE_IP api.site.test # matryoshka" on $BARE grep site.test /etc/hosts

  step "names that cloud-init would erase in a boot come back with the kubelet"
  # shellcheck disable=SC2016 # the host's shell expands it
  on $BARE sh -ec 'kept=$(grep -v site.test /etc/hosts); echo "$kept" >/etc/hosts; systemctl restart kubelet'
  expect "$NODE_IP api.site.test # matryoshka" on $BARE grep site.test /etc/hosts
}

changed_key() {
  step "a changed host key stops all logins until the spec names it"
  on $BARE sh -c 'cp -a /etc/ssh /tmp/ssh && rm /etc/ssh/ssh_host_* && ssh-keygen -A && systemctl restart ssh' >/dev/null
  host annotate machine bare k8s.io/step.restore=EnsurePostInstallHook >/dev/null
  eventually prints 'Running: HostKeyChanged: EnsureConnection: the host presented the ssh-ed25519 key SHA256:*' standing machine/bare
  expect 'Ready: *' readiness machine/bare
  expect ran on $BARE cat /tmp/hook
  patch machine/bare "spec: {machine: {hostKeys: ['$(ssh-keyscan -t rsa 10.250.0.$BARE 2>/dev/null)']}}"
  eventually prints $'ran\nran' on $BARE cat /tmp/hook
  eventually prints Running standing machine/bare
  on $BARE sh -c 'cp -a /tmp/ssh /etc && systemctl restart ssh'
  patch machine/bare "spec: {machine: {hostKeys: ['$(on $BARE cat /etc/ssh/ssh_host_ecdsa_key.pub)']}}"
}

upgrade() {
  step "an upgrade takes one node at a time, by each one's mode, and waits for disruption budgets"
  tenant create deployment guarded --image "$CURL_IMAGE" --replicas 0 -- sh -c 'trap exit TERM; sleep 10000 & wait' >/dev/null
  tenant patch deployment guarded --patch "spec: {replicas: 1, template: {spec: {nodeSelector: {kubernetes.io/hostname: 10.250.0.$EQUIPPED}}}}" >/dev/null
  tenant create poddisruptionbudget guarded --selector app=guarded --min-available 1 >/dev/null
  tenant rollout status deployment/guarded --request-timeout 0 --timeout "${PATIENCE}s" >/dev/null
  patch cluster/site "spec: {version: $KUBE_VERSION}"
  eventually prints 'Running: Provisioning: EnsureUpgrade: draining: pod default/guarded-*disruption budget*' standing machine/equipped
  eventually prints "Ready: *ready at v$OLD_VERSION*need-upgrade" readiness machine/bare
  tenant label node 10.250.0.$BARE platform.k8s.io/need-upgrade= >/dev/null
  eventually prints 'Running: WaitingForTurn: *Machine/equipped' standing machine/bare
  step "a pod that isn't ready holds the next node, until maxUnready allows it"
  tenant run stuck --image "$CURL_IMAGE" --overrides '{"spec": {"nodeSelector": {"no": "node"}}}' >/dev/null
  tenant delete poddisruptionbudget guarded >/dev/null
  eventually prints 'Running: Provisioning: EnsureNodeReady: * default/stuck, *maxUnready allows 0' standing machine/equipped
  expect 'Running: WaitingForTurn: *' standing machine/bare
  patch cluster/site 'spec: {upgrade: {strategy: {maxUnready: 1}}}'
  eventually prints "v$KUBE_VERSION v$KUBE_VERSION" field machines.devops.k8s.io '.items[*].status.machineInfo.kubeletVersion'
  eventually prints Running standing machine/bare
  expect '' tenant get nodes -o 'jsonpath={..unschedulable}{..labels.platform\.k8s\.io/need-upgrade}'
  expect working tenant logs deployment/work
  expect "Kubernetes v$KUBE_VERSION" on $BARE kubelet --version
}

all_but_backups() { host get matryoshka,clustercredentials -o name | matching -v "^backup\."; }

deletion() {
  step "no password or token is in a log or a status"
  { platform logs deployment/matryoshka; host get machines.devops.k8s.io,clusters.devops.k8s.io,clustercredentials,events -o yaml; } >"$WORK/told"
  on $BARE journalctl >>"$WORK/told"
  expect '' matching -E -e '[$][(]a[)]|PRIVATE KEY|pass phrase|[ "=][a-z0-9]{6}[.][a-z0-9]{16}\b' "$WORK/told"

  step "deleting a Machine drains and removes its Node, and leaves the host as it was"
  host delete machine bare --timeout "${PATIENCE}s" >/dev/null
  expect node/10.250.0.$EQUIPPED tenant get nodes -o name
  diff "$WORK/bare" <(traces $BARE)
  eventually prints working tenant logs deployment/work
  step "and so does deleting the Cluster"
  host delete cluster site --timeout "${PATIENCE}s" >/dev/null
  diff "$WORK/equipped" <(traces $EQUIPPED)
  eventually prints '' all_but_backups
}
