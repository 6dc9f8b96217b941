image:
  # A published chart names its own image here. From a checkout, build the Dockerfile and name yours.
  repository: matryoshka
  # Default: the chart's appVersion.
  tag: ""
  # sha256:…, which pins the tag.
  digest: ""
  pullPolicy: IfNotPresent
# A mirror, as mirror.example/k8s, for every image: this one, and all of the tenants' that name no other. They keep their paths.
imageRegistry: ""
# For the operator's and the gateway's pods, as [{name: …}].
imagePullSecrets: []

# One replica leads, and the others stand by.
replicas: 1
# The leader renews its Lease every retry period, and exits if it can't for the renew deadline. A standby takes over at
# once from a leader that stops cleanly, and after the lease duration from one that goes silent.
leaderElection:
  leaseDurationSeconds: 120
  # Less than the lease duration.
  renewDeadlineSeconds: 90
  # At most a third of the renew deadline.
  retryPeriodSeconds: 2
# How many control planes roll at once for a new release or a change of their class. With 0, none does.
maxRolling: 2
# How many sleeping control planes start at once. The others queue.
maxWaking: 4
# The most routine probes of tenants, etcds, hosts and pools in a second. In a larger fleet each is probed less often.
pollsPerSecond: 1.5
# More operators, each with its own Lease, for the resources whose label matryoshka.onmetal.de/shard has its name. The first serves all others.
shards: []
# Serve only these namespaces, which must exist, with no rights outside them but to read the classes. Default: all.
watchNamespaces: []
# The same for a single one.
watchNamespace: ""
# "*" for all, a kind in lower case to add it, -kind to leave it out.
controllers: ["*"]
log:
  # error, warn, info or debug
  level: info
  # json or text
  format: json
# More arguments for `matryoshka operator`.
extraArgs: []

# Other projects' APIs. Turn one off where its original operator is installed.
apis:
  # Cluster, Machine and ClusterCredential, of devops.k8s.io.
  devops: true
  # EtcdadmConfig, of bootstrap.cluster.x-k8s.io.
  etcdadm: true
  # NodeUnit and NodeGroup, of site.superedge.io, for the host's own Nodes. It gives the operator the right to change them.
  # A tenant's addons.sites doesn't need it.
  sites: false
hosts:
  # The only ranges in which tenants may have the operator dial a host. Default: all but loopback, link-local and metadata addresses.
  allowedRanges: []
  # Put private keys in each ClusterCredential, for tools that read them there.
  inlineCredentials: false

crds:
  # `helm upgrade` updates them and `helm uninstall` leaves them. Turn off if another release owns them.
  install: true
rbac:
  # Give the holders of admin, edit and view the same access to our kinds, and Cluster API access to ControlPlanes.
  aggregate: true
# Reserves the fields that reach the host, such as hostPath, images and flags. docs/security.md has the rules.
admissionPolicy:
  enabled: false
  # The rules whose fields everyone may set: host, privilege, service-account, images, flags, placement, annotations, hold.
  allowed: []
# Refuses to delete a ControlPlane or an Etcd with the annotation matryoshka.onmetal.de/protected, or its namespace. It outlives the release.
deletionProtection:
  enabled: true
# Has the operator keep NetworkPolicies around the tenants' pods.
networkPolicies:
  enabled: false
  # What those pods may dial outside their own namespace: DNS, and public addresses. OpenShift's DNS pods listen on 5353.
  egress:
  - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}, {port: 5353, protocol: UDP}, {port: 5353, protocol: TCP}]
  - to:
    - ipBlock:
        cidr: 0.0.0.0/0
        except: [10.0.0.0/8, 100.64.0.0/10, 127.0.0.0/8, 168.63.129.16/32, 169.254.0.0/16, 172.16.0.0/12, 192.0.0.0/24, 192.168.0.0/16]
    - ipBlock: {cidr: "2000::/3"}
  # More rules, as for an object store, an identity provider or an external etcd on a private address.
  extraEgress: []
# The first three need the Prometheus operator's CRDs, and the labels that your Prometheus selects. See docs/monitoring.md.
metrics:
  # Scrapes the operator and the gateway.
  serviceMonitor:
    enabled: false
    labels: {}
  # The same with no Service. Choose one of the two.
  podMonitor:
    enabled: false
    labels: {}
  # The alerts, as a PrometheusRule.
  rules:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# One address for all tenants with `expose.type: SharedGateway`. Once made, it outlives the release.
gateway:
  enabled: false
  # Required. A tenant gets <name>.<namespace>.<domain>, so point *.<domain> at the gateway's Service.
  domain: ""
  # The Service's port, which clients dial.
  port: 443
  replicas: 2
  # Through each replica.
  connectionsPerTenant: 10000
  service:
    type: LoadBalancer
    annotations: {}
    # With the type NodePort, give the same number here and in `port`.
    nodePort: 0
    loadBalancerClass: ""
    loadBalancerSourceRanges: []
    # Local keeps the clients' addresses for the gateway's log.
    externalTrafficPolicy: ""
  # More arguments for `matryoshka gateway`.
  extraArgs: []
  resources:
    requests:
      cpu: 50m
      memory: 64Mi
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# It idles on far less, but on a busy node a smaller share costs it its Lease.
resources:
  requests:
    cpu: 100m
    memory: 32Mi
# The image's user is 65532, and any other works too.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
