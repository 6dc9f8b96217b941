# shellcheck shell=bash
# The scenario `tenancy` tries the chart's admission policy with these functions.

# resource KIND NAME SPEC_FIELDS
resource() {
  local group=matryoshka.onmetal.de/v1alpha1
  [[ $1 != Cluster ]] || group=devops.k8s.io/v1
  echo "{apiVersion: $group, kind: $1, metadata: {name: $2}, spec: {$3}}"
}

try() { resource "$1" tried "$2" | tenant create --dry-run=server -f -; }

# refused RULE FIELD KIND SPEC_FIELDS
refused() { expect_failure "*the rule \"$1\" reserves $2 for the platform*" try "$3" "$4"; }

reserved_fields() {
  step "fields that reach the host are refused by the rule that reserves them"
  local rule key value plane="version: $KUBE_VERSION"
  while read -r rule key value; do
    [[ $key != *.* ]] || value="{${key#*.}: $value}"
    refused "$rule" "apiServer.overlay.spec.$key" ControlPlane "$plane, apiServer: {overlay: {spec: {${key%%.*}: $value}}}"
  done <<'END'
host hostNetwork true
host hostPID true
host hostIPC true
host additionalVolumes [{name: a, hostPath: {path: /}}]
host additionalVolumes [{name: a, csi: {driver: a}}]
host apiServerContainer.additionalPorts [{containerPort: 1, hostPort: 22}]
privilege securityContext {}
privilege apiServerContainer.securityContext {privileged: true}
service-account serviceAccountName other
service-account automountServiceAccountToken true
service-account additionalVolumes [{name: a, projected: {sources: [{serviceAccountToken: {path: t}}]}}]
images additionalContainers [{name: a, image: a}]
images additionalInitContainers [{name: a, image: a}]
images apiServerContainer.additionalVolumeMounts [{name: a, mountPath: /usr/local/bin}]
flags apiServerContainer.additionalEnv [{name: A, value: b}]
placement nodeName a
placement tolerations [{operator: Exists}]
placement priorityClassName system-node-critical
network hostAliases [{ip: 10.250.0.1, hostnames: [a.test]}]
END
  refused images scheduler.image ControlPlane "$plane, scheduler: {image: a}"
  refused flags controllerManager.extraArgs ControlPlane "$plane, controllerManager: {extraArgs: [--v=9]}"
  refused privilege etcd.managed.overlay.spec.etcdContainer.securityContext ControlPlane \
    "$plane, etcd: {managed: {overlay: {spec: {etcdContainer: {securityContext: {privileged: true}}}}}}"
  refused annotations expose.annotations ControlPlane "$plane, expose: {annotations: {a: b}}"
  refused network expose.type ControlPlane "$plane, expose: {type: Ingress, host: neighbour.test}"
  refused network expose.adoptService ControlPlane "$plane, expose: {adoptService: other}"
  refused network tunnel.enabled ControlPlane "$plane, tunnel: {enabled: false}"
  refused network tunnel.directHosts ControlPlane "$plane, tunnel: {directHosts: [10.0.0.0/8]}"
  refused network audit.webhook ControlPlane "$plane, audit: {webhook: {url: 'https://a.test', tokenSecret: {name: demo-ca, key: tls.key}}}"
  refused secrets addons.imagePullSecret ControlPlane "$plane, addons: {imagePullSecret: {name: demo-ca}}"
  refused secrets pki.caSecret ControlPlane "$plane, pki: {caSecret: {name: demo-etcd}}"
  refused secrets existing Backup "controlPlane: demo, existing: {path: a/b, keySecret: {name: a}, store: {s3: {bucket: shared, credentialsSecret: {name: a}}}}"
  expect '* created *' try ControlPlane "$plane, replicas: 2, audit: {}, apiServer: {overlay: {spec: {hostPID: false, nodeSelector: {a: b}}}}"

  step "what the platform has set may stay, and it can lend a rule"
  local change=(tenant patch controlplane demo --type merge --dry-run=server --patch)
  patch controlplane/demo 'spec: {scheduler: {extraArgs: [--v=1]}}'
  expect '* patched*' "${change[@]}" 'spec: {replicas: 2}'
  expect_failure '*the rule "flags"*' "${change[@]}" 'spec: {scheduler: {extraArgs: [--v=9]}}'
  patch controlplane/demo 'spec: {scheduler: {overlay: {spec: {additionalVolumes: [{name: a, emptyDir: {}}],
    schedulerContainer: {additionalVolumeMounts: [{name: a, mountPath: /a}]}}}}}'
  expect_failure '*the rule "images"*' "${change[@]}" 'spec: {scheduler: {overlay: {spec: {additionalVolumes: [{name: a, configMap: {name: a}}]}}}}'
  host create -f - >/dev/null <<<'{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: flags},
    rules: [{apiGroups: [matryoshka.onmetal.de], resources: [privileges], resourceNames: [flags], verbs: [use]}]}'
  host create rolebinding flags --role flags --serviceaccount "$NAMESPACE:tenant" >/dev/null
  eventually "${change[@]}" 'spec: {scheduler: {extraArgs: [--v=9]}}'
  expect_failure '*the rule "images"*' "${change[@]}" 'spec: {scheduler: {image: a}}'
}

reserved_fields_of_other_kinds() {
  step "the policy covers the kinds of the wider role too, but not a user who may create pods"
  local plane="version: $KUBE_VERSION" server='hostNetwork: true'
  refused host scheduler.overlay.spec.hostNetwork ControlPlaneTemplate "template: {spec: {scheduler: {overlay: {spec: {$server}}}}}"
  refused host overlay.spec.hostNetwork Etcd "overlay: {spec: {$server}}"
  refused images image KubeScheduler "$plane, componentConfig: {kubeconfigSecret: {name: a}}, image: a"
  refused flags apiServerExtraArgs Cluster "$plane, clusterType: hosted, apiServerExtraArgs: {v: '9'}"
  refused host apiServer.overlay.spec.hostNetwork Cluster "$plane, clusterType: Managed, controlPlane: {apiServer: {overlay: {spec: {$server}}}}"
  expect '* created *' try Cluster "$plane, clusterType: baremetal, machines: [{ip: 192.0.2.1}], apiServerExtraArgs: {v: '9'}"
  expect_failure '*the rule "images"*' tenant patch kubeapiserver demo --type merge --patch 'spec: {image: a}'
  host create rolebinding editor --clusterrole edit --serviceaccount "$NAMESPACE:builder" >/dev/null
  eventually prints '* created *' try Etcd "overlay: {spec: {$server}}"
  host delete rolebinding editor >/dev/null
}
