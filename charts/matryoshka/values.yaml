image:
  # The published chart sets its own image here. If you install from a checkout, build the Dockerfile and set your
  # image.
  repository: matryoshka
  # Default: the chart's appVersion.
  tag: ""
  # Pins the image to a digest, such as sha256:….
  digest: ""
  pullPolicy: IfNotPresent
# A mirror, such as mirror.example/k8s, for the operator's image and all default tenant images. Image paths stay the
# same.
imageRegistry: ""
# Pull secrets for the pods of the operator, the gateway and the backup store, such as [{name: …}].
imagePullSecrets: []

# The number of operator pods. One is the leader, and the others are standbys.
replicas: 1
# The leader renews its Lease every retry period, and exits if it can't renew within the renew deadline. A standby takes
# over immediately if the leader stops cleanly, and otherwise after the lease duration.
leaderElection:
  leaseDurationSeconds: 120
  # Must be less than the lease duration.
  renewDeadlineSeconds: 90
  # Must be at most a third of the renew deadline.
  retryPeriodSeconds: 2
# How many control planes may be updated at once after an operator upgrade or a class change. 0 pauses these updates.
maxRolling: 2
# How many sleeping control planes may wake at once. The others wait in a queue.
maxWaking: 4
# The maximum rate of periodic health checks. With many tenants, etcds, SSH hosts and pools, each is checked less often.
pollsPerSecond: 1.5
# Names of extra operators, each with its own Lease. Each reconciles the resources whose label
# matryoshka.onmetal.de/shard is its name. The main operator reconciles all other resources.
shards: []
# Watch only these namespaces, which must exist. Outside them, the operator may only use ControlPlaneClasses and the
# chart's own objects. Default: all namespaces.
watchNamespaces: []
# Like watchNamespaces, for a single namespace.
watchNamespace: ""
# The controllers to run: "*" for all, a kind in lower case to include one, or -kind to exclude one.
controllers: ["*"]
log:
  # error, warn, info or debug
  level: info
  # json or text
  format: json
# Extra arguments for `matryoshka operator`.
extraArgs: []

# APIs of other projects that the operator implements. Disable one if its original operator is installed.
apis:
  # Cluster, Machine and ClusterCredential, of devops.k8s.io.
  devops: true
  # EtcdadmConfig, of bootstrap.cluster.x-k8s.io.
  etcdadm: true
  # NodeUnit and NodeGroup, of site.superedge.io, for the host cluster's Nodes. This lets the operator modify those
  # Nodes. A tenant's addons.sites works without it.
  sites: false
hosts:
  # The IP ranges that tenants' SSH hosts must be in. Default: any address except loopback, link-local and cloud
  # metadata addresses. Most of the host cluster's own addresses are refused too: see docs/hosts.md.
  allowedRanges: []
  # Put private keys in each ClusterCredential, for tools that read them there.
  inlineCredentials: false

crds:
  # Install the CRDs. `helm upgrade` updates them, and `helm uninstall` keeps them. Disable this if another release owns
  # them.
  install: true
rbac:
  # Extend the built-in admin, edit and view roles to matryoshka's kinds, and give Cluster API access to ControlPlanes.
  aggregate: true
  # The ServiceAccounts of Cluster API's bootstrap providers, as NAMESPACE/NAME. They may read ControlPlanes.
  bootstrapProviders: [capi-kubeadm-bootstrap-system/capi-kubeadm-bootstrap-manager]
# Keeps users who may not create pods from setting fields that affect the host cluster, such as hostPath, images and
# flags. The tenant role exists only with this policy. See docs/security.md.
admissionPolicy:
  enabled: true
  # Rules to turn off, so that everyone may set their fields. Choose from host, privilege, service-account, images,
  # flags, placement, annotations, secrets, network and hold.
  allowed: []
# Rejects the deletion of a ControlPlane, an Etcd or a Cluster with the annotation matryoshka.onmetal.de/protected, of an
# Etcd that other namespaces use, of their namespace, and of a running ControlPlane's root Secrets. These policies remain
# after `helm uninstall`. Until then, the backup store's volume claim, key and namespace are protected too.
deletionProtection:
  enabled: true
networkPolicies:
  # Lets only a control plane's own pods and the operator reach its etcd.
  protectEtcd: true
  # Also protects every other Etcd, and limits what the control plane pods may dial.
  enabled: false
  # The traffic that may leave a tenant's namespace: DNS, and public addresses. OpenShift's DNS pods listen on 5353.
  egress:
  - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}, {port: 5353, protocol: UDP}, {port: 5353, protocol: TCP}]
  - to:
    - ipBlock:
        cidr: 0.0.0.0/0
        except: [10.0.0.0/8, 100.64.0.0/10, 127.0.0.0/8, 168.63.129.16/32, 169.254.0.0/16, 172.16.0.0/12, 192.0.0.0/24, 192.168.0.0/16]
    - ipBlock: {cidr: "2000::/3"}
  # Extra egress rules, such as for an object store, an identity provider or an external etcd on a private address.
  extraEgress: []
# serviceMonitor, podMonitor and rules need the Prometheus operator's CRDs, and the labels that your Prometheus selects.
# See docs/monitoring.md.
metrics:
  # Scrapes the operator and the gateway.
  serviceMonitor:
    enabled: false
    labels: {}
  # Like serviceMonitor, but needs no Service. Enable only one of the two.
  podMonitor:
    enabled: false
    labels: {}
  # The alerts, as a PrometheusRule.
  rules:
    enabled: false
    labels: {}
    # The page that each alert's runbook_url links to. The published chart sets its own copy of this file here.
    runbookURL: docs/runbooks.md
  # The Grafana dashboard, as a ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# The platform's backup store, which holds every control plane's daily backups. See docs/backup-store.md. Without it,
# only control planes that have spec.backup are backed up.
backupStore:
  enabled: true
  # The most that the backups of one namespace may take. On a volume, a namespace also gets at most half of the room.
  quota: 20Gi
  # How long a backup's files stay after its Backup or its namespace has been deleted.
  keepDeleted: 168h
  # The store's volume claim, which remains after `helm uninstall`.
  volume:
    size: 10Gi
    # Default: the default StorageClass.
    storageClassName: ""
  # A bucket to use instead of the volume, with the fields of a ControlPlane's spec.backup.store.s3. Its Secrets are in
  # the chart's namespace. For example: {bucket: backups, endpoint: "https://s3.example", credentialsSecret: {name: s3}}
  s3: {}
  # A role that the store assumes with a token of its own ServiceAccount, instead of s3.credentialsSecret.
  role:
    arn: ""
    audience: sts.amazonaws.com
    # An https URL. Default: Amazon's STS in the bucket's region.
    stsEndpoint: ""
  resources:
    requests:
      cpu: 10m
      memory: 32Mi
  # The next three default to the operator's.
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The shared gateway: one address for all tenants with `expose.type: SharedGateway`. It remains after `helm uninstall`.
gateway:
  enabled: false
  # Required. A tenant gets <name>.<namespace>.<domain>, so point *.<domain> at the gateway's Service.
  domain: ""
  # The Service's port, which clients connect to.
  port: 443
  replicas: 2
  # The maximum number of connections per tenant through each replica.
  connectionsPerTenant: 10000
  service:
    type: LoadBalancer
    annotations: {}
    # If the type is NodePort, set this and `gateway.port` to the same number.
    nodePort: 0
    loadBalancerClass: ""
    loadBalancerSourceRanges: []
    # Set this to Local to see the clients' real addresses in the gateway's log.
    externalTrafficPolicy: ""
  # Extra arguments for `matryoshka gateway`.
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

# The idle operator uses far less CPU, but with a smaller request it can lose its Lease on a busy node.
resources:
  requests:
    cpu: 100m
    memory: 32Mi
# The image runs as user 65532 by default. Any other user works too.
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
