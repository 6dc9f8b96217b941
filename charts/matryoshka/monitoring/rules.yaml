groups:
# Only the leader exports a tenant's series, and the leader can change, so each rule drops the pod's labels.
- name: matryoshka-tenants
  rules:
  # A mistake in the spec makes Ready false while the tenant still serves, so this reads Available.
  - alert: MatryoshkaControlPlaneNotReady
    expr: |
      max by (namespace, name) (matryoshka_control_plane_available) == 0
      unless on (namespace, name) matryoshka_control_plane_asleep == 1
    for: 10m
    labels: {severity: critical}
    annotations:
      summary: A control plane doesn't serve.
      description: "Run: matryoshka status -n {{ $labels.namespace }} {{ $labels.name }}"

  - alert: MatryoshkaControlPlaneDataLost
    expr: max by (namespace, name) (matryoshka_control_plane_up_to_date{reason=~"RootLost|DataLost|QuorumLost"}) == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: A control plane has lost a root key, its data or the quorum of its etcd.
      description: "Run: matryoshka status -n {{ $labels.namespace }} {{ $labels.name }}"

  # A rotation may wait for days, until the nodes have renewed their certificates.
  - alert: MatryoshkaControlPlaneStuck
    expr: |
      max by (namespace, name) (matryoshka_control_plane_up_to_date{reason!~"Asleep|Suspended|Paused|Rotating"}) == 0
      unless on (namespace, name) matryoshka_control_plane_available == 0
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: A control plane serves, but can't reach the state that its spec asks for.
      description: "Run: matryoshka status -n {{ $labels.namespace }} {{ $labels.name }}"

  # A certificate is renewed with a third of its life left. So whatever its lifetime, the renewal is overdue once the
  # expiry time has been unchanged for more than twice the time that remains.
  - alert: MatryoshkaCertificateExpiring
    expr: |
      min by (namespace, name) (matryoshka_control_plane_certificate_expiry_timestamp_seconds) < time()
      or (min by (namespace, name) (matryoshka_control_plane_certificate_expiry_timestamp_seconds) < time() + 3600)
        == min by (namespace, name) (matryoshka_control_plane_certificate_expiry_timestamp_seconds offset 2h)
      or (min by (namespace, name) (matryoshka_control_plane_certificate_expiry_timestamp_seconds) < time() + 86400)
        == min by (namespace, name) (matryoshka_control_plane_certificate_expiry_timestamp_seconds offset 2d)
      or (min by (namespace, name) (matryoshka_control_plane_certificate_expiry_timestamp_seconds) < time() + 7 * 86400)
        == min by (namespace, name) (matryoshka_control_plane_certificate_expiry_timestamp_seconds offset 14d)
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: A control plane's certificate was not renewed.
      description: "The certificate expires at {{ $value | humanizeTimestamp }}. Run: matryoshka status -n {{ $labels.namespace }} {{ $labels.name }}"

  - alert: MatryoshkaBackupFailing
    expr: max by (namespace, name) (matryoshka_control_plane_backed_up{reason!="BackupsDisabled"}) == 0
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: A control plane's backups are failing, or it has no good backup.
      description: "Run: matryoshka backups -n {{ $labels.namespace }}, and read the condition BackedUp of {{ $labels.name }}."

  - alert: MatryoshkaDataAtRisk
    expr: |
      max by (namespace, name) (matryoshka_control_plane_backed_up{reason!~"NoBackup|BackupsDisabled"}) == 0
      unless on (namespace, name) matryoshka_backup_age_seconds < 48 * 3600
    for: 6h
    labels: {severity: critical}
    annotations:
      summary: A control plane's backups keep failing, and it has no good backup from the last two days.
      description: "Run: matryoshka backups -n {{ $labels.namespace }}, and read the condition BackedUp of {{ $labels.name }}."

  # The hour gives a control plane that has just woken time to take a backup.
  - alert: MatryoshkaBackupOld
    expr: |
      min by (namespace, name) (matryoshka_backup_age_seconds) > 25 * 3600
      unless on (namespace, name) matryoshka_control_plane_asleep == 1
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: A control plane's last good backup is over a day old.
      description: "Check spec.backup.schedule, or run: matryoshka backup -n {{ $labels.namespace }} {{ $labels.name }}"

  # The operator defragments at 80%, so a database that stays above that is full of live data.
  - alert: MatryoshkaEtcdNearQuota
    expr: max by (namespace, name, control_plane) (matryoshka_etcd_size_bytes / matryoshka_etcd_quota_bytes) > 0.8
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: An etcd will soon refuse writes.
      description: "{{ $labels.namespace }}/{{ $labels.name }} is at {{ $value | humanizePercentage }} of its quota. Delete data, or raise storage.size."

- name: matryoshka-platform
  rules:
  # Each shard is a Deployment, found by its pods' names. This fires for an hour after a shard loses all its pods.
  - alert: MatryoshkaNoLeader
    expr: |
      max by (namespace, deployment) (
        label_replace(matryoshka_leader or 0 * last_over_time(matryoshka_leader[1h]), "deployment", "$1", "pod", "(.+)-[^-]+-[^-]+")
      ) == 0
      or absent(matryoshka_leader)
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: The operator has no leader, or Prometheus isn't scraping it.
      description: Control planes keep running, but get no certificate renewals, repairs or alerts. Check the operator's pods.

  - alert: MatryoshkaWatchErrors
    expr: sum by (namespace, pod, kind) (rate(matryoshka_watch_errors_total[5m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The operator or the gateway can't watch the host cluster.
      description: "The log of {{ $labels.pod }} says why it can't watch {{ $labels.kind }}."

  - alert: MatryoshkaPassesFailing
    expr: sum by (kind) (matryoshka_resources{outcome="failed"}) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The operator's requests keep failing.
      description: "Each {{ $labels.kind }} with the reason RequestFailed has the error in its Ready condition."

  # Anyone can send invalid data or an unknown hostname, so only connections to a tenant count.
  - alert: MatryoshkaGatewayConnectionsFailing
    expr: |
      sum by (namespace) (rate(matryoshka_gateway_connections_total{outcome=~"unreachable|over_limit|wake_timed_out"}[5m]))
      / sum by (namespace) (rate(matryoshka_gateway_connections_total{outcome=~"unreachable|over_limit|wake_timed_out|routed"}[5m]))
      > 0.05
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: The gateway can't connect clients to their tenants.
      description: "{{ $value | humanizePercentage }} of connections fail. The gateway's log names the tenants."
