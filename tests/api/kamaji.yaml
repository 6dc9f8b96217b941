# Written from the field names of kamaji.clastix.io/v1alpha1, with the defaults that its API server fills in.
apiVersion: kamaji.clastix.io/v1alpha1
kind: DataStore
metadata: {name: default}
spec:
  driver: etcd
  endpoints: ["etcd-0.stores.svc:2379", "etcd-1.stores.svc:2379"]
---
apiVersion: kamaji.clastix.io/v1alpha1
kind: TenantControlPlane
metadata: {name: shop, namespace: kamaji}
spec:
  dataStore: default
  dataStoreSchema: kamaji_shop
  writePermissions: {blockDeletion: true, blockUpdate: false}
  controlPlane:
    deployment:
      replicas: 2
      serviceAccountName: default
      strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}}
      registrySettings:
        registry: registry.k8s.io
        apiServerImage: kube-apiserver
        controllerManagerImage: kube-controller-manager
        schedulerImage: kube-scheduler
        tagSuffix: -fips
      nodeSelector: {pool: planes}
      probes: {liveness: {periodSeconds: 30}}
      resources:
        apiServer: {requests: {memory: 1Gi}}
      extraArgs:
        apiServer: [--encryption-provider-config=/etc/keys/config.yaml, --event-ttl=2h, --etcd-prefix=/stale, --tls-sni-cert-key=/etc/keys/other.pem]
        scheduler: [--v=4]
      additionalVolumes:
      - {name: keys, secret: {secretName: shop-keys, items: [{key: current, path: config.yaml}]}}
      - {name: scratch, emptyDir: {}}
      additionalVolumeMounts:
        apiServer: [{name: keys, mountPath: /etc/keys}]
        scheduler: [{name: scratch, mountPath: /scratch}]
    service: {serviceType: LoadBalancer}
  kubernetes:
    version: v1.34.3
    admissionControllers: [LimitRanger, NodeRestriction]
    kubelet: {cgroupfs: systemd, preferredAddressTypes: [InternalIP, ExternalIP, Hostname]}
  networkProfile:
    port: 6443
    certSANs: [shop.example]
    clusterDomain: shop.internal
    serviceCidr: 10.96.0.0/16
    podCidr: 10.244.0.0/16
    dnsServiceIPs: [10.96.0.10]
  addons:
    coreDNS: {}
    konnectivity:
      server: {image: registry.k8s.io/kas-network-proxy/proxy-server, port: 8132}
      agent: {image: registry.k8s.io/kas-network-proxy/proxy-agent, mode: DaemonSet, hostNetwork: false, extraArgs: [--v=4]}
status:
  controlPlaneEndpoint: 192.0.2.7:6443
  certificates:
    ca: {secretName: shop-ca}
  kubernetesResources:
    service: {name: shop, namespace: kamaji, port: 6443}
  storage: {driver: etcd, dataStoreName: default, setup: {schema: kamaji_shop, user: kamaji_shop}}
