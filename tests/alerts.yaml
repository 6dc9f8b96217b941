# For `promtool test rules`. Time starts at 0.
rule_files: [../charts/matryoshka/monitoring/rules.yaml]
evaluation_interval: 5m
tests:
- name: an unavailable control plane pages across a change of leader, unless it sleeps or soon recovers
  interval: 1m
  input_series:
  - {series: 'matryoshka_control_plane_available{namespace="a",name="down",pod="old"}', values: 0x5 stale}
  - {series: 'matryoshka_control_plane_available{namespace="a",name="down",pod="new"}', values: _x5 0x20}
  - {series: 'matryoshka_control_plane_asleep{namespace="a",name="down"}', values: 0x20}
  - {series: 'matryoshka_control_plane_available{namespace="b",name="down"}', values: 0x20}
  - {series: 'matryoshka_control_plane_asleep{namespace="b",name="down"}', values: 1x20}
  - {series: 'matryoshka_control_plane_available{namespace="a",name="mended"}', values: 0x8 1x12}
  alert_rule_test:
  - {alertname: MatryoshkaControlPlaneNotReady, eval_time: 9m}
  - alertname: MatryoshkaControlPlaneNotReady
    eval_time: 11m
    exp_alerts:
    - exp_labels: {severity: critical, namespace: a, name: down}
      exp_annotations: {summary: A control plane doesn't serve., description: "Run: matryoshka status -n a down"}

- name: a serving control plane with a mistake in its spec warns and doesn't page, even if the reason changes
  interval: 1m
  input_series:
  - {series: 'matryoshka_control_plane_ready{namespace="a",name="typo"}', values: 0x40}
  - {series: 'matryoshka_control_plane_available{namespace="a",name="typo"}', values: 1x40}
  - {series: 'matryoshka_control_plane_up_to_date{namespace="a",name="typo",reason="InvalidSpec"}', values: 0x15 stale}
  - {series: 'matryoshka_control_plane_up_to_date{namespace="a",name="typo",reason="Crashing"}', values: _x16 0x24}
  - {series: 'matryoshka_control_plane_up_to_date{namespace="a",name="rotating",reason="Rotating"}', values: 0x40}
  - {series: 'matryoshka_control_plane_up_to_date{namespace="a",name="rolled",reason="RollingOut"}', values: 0x20 stale}
  alert_rule_test:
  - {alertname: MatryoshkaControlPlaneNotReady, eval_time: 35m}
  - {alertname: MatryoshkaControlPlaneDataLost, eval_time: 35m}
  - {alertname: MatryoshkaControlPlaneStuck, eval_time: 25m}
  - alertname: MatryoshkaControlPlaneStuck
    eval_time: 35m
    exp_alerts:
    - exp_labels: {severity: warning, namespace: a, name: typo}
      exp_annotations:
        summary: A control plane serves, but can't reach the state that its spec asks for.
        description: "Run: matryoshka status -n a typo"

- name: a lost root key pages even while the control plane serves
  interval: 1m
  input_series:
  - {series: 'matryoshka_control_plane_available{namespace="a",name="keyless"}', values: 1x15}
  - {series: 'matryoshka_control_plane_up_to_date{namespace="a",name="keyless",reason="RootLost"}', values: 0x15}
  alert_rule_test:
  - alertname: MatryoshkaControlPlaneDataLost
    eval_time: 10m
    exp_alerts:
    - exp_labels: {severity: critical, namespace: a, name: keyless}
      exp_annotations:
        summary: A control plane has lost a root key, its data or the quorum of its etcd.
        description: "Run: matryoshka status -n a keyless"

- name: failing backups page if there is no good one from the last two days
  interval: 5m
  input_series:
  - {series: 'matryoshka_control_plane_backed_up{namespace="a",name="never",reason="BackupFailing"}', values: 0x80}
  - {series: 'matryoshka_control_plane_backed_up{namespace="a",name="unscheduled",reason="NoBackup"}', values: 0x80}
  - {series: 'matryoshka_control_plane_backed_up{namespace="a",name="old"}', values: 0x80}
  - {series: 'matryoshka_backup_age_seconds{namespace="a",name="old"}', values: 180000+300x80}
  - {series: 'matryoshka_control_plane_backed_up{namespace="a",name="recent"}', values: 0x80}
  - {series: 'matryoshka_backup_age_seconds{namespace="a",name="recent"}', values: 90000+300x80}
  - {series: 'matryoshka_control_plane_backed_up{namespace="a",name="weekly"}', values: 1x80}
  - {series: 'matryoshka_backup_age_seconds{namespace="a",name="weekly"}', values: 400000+300x80}
  promql_expr_test:
  - expr: &at-risk count by (name) (ALERTS{alertname="MatryoshkaDataAtRisk",alertstate="firing",severity="critical"})
    eval_time: 5h
  - expr: *at-risk
    eval_time: 6h10m
    exp_samples: [{labels: '{name="never"}', value: 1}, {labels: '{name="old"}', value: 1}]

- name: certificates of five minutes, renewed and not
  interval: 1m
  input_series:
  - series: matryoshka_control_plane_certificate_expiry_timestamp_seconds{namespace="a",name="renewed"}
    values: 300x3 500x2 700x2 900x3 1100x2
  - {series: 'matryoshka_control_plane_certificate_expiry_timestamp_seconds{namespace="a",name="stuck"}', values: 300x16}
  alert_rule_test:
  - {alertname: MatryoshkaCertificateExpiring, eval_time: 5m}
  - alertname: MatryoshkaCertificateExpiring
    eval_time: 16m
    exp_alerts:
    - exp_labels: {severity: critical, namespace: a, name: stuck}
      exp_annotations:
        summary: A control plane's certificate was not renewed.
        description: "The certificate expires at 1970-01-01 00:05:00 +0000 UTC. Run: matryoshka status -n a stuck"

# The renewed ones have the lifetimes that come nearest to each threshold.
- name: certificates of hours, days and weeks, renewed and not
  interval: 5m
  input_series:
  - {series: 'matryoshka_control_plane_certificate_expiry_timestamp_seconds{name="renewed-3h"}', values: 10800x24 18000x23 25200x23}
  - {series: 'matryoshka_control_plane_certificate_expiry_timestamp_seconds{name="renewed-3d"}', values: 259200x576 432000x575}
  - {series: 'matryoshka_control_plane_certificate_expiry_timestamp_seconds{name="renewed-21d"}', values: 1814400x4032 3024000x20}
  - {series: 'matryoshka_control_plane_certificate_expiry_timestamp_seconds{name="stuck-3h"}', values: 10800x35}
  - {series: 'matryoshka_control_plane_certificate_expiry_timestamp_seconds{name="stuck-3d"}', values: 259200x600}
  - {series: 'matryoshka_control_plane_certificate_expiry_timestamp_seconds{name="stuck-21d"}', values: 1814400x4052}
  promql_expr_test:
  - expr: &fired count by (name) (last_over_time(ALERTS{alertname="MatryoshkaCertificateExpiring",alertstate="firing"}[15d]))
    eval_time: 2h
  - expr: *fired
    eval_time: 2d
    exp_samples: [{labels: '{name="stuck-3h"}', value: 1}]
  - expr: *fired
    eval_time: 14d
    exp_samples: [{labels: '{name="stuck-3h"}', value: 1}, {labels: '{name="stuck-3d"}', value: 1}]
  - expr: *fired
    eval_time: 14d1h
    exp_samples:
    - {labels: '{name="stuck-3h"}', value: 1}
    - {labels: '{name="stuck-3d"}', value: 1}
    - {labels: '{name="stuck-21d"}', value: 1}

- name: backups that fail, but for a first one that takes a while
  interval: 1m
  input_series:
  - {series: 'matryoshka_control_plane_backed_up{namespace="a",name="failing"}', values: 0x70}
  - {series: 'matryoshka_control_plane_backed_up{namespace="a",name="new"}', values: 0x50 1x20}
  alert_rule_test:
  - {alertname: MatryoshkaBackupFailing, eval_time: 50m}
  - alertname: MatryoshkaBackupFailing
    eval_time: 65m
    exp_alerts:
    - exp_labels: {severity: warning, namespace: a, name: failing}
      exp_annotations:
        summary: A control plane's backups are failing, or it has no good backup.
        description: "Run: matryoshka backups -n a, and read the condition BackedUp of failing."

- name: an old backup, but for a daily one, a sleeper's, and that of one just woken
  interval: 1m
  input_series:
  - {series: 'matryoshka_backup_age_seconds{namespace="a",name="old"}', values: 100000+60x70}
  - {series: 'matryoshka_control_plane_asleep{namespace="a",name="old"}', values: 0x70}
  - {series: 'matryoshka_backup_age_seconds{namespace="a",name="daily"}', values: 83000+60x70}
  - {series: 'matryoshka_backup_age_seconds{namespace="a",name="sleeper"}', values: 900000+60x70}
  - {series: 'matryoshka_control_plane_asleep{namespace="a",name="sleeper"}', values: 1x70}
  - {series: 'matryoshka_backup_age_seconds{namespace="a",name="woken"}', values: 900000+60x70}
  - {series: 'matryoshka_control_plane_asleep{namespace="a",name="woken"}', values: 1x30 0x40}
  alert_rule_test:
  - {alertname: MatryoshkaBackupOld, eval_time: 50m}
  - alertname: MatryoshkaBackupOld
    eval_time: 65m
    exp_alerts:
    - exp_labels: {severity: warning, namespace: a, name: old}
      exp_annotations:
        summary: A control plane's last good backup is over a day old.
        description: "Check spec.backup.schedule, or run: matryoshka backup -n a old"

- name: an etcd near its quota, but for one that defragmenting mends
  interval: 1m
  input_series:
  - {series: 'matryoshka_etcd_size_bytes{namespace="a",name="full",control_plane="demo"}', values: 90x20}
  - {series: 'matryoshka_etcd_quota_bytes{namespace="a",name="full",control_plane="demo"}', values: 100x20}
  - {series: 'matryoshka_etcd_size_bytes{namespace="a",name="mended"}', values: 85x5 40x15}
  - {series: 'matryoshka_etcd_quota_bytes{namespace="a",name="mended"}', values: 100x20}
  alert_rule_test:
  - {alertname: MatryoshkaEtcdNearQuota, eval_time: 5m}
  - alertname: MatryoshkaEtcdNearQuota
    eval_time: 20m
    exp_alerts:
    - exp_labels: {severity: warning, namespace: a, name: full, control_plane: demo}
      exp_annotations:
        summary: An etcd will soon refuse writes.
        description: a/full is at 90% of its quota. Delete data, or raise storage.size.

- name: a shard with only a standby and one with no pod, but for a rollout
  interval: 1m
  input_series:
  - {series: 'matryoshka_leader{namespace="m",pod="matryoshka-5d8f-aaaaa"}', values: 1x2 stale}
  - {series: 'matryoshka_leader{namespace="m",pod="matryoshka-7c9b-bbbbb"}', values: 0x4 1x80}
  - {series: 'matryoshka_leader{namespace="m",pod="matryoshka-7c9b-ccccc"}', values: 0x80}
  - {series: 'matryoshka_leader{namespace="m",pod="matryoshka-east-6b4c-ddddd"}', values: 1x9 0x10 1x60}
  - {series: 'matryoshka_leader{namespace="m",pod="matryoshka-west-8f7d-eeeee"}', values: 1x9 stale}
  alert_rule_test:
  - {alertname: MatryoshkaNoLeader, eval_time: 9m}
  - alertname: MatryoshkaNoLeader
    eval_time: 16m
    exp_alerts:
    - exp_labels: {severity: critical, namespace: m, deployment: matryoshka-east}
      exp_annotations: &leaderless
        summary: The operator has no leader, or Prometheus isn't scraping it.
        description: Control planes keep running, but get no certificate renewals, repairs or alerts. Check the operator's pods.
    - exp_labels: {severity: critical, namespace: m, deployment: matryoshka-west}
      exp_annotations: *leaderless
  - {alertname: MatryoshkaNoLeader, eval_time: 75m}

- name: no operator at all
  interval: 1m
  alert_rule_test:
  - alertname: MatryoshkaNoLeader
    eval_time: 6m
    exp_alerts: [{exp_labels: {severity: critical}, exp_annotations: *leaderless}]

- name: watch errors, but for a restart of the host's API server
  interval: 1m
  input_series:
  - {series: 'matryoshka_watch_errors_total{namespace="m",pod="p",kind="Secret"}', values: 1+2x20}
  - {series: 'matryoshka_watch_errors_total{namespace="m",pod="p",kind="Pod"}', values: 1+5x3 16x17}
  alert_rule_test:
  - {alertname: MatryoshkaWatchErrors, eval_time: 5m}
  - alertname: MatryoshkaWatchErrors
    eval_time: 20m
    exp_alerts:
    - exp_labels: {severity: warning, namespace: m, pod: p, kind: Secret}
      exp_annotations:
        summary: The operator or the gateway can't watch the host cluster.
        description: The log of p says why it can't watch Secret.

- name: failing passes, but for a short spell and a tenant's own mistake
  interval: 1m
  input_series:
  - {series: 'matryoshka_resources{kind="Etcd",outcome="failed"}', values: 1x20}
  - {series: 'matryoshka_resources{kind="Backup",outcome="failed"}', values: 3x5 0x15}
  - {series: 'matryoshka_resources{kind="Backup",outcome="stalled"}', values: 1x20}
  alert_rule_test:
  - {alertname: MatryoshkaPassesFailing, eval_time: 5m}
  - alertname: MatryoshkaPassesFailing
    eval_time: 20m
    exp_alerts:
    - exp_labels: {severity: warning, kind: Etcd}
      exp_annotations:
        summary: The operator's requests keep failing.
        description: Each Etcd with the reason RequestFailed has the error in its Ready condition.

- name: a gateway that fails, but for one that meets junk, sleepers and a rare fault
  interval: 1m
  input_series:
  - {series: 'matryoshka_gateway_connections_total{namespace="bad",outcome="routed"}', values: 0+70x20}
  - {series: 'matryoshka_gateway_connections_total{namespace="bad",outcome="unreachable"}', values: 0+10x20}
  - {series: 'matryoshka_gateway_connections_total{namespace="bad",outcome="over_limit"}', values: 0+10x20}
  - {series: 'matryoshka_gateway_connections_total{namespace="bad",outcome="wake_timed_out"}', values: 0+10x20}
  - {series: 'matryoshka_gateway_connections_total{namespace="bad",outcome="not_tls"}', values: 0+9000x20}
  - {series: 'matryoshka_gateway_connections_total{namespace="good",outcome="routed"}', values: 0+100x20}
  - {series: 'matryoshka_gateway_connections_total{namespace="good",outcome="unreachable"}', values: 0+1x20}
  - {series: 'matryoshka_gateway_connections_total{namespace="good",outcome="unknown_name"}', values: 0+500x20}
  - {series: 'matryoshka_gateway_connections_total{namespace="good",outcome="asleep"}', values: 0+500x20}
  alert_rule_test:
  - {alertname: MatryoshkaGatewayConnectionsFailing, eval_time: 5m}
  - alertname: MatryoshkaGatewayConnectionsFailing
    eval_time: 20m
    exp_alerts:
    - exp_labels: {severity: warning, namespace: bad}
      exp_annotations:
        summary: The gateway can't connect clients to their tenants.
        description: 30% of connections fail. The gateway's log names the tenants.
