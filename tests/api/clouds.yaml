# For each cloud: every field, and what machine-controller must get for them in the cluster `c` of the project `p`.
# `least` is the same for the fewest fields. `unshown` are keys that machine-controller's own example leaves out.
alibaba:
  node: {instanceType: i, diskSize: "50", diskType: ssd, vSwitchID: v, internetMaxBandwidthOut: "5", labels: {a: b}, zoneID: z}
  datacenter: {region: r}
  spec: {instanceType: i, diskSize: "50", diskType: ssd, vSwitchID: v, internetMaxBandwidthOut: "5", labels: {a: b}, zoneID: z, regionID: r}
  credentials: [accessKeyID, accessKeySecret]
  unshown: [labels]
  least:
    node: {}
    datacenter: {region: r}
    spec: {diskSize: "40", diskType: cloud, internetMaxBandwidthOut: "10", zoneID: ra, regionID: r}
anexia:
  node: {vlanID: v, templateID: t, cpus: 2, memory: 2048, disks: [{size: 60, performanceType: ENT3}]}
  datacenter: {locationID: l}
  spec: {vlanID: v, templateID: t, cpus: 2, memory: 2048, disks: [{size: 60, performanceType: ENT3}], locationID: l}
  credentials: [token]
  unshown: [templateID]
  least:
    node: {vlanID: v, templateID: t, cpus: 2, memory: 2048, diskSize: 20}
    datacenter: {locationID: l}
    spec: {vlanID: v, templateID: t, cpus: 2, memory: 2048, diskSize: 20, locationID: l}
aws:
  node: {instanceType: i, diskSize: 50, volumeType: io1, ebsVolumeEncrypted: false, ami: a, tags: {a: "$(cluster)", e: ""},
    availabilityZone: z, subnetID: s, assignPublicIP: false, isSpotInstance: true, spotInstanceMaxPrice: "0.1",
    spotInstancePersistentRequest: true, spotInstanceInterruptionBehavior: stop, assumeRoleARN: arn, assumeRoleExternalID: x}
  datacenter: {region: r, images: {ubuntu: other}, vpcID: v, securityGroupID: g, instanceProfileName: ip}
  spec: {instanceType: i, diskSize: 50, diskType: io1, ebsVolumeEncrypted: false, ami: a, availabilityZone: z, subnetId: s,
    assignPublicIP: false, isSpotInstance: true, assumeRoleARN: arn, assumeRoleExternalID: x, region: r, vpcId: v,
    spotInstanceConfig: {maxPrice: "0.1", persistentRequest: true, interruptionBehavior: stop},
    securityGroupIDs: [g], instanceProfile: ip,
    tags: {a: "$(cluster)", e: "", kubernetes.io/cluster/c: "", system/cluster: c, system/project: p}}
  credentials: [accessKeyId, secretAccessKey]
  unshown: [assumeRoleARN, assumeRoleExternalID, securityGroupIDs, spotInstanceConfig]
  least:
    node: {instanceType: i, diskSize: 0}
    datacenter: {region: r, images: {ubuntu: u, rhel: other}}
    spec: {instanceType: i, diskSize: 25, diskType: gp2, ebsVolumeEncrypted: true, ami: u, availabilityZone: ra, region: r,
      tags: {kubernetes.io/cluster/c: "", system/cluster: c}}
azure:
  node: {size: s, assignPublicIP: true, tags: {a: b}, osDiskSize: 30, dataDiskSize: 40, zones: ["1"], imageID: i, assignAvailabilitySet: false}
  datacenter: {location: l, resourceGroup: g, vnetResourceGroup: vg, vnet: v, subnet: su, routeTable: r, securityGroup: sg,
    availabilitySet: as, assignAvailabilitySet: true, loadBalancerSKU: standard}
  spec: {vmSize: s, assignPublicIP: true, osDiskSize: 30, dataDiskSize: 40, zones: ["1"], imageID: i, assignAvailabilitySet: false,
    location: l, resourceGroup: g, vnetResourceGroup: vg, vnetName: v, subnetName: su, routeTableName: r, securityGroupName: sg,
    availabilitySet: as, loadBalancerSku: standard, publicIPSKU: standard,
    tags: {a: b, KubernetesCluster: c, system-cluster: c, system-project: p}}
  credentials: [subscriptionID, tenantID, clientID, clientSecret]
  unshown: [assignAvailabilitySet, availabilitySet, loadBalancerSku, publicIPSKU, tags]
  least:
    node: {size: s}
    datacenter: {location: l, loadBalancerSKU: standard}
    spec: {vmSize: s, location: l, loadBalancerSku: standard, tags: {KubernetesCluster: c, system-cluster: c}}
digitalocean:
  node: {size: s, backups: true, ipv6: true, monitoring: false, tags: [z, kubernetes, a]}
  datacenter: {region: r}
  spec: {size: s, backups: true, ipv6: true, monitoring: false, region: r, private_networking: true,
    tags: [a, kubernetes, kubernetes-cluster-c, system-cluster-c, system-project-p, z]}
  credentials: [token]
  least:
    node: {size: s}
    datacenter: {region: r}
    spec: {size: s, region: r, private_networking: true, tags: [kubernetes, kubernetes-cluster-c, system-cluster-c]}
gcp:
  provider: gce
  node: {zone: z, machineType: m, diskSize: 50, diskType: d, preemptible: true, assignPublicIP: false, labels: {a: b}, tags: [t], customImage: i}
  datacenter: {region: r, zoneSuffixes: [b], network: net, subnetwork: s}
  spec: {zone: z, machineType: m, diskSize: 50, diskType: d, preemptible: true, assignPublicIPAddress: false, labels: {a: b},
    customImage: i, network: net, subnetwork: s, multizone: false, regional: false,
    tags: [kubernetes-cluster-c, system-cluster-c, system-project-p, t]}
  credentials: [serviceAccount]
  unshown: [multizone, regional, tags]
  least:
    node: {}
    datacenter: {region: r, zoneSuffixes: [b, c]}
    spec: {zone: r-b, assignPublicIPAddress: true, multizone: false, regional: false, tags: [kubernetes-cluster-c, system-cluster-c]}
hetzner:
  node: {type: t, network: own}
  datacenter: {datacenter: fsn1-dc14, network: other}
  spec: {serverType: t, networks: [own], location: fsn1}
  credentials: [token]
  least: {node: {type: t}, datacenter: {location: l}, spec: {serverType: t, location: l}}
kubevirt:
  node: {cpus: "2", memory: 2048M, primaryDiskOSImage: image, primaryDiskStorageClassName: c1, primaryDiskSize: 10Gi,
    secondaryDisks: [{size: 1Gi, storageClassName: c2}], instancetype: {name: i, kind: K}, preference: {name: p, revisionName: r},
    nodeAffinityPreset: {Type: soft, Key: k, Values: [v]},
    topologySpreadConstraints: [{maxSkew: 1, topologyKey: k, whenUnsatisfiable: ScheduleAnyway}]}
  datacenter: {namespace: images, dnsPolicy: None, dnsConfig: {nameservers: [192.0.2.53]}}
  spec:
    clusterName: c
    virtualMachine: {instancetype: {name: i, kind: K}, preference: {name: p, revisionName: r}, dnsPolicy: None,
      dnsConfig: {nameservers: [192.0.2.53]},
      template: {cpus: "2", memory: 2048M, secondaryDisks: [{size: 1Gi, storageClassName: c2}],
        primaryDisk: {size: 10Gi, storageClassName: c1, osImage: images/image}}}
    affinity: {nodeAffinityPreset: {type: soft, key: k, values: [v]}}
    topologySpreadConstraints: [{maxSkew: "1", topologyKey: k, whenUnsatisfiable: ScheduleAnyway}]
  credentials: [auth/kubeconfig]
  unshown: [dnsConfig, dnsPolicy, revisionName, secondaryDisks]
  least:
    node: {instancetype: {name: i}, primaryDiskOSImage: "https://images.test/a", primaryDiskStorageClassName: c1, primaryDiskSize: 10Gi,
      nodeAffinityPreset: {type: hard}}
    spec:
      clusterName: c
      virtualMachine: {instancetype: {name: i}, template: {primaryDisk: {size: 10Gi, storageClassName: c1, osImage: "https://images.test/a"}}}
      affinity: {nodeAffinityPreset: {type: hard}}
nutanix:
  node: {subnetName: s, imageName: i, categories: {a: b}, cpus: 2, cpuCores: 1, cpuPassthrough: true, memoryMB: 2048, diskSize: 20}
  datacenter: {projectName: project, images: {ubuntu: other}, allowInsecure: true}
  spec: {subnetName: s, imageName: i, cpus: 2, cpuCores: 1, cpuPassthrough: true, memoryMB: 2048, diskSize: 20, projectName: project,
    allowInsecure: true, categories: {a: b, KKPCluster: kubernetes-c, KKPProject: p}}
  credentials: [endpoint, port, username, password, clusterName]
  unshown: [categories, cpuPassthrough]
  least:
    node: {}
    datacenter: {projectName: default, images: {ubuntu: u}}
    spec: {imageName: u, categories: {KKPCluster: kubernetes-c}}
openstack:
  node: {flavor: f, image: i, tags: {a: b}, useFloatingIP: true, diskSize: 20, availabilityZone: z, instanceReadyCheckPeriod: 5s,
    instanceReadyCheckTimeout: 120s, serverGroup: g}
  datacenter: {authURL: "https://keystone.test", region: r, availabilityZone: other, images: {ubuntu: other}, trustDevicePath: true,
    enforceFloatingIP: false, floatingIPPool: pool, network: net, subnetID: s, securityGroups: sg}
  spec: {flavor: f, image: i, rootDiskSizeGB: 20, availabilityZone: z, instanceReadyCheckPeriod: 5s, instanceReadyCheckTimeout: 120s,
    serverGroup: g, identityEndpoint: "https://keystone.test", region: r, trustDevicePath: true, floatingIpPool: pool, network: net,
    subnet: s, securityGroups: [sg], tags: {a: b, kubernetes-cluster: c, system-cluster: c, system-project: p}}
  credentials: [applicationCredentialID, applicationCredentialSecret, username, password, domainName, projectName, projectID]
  unshown: [instanceReadyCheckPeriod, instanceReadyCheckTimeout, trustDevicePath]
  least:
    node: {flavor: f, diskSize: 0, useFloatingIP: false}
    datacenter: {images: {ubuntu: u}, availabilityZone: z, enforceFloatingIP: true, floatingIPPool: pool}
    spec: {flavor: f, image: u, availabilityZone: z, trustDevicePath: false, floatingIpPool: pool, tags: {kubernetes-cluster: c, system-cluster: c}}
vmwareclouddirector:
  provider: vmware-cloud-director
  node: {cpus: 2, cpuCores: 1, memoryMB: 2048, diskSizeGB: 4, diskIOPS: 0, template: t, catalog: ca, storageProfile: s,
    ipAllocationMode: POOL, vapp: v, network: net, metadata: {a: b}}
  datacenter: {catalog: other, storageProfile: other, templates: {ubuntu: other}, vapp: other, ovdcNetwork: other, allowInsecure: true}
  spec: {cpus: 2, cpuCores: 1, memoryMB: 2048, diskSizeGB: 4, diskIOPS: 0, template: t, catalog: ca, storageProfile: s,
    ipAllocationMode: POOL, vapp: v, network: net, metadata: {a: b}, allowInsecure: true}
  credentials: [username, password, organization, url, vdc]
  unshown: [metadata]
  least:
    node: {}
    datacenter: {catalog: ca, storageProfile: s, templates: {ubuntu: u}, vapp: v, ovdcNetwork: net}
    spec: {catalog: ca, storageProfile: s, template: u, vapp: v, network: net}
vsphere:
  node: {cpus: 2, memory: 2048, diskSizeGB: 10, template: t, tags: [{name: a, description: d}, {name: b, categoryID: own}]}
  datacenter: {datacenter: d, cluster: cl, datastore: ds, resourcePool: r, vmNetName: net, folder: f, rootPath: /root,
    templates: {ubuntu: other}, tagCategoryID: usual, allowInsecure: true}
  spec: {cpus: 2, memoryMB: 2048, diskSizeGB: 10, templateVMName: t, datacenter: d, cluster: cl, datastore: ds, resourcePool: r,
    vmNetName: net, folder: f, allowInsecure: true, tags: [{name: a, description: d, categoryID: usual}, {name: b, categoryID: own}]}
  credentials: [username, password, vsphereURL]
  unshown: [cluster, resourcePool, tags]
  least:
    node: {}
    datacenter: {datastore: ds, datastoreCluster: dc, rootPath: /root, templates: {ubuntu: u}}
    spec: {templateVMName: u, datastoreCluster: dc, folder: /root/c}
