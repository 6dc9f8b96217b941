# Each cloud's fields, and what machine-controller gets for them. The schema, the API reference and the
# conversion all come from here. A change to what a spec converts to replaces every machine of that cloud.
#
# `node` is spec.template.cloud.<cloud> and `datacenter` is spec.datacenter.<cloud>. A field is its type, with !
# if it is required, and then its description. A list of objects or an object is a map with `fields`.
# `spec` is cloudProviderSpec, in the language of src/render/pool/template.rs.

alibaba:
  provider: alibaba
  credentials: [accessKeyID, accessKeySecret]
  node:
    instanceType: string The instance type.
    diskSize: "string In GB, as text. Default: `40`."
    diskType: "string Default: `cloud`."
    vSwitchID: string The virtual switch.
    internetMaxBandwidthOut: "string In Mbit/s, as text. Default: `10`."
    labels: map The instances' tags.
    zoneID: "string Default: the region's zone `a`."
  datacenter:
    region: string! The region.
  spec:
    instanceType: $(node.instanceType)
    diskSize: {$first: [$(node.diskSize), "40"]}
    diskType: {$first: [$(node.diskType), cloud]}
    vSwitchID: $(node.vSwitchID)
    internetMaxBandwidthOut: {$first: [$(node.internetMaxBandwidthOut), "10"]}
    labels: $(node.labels)
    zoneID: {$first: [$(node.zoneID), $(datacenter.region)a]}
    regionID: $(datacenter.region)

anexia:
  provider: anexia
  credentials: [token]
  node:
    vlanID: string! The VLAN.
    templateID: string! The machine template.
    cpus: integer! How many processors.
    memory: integer! In MB.
    diskSize: integer In GB. Prefer `disks`; the two exclude each other.
    disks:
      list: The disks.
      fields:
        size: integer! In GB.
        performanceType: string Such as `ENT3`.
  datacenter:
    locationID: string! The location.
  spec:
    vlanID: $(node.vlanID)
    templateID: $(node.templateID)
    cpus: $(node.cpus)
    memory: $(node.memory)
    diskSize:
      $if: $(node.disks)
      then: {$if: $(node.diskSize), then: {$refuse: "spec.template.cloud.anexia.diskSize: give it or disks, not both"}}
      else: $(node.diskSize)
    disks: $(node.disks)
    locationID: $(datacenter.locationID)

aws:
  provider: aws
  credentials: [accessKeyId, secretAccessKey]
  node:
    instanceType: string! The instance type.
    diskSize: "integer In GB. Default: 25."
    volumeType: "string Default: `gp2`."
    ebsVolumeEncrypted: "boolean Default: true."
    ami: "string Default: the datacenter's image, or else machine-controller's."
    tags: map The instances' tags.
    availabilityZone: "string Default: the region's zone `a`."
    subnetID: string The subnet.
    assignPublicIP: boolean Overrides the subnet's setting.
    isSpotInstance: boolean The three fields that start with `spot` need it.
    spotInstanceMaxPrice: string For an hour.
    spotInstancePersistentRequest: boolean Whether an interrupted request is made again.
    spotInstanceInterruptionBehavior: string What an interruption does.
    assumeRoleARN: string A role to act as.
    assumeRoleExternalID: string The external ID that the role asks for.
  datacenter:
    region: string! The region.
    images: map AMIs by operating system.
    vpcID: string The VPC.
    securityGroupID: string The security group.
    instanceProfileName: string The instance profile.
  spec:
    instanceType: $(node.instanceType)
    diskSize: {$first: [$(node.diskSize), 25]}
    diskType: {$first: [$(node.volumeType), gp2]}
    ebsVolumeEncrypted: {$first: [$(node.ebsVolumeEncrypted), true]}
    ami: {$first: [$(node.ami), $(datacenter.images.OS)]}
    availabilityZone: {$first: [$(node.availabilityZone), $(datacenter.region)a]}
    subnetId: $(node.subnetID)
    assignPublicIP: $(node.assignPublicIP)
    isSpotInstance: $(node.isSpotInstance)
    spotInstanceConfig:
      $if: $(node.isSpotInstance)
      then:
        maxPrice: $(node.spotInstanceMaxPrice)
        persistentRequest: $(node.spotInstancePersistentRequest)
        interruptionBehavior: $(node.spotInstanceInterruptionBehavior)
    assumeRoleARN: $(node.assumeRoleARN)
    assumeRoleExternalID: $(node.assumeRoleExternalID)
    region: $(datacenter.region)
    vpcId: $(datacenter.vpcID)
    securityGroupIDs: [$(datacenter.securityGroupID)]
    instanceProfile: $(datacenter.instanceProfileName)
    tags:
      $join: [$(node.tags), {kubernetes.io/cluster/$(cluster): "", system/cluster: $(cluster), system/project: $(project)}]

azure:
  provider: azure
  credentials: [subscriptionID, tenantID, clientID, clientSecret]
  node:
    size: string! The machine size.
    assignPublicIP: boolean Gives each machine a public address.
    tags: map The machines' tags.
    osDiskSize: integer In GB.
    dataDiskSize: integer In GB.
    zones: list The availability zones.
    imageID: string A custom image.
    assignAvailabilitySet: "boolean Default: the datacenter's."
  datacenter:
    location: string! The region.
    resourceGroup: string The machines' resource group.
    vnetResourceGroup: string The network's, if it is another.
    vnet: string The virtual network.
    subnet: string The subnet.
    routeTable: string The route table.
    securityGroup: string The security group.
    availabilitySet: string The availability set.
    assignAvailabilitySet: boolean Whether the machines join it.
    loadBalancerSKU: string `basic` or `standard`. Public addresses follow it.
  spec:
    vmSize: $(node.size)
    osDiskSize: $(node.osDiskSize)
    dataDiskSize: $(node.dataDiskSize)
    zones: $(node.zones)
    imageID: $(node.imageID)
    assignPublicIP: $(node.assignPublicIP)
    assignAvailabilitySet: {$first: [$(node.assignAvailabilitySet), $(datacenter.assignAvailabilitySet)]}
    location: $(datacenter.location)
    resourceGroup: $(datacenter.resourceGroup)
    vnetResourceGroup: $(datacenter.vnetResourceGroup)
    vnetName: $(datacenter.vnet)
    subnetName: $(datacenter.subnet)
    routeTableName: $(datacenter.routeTable)
    securityGroupName: $(datacenter.securityGroup)
    availabilitySet: $(datacenter.availabilitySet)
    loadBalancerSku: $(datacenter.loadBalancerSKU)
    publicIPSKU: {$if: $(node.assignPublicIP), then: {$if: $(datacenter.loadBalancerSKU), is: standard, then: standard}}
    tags: {$join: [$(node.tags), {KubernetesCluster: $(cluster), system-cluster: $(cluster), system-project: $(project)}]}

digitalocean:
  provider: digitalocean
  credentials: [token]
  node:
    size: string! The droplet's slug.
    backups: boolean Turns backups on.
    ipv6: boolean Turns IPv6 on, which a cluster with that family does anyway.
    monitoring: boolean Turns monitoring on.
    tags: list The droplets' tags.
  datacenter:
    region: string! The region.
  spec:
    size: $(node.size)
    backups: $(node.backups)
    ipv6: $(node.ipv6)
    monitoring: $(node.monitoring)
    region: $(datacenter.region)
    private_networking: true
    tags:
      $join: [$(node.tags), [kubernetes, kubernetes-cluster-$(cluster), system-cluster-$(cluster), system-project-$(project)]]

gcp:
  provider: gce
  credentials: [serviceAccount]
  node:
    zone: "string Default: the datacenter's first."
    machineType: string The machine type.
    diskSize: integer In GB.
    diskType: string The disk type.
    preemptible: boolean Uses preemptible machines.
    assignPublicIP: "boolean Default: true."
    labels: map The machines' labels.
    tags: list The machines' network tags.
    customImage: string A custom image.
  datacenter:
    region: string The region of the default zone.
    zoneSuffixes: list Such as `a`. The first gives the default zone.
    network: string The network.
    subnetwork: string The subnetwork.
  spec:
    zone:
      $first:
      - $(node.zone)
      - $(datacenter.region)-$(datacenter.zoneSuffixes.0)
      - $refuse: "spec.template.cloud.gcp.zone: give it, or region and zoneSuffixes in spec.datacenter.gcp"
    machineType: $(node.machineType)
    diskSize: $(node.diskSize)
    diskType: $(node.diskType)
    preemptible: $(node.preemptible)
    assignPublicIPAddress: {$first: [$(node.assignPublicIP), true]}
    customImage: $(node.customImage)
    labels: $(node.labels)
    network: $(datacenter.network)
    subnetwork: $(datacenter.subnetwork)
    multizone: false
    regional: false
    tags: {$join: [$(node.tags), [kubernetes-cluster-$(cluster), system-cluster-$(cluster), system-project-$(project)]]}

hetzner:
  provider: hetzner
  credentials: [token]
  node:
    type: string! The server type.
    network: "string Default: the datacenter's."
  datacenter:
    datacenter: string Such as `fsn1-dc14`, which stands for its location.
    location: string Such as `fsn1`.
    network: string A private network.
  spec:
    serverType: $(node.type)
    networks: [{$first: [$(node.network), $(datacenter.network)]}]
    # Hetzner has only locations left. machine-controller would add one, and then refuse our next write for having both.
    location:
      $if: $(datacenter.datacenter)
      then:
        $if: $(datacenter.location)
        then: {$refuse: "spec.datacenter.hetzner: give location or datacenter, and not both"}
        else: {$before: $(datacenter.datacenter), separator: "-"}
      else: $(datacenter.location)

kubevirt:
  provider: kubevirt
  credentials: [auth.kubeconfig]
  node:
    cpus: string As text. Give it and `memory`, or `instancetype`.
    memory: string Such as `2048M`.
    primaryDiskOSImage: string! A URL, or a DataVolume as `NAMESPACE/NAME` or `NAME`.
    primaryDiskStorageClassName: string! The first disk's class.
    primaryDiskSize: string! Such as `20Gi`.
    secondaryDisks:
      list: More disks.
      fields:
        size: string Such as `20Gi`.
        storageClassName: string Its class.
    instancetype:
      object: A size that machines can't override.
      fields: &matcher
        name: string! Its name.
        kind: string The namespaced kind or the cluster's.
        revisionName: string A revision of it.
    preference:
      object: Settings that machines can override.
      fields: *matcher
    nodeAffinityPreset:
      object: On which of the provider's nodes the machines run.
      fields:
        type: string `soft` or `hard`.
        key: string A label of those nodes.
        values: list Its values.
        Type: string The same as `type`.
        Key: string The same as `key`.
        Values: list The same as `values`.
    topologySpreadConstraints:
      list: How the machines spread.
      fields:
        maxSkew: integer As for pods.
        topologyKey: string As for pods.
        whenUnsatisfiable: string As for pods.
    flavorName: string Doesn't apply; use `instancetype`.
    flavorProfile: string Doesn't apply; use `preference`.
    podAffinityPreset: string Doesn't apply; use `topologySpreadConstraints`.
    podAntiAffinityPreset: string Doesn't apply; use `topologySpreadConstraints`.
  datacenter:
    namespace: string Where a DataVolume is that names none.
    dnsPolicy: string As for pods.
    dnsConfig: any As for pods.
  spec:
    clusterName: $(cluster)
    virtualMachine:
      instancetype: $(node.instancetype)
      preference: $(node.preference)
      dnsPolicy: $(datacenter.dnsPolicy)
      dnsConfig: $(datacenter.dnsConfig)
      template:
        cpus:
          $first:
          - $(node.cpus)
          - {$if: $(node.instancetype), else: {$refuse: "spec.template.cloud.kubevirt.cpus: give it, or instancetype"}}
        memory:
          $first:
          - $(node.memory)
          - {$if: $(node.instancetype), else: {$refuse: "spec.template.cloud.kubevirt.memory: give it, or instancetype"}}
        secondaryDisks: $(node.secondaryDisks)
        primaryDisk:
          size: $(node.primaryDiskSize)
          storageClassName: $(node.primaryDiskStorageClassName)
          osImage:
            $if: $(node.primaryDiskOSImage)
            holds: /
            then: $(node.primaryDiskOSImage)
            else:
              $first:
              - $(datacenter.namespace)/$(node.primaryDiskOSImage)
              - $refuse: "spec.template.cloud.kubevirt.primaryDiskOSImage: write NAMESPACE/NAME, or give spec.datacenter.kubevirt.namespace"
    affinity:
      nodeAffinityPreset:
        type: {$first: [$(node.nodeAffinityPreset.type), $(node.nodeAffinityPreset.Type)]}
        key: {$first: [$(node.nodeAffinityPreset.key), $(node.nodeAffinityPreset.Key)]}
        values: {$first: [$(node.nodeAffinityPreset.values), $(node.nodeAffinityPreset.Values)]}
    topologySpreadConstraints:
      $each: $(node.topologySpreadConstraints)
      then:
        maxSkew: {$text: $(item.maxSkew)}
        topologyKey: $(item.topologyKey)
        whenUnsatisfiable: $(item.whenUnsatisfiable)

nutanix:
  provider: nutanix
  credentials: [endpoint, port, username, password, clusterName]
  node:
    subnetName: string The subnet.
    imageName: "string Default: the datacenter's image."
    categories: map The machines' categories.
    cpus: integer How many processors.
    cpuCores: integer How many cores each has.
    cpuPassthrough: boolean Passes the host's processor features through.
    memoryMB: integer In MB.
    diskSize: integer In GB.
  datacenter:
    projectName: string The project. `default` is the same as none.
    images: map Images by operating system.
    allowInsecure: boolean Doesn't verify the API's certificate.
  spec:
    subnetName: $(node.subnetName)
    imageName:
      $first:
      - $(node.imageName)
      - $(datacenter.images.OS)
      - $refuse: "spec.template.cloud.nutanix.imageName: give it, or spec.datacenter.nutanix.images"
    cpus: $(node.cpus)
    cpuCores: $(node.cpuCores)
    cpuPassthrough: $(node.cpuPassthrough)
    memoryMB: $(node.memoryMB)
    diskSize: $(node.diskSize)
    projectName: {$if: $(datacenter.projectName), is: default, else: $(datacenter.projectName)}
    allowInsecure: $(datacenter.allowInsecure)
    categories: {$join: [$(node.categories), {KKPCluster: kubernetes-$(cluster), KKPProject: $(project)}]}

openstack:
  provider: openstack
  credentials: [username, password, domainName, projectName, projectID, applicationCredentialID, applicationCredentialSecret]
  node:
    flavor: string! The flavor.
    image: "string Default: the datacenter's image."
    tags: map The servers' metadata.
    useFloatingIP: boolean Gives each server an address from the datacenter's pool.
    diskSize: integer In GB. With it the root disk is a volume, and without it the flavor's own disk.
    availabilityZone: "string Default: the datacenter's."
    instanceReadyCheckPeriod: string Such as `5s`.
    instanceReadyCheckTimeout: string Such as `120s`.
    serverGroup: string A server group's UUID.
  datacenter:
    authURL: string Keystone's URL.
    region: string The region.
    availabilityZone: string The default zone.
    images: map Images by operating system.
    trustDevicePath: boolean Trusts the device names that Cinder gives.
    enforceFloatingIP: boolean Turns `useFloatingIP` on.
    floatingIPPool: string The external network.
    network: string The servers' network.
    subnetID: string Their subnet.
    securityGroups: string Their security group.
  spec:
    flavor: $(node.flavor)
    image:
      $first:
      - $(node.image)
      - $(datacenter.images.OS)
      - $refuse: "spec.template.cloud.openstack.image: give it, or spec.datacenter.openstack.images"
    serverGroup: $(node.serverGroup)
    instanceReadyCheckPeriod: $(node.instanceReadyCheckPeriod)
    instanceReadyCheckTimeout: $(node.instanceReadyCheckTimeout)
    rootDiskSizeGB: {$first: [$(node.diskSize)]}
    availabilityZone: {$first: [$(node.availabilityZone), $(datacenter.availabilityZone)]}
    region: $(datacenter.region)
    identityEndpoint: $(datacenter.authURL)
    trustDevicePath: {$first: [$(datacenter.trustDevicePath), false]}
    network: $(datacenter.network)
    subnet: $(datacenter.subnetID)
    securityGroups: [$(datacenter.securityGroups)]
    floatingIpPool:
      $if: {$if: $(node.useFloatingIP), then: true, else: $(datacenter.enforceFloatingIP)}
      then:
        $first:
        - $(datacenter.floatingIPPool)
        - $refuse: "spec.datacenter.openstack.floatingIPPool: is required for floating addresses"
    tags: {$join: [$(node.tags), {kubernetes-cluster: $(cluster), system-cluster: $(cluster), system-project: $(project)}]}

packet:
  provider: packet
  credentials: [token, projectID]
  node:
    instanceType: string! The plan.
    tags: list The servers' tags.
  datacenter:
    metro: string The metro. Give it, `facilities`, or both.
    facilities: list The facilities.
  spec:
    $refuse: "spec.template.cloud.packet: Equinix Metal closed on 30 June 2026; choose another cloud"

vmwareclouddirector:
  provider: vmware-cloud-director
  credentials: [username, password, organization, url, vdc]
  node:
    cpus: integer How many processors.
    cpuCores: integer How many cores each has.
    memoryMB: integer In MB.
    diskSizeGB: integer In GB.
    diskIOPS: integer The disk's limit.
    template: "string Default: the datacenter's."
    catalog: "string Default: the datacenter's."
    storageProfile: "string Default: the datacenter's."
    ipAllocationMode: "string `POOL` or `DHCP`. Default: `DHCP`."
    vapp: "string Default: the datacenter's."
    network: "string Default: the datacenter's."
    metadata: map The machines' metadata.
  datacenter:
    catalog: string The catalog of templates.
    storageProfile: string The storage profile.
    templates: map Templates by operating system.
    vapp: string The vApp.
    ovdcNetwork: string The network.
    allowInsecure: boolean Doesn't verify the API's certificate.
  spec:
    template:
      $first:
      - $(node.template)
      - $(datacenter.templates.OS)
      - $refuse: "spec.template.cloud.vmwareclouddirector.template: give it, or spec.datacenter.vmwareclouddirector.templates"
    cpus: $(node.cpus)
    cpuCores: $(node.cpuCores)
    memoryMB: $(node.memoryMB)
    diskSizeGB: {$first: [$(node.diskSizeGB)]}
    diskIOPS: $(node.diskIOPS)
    ipAllocationMode: $(node.ipAllocationMode)
    metadata: $(node.metadata)
    catalog: {$first: [$(node.catalog), $(datacenter.catalog)]}
    storageProfile: {$first: [$(node.storageProfile), $(datacenter.storageProfile)]}
    vapp: {$first: [$(node.vapp), $(datacenter.vapp)]}
    network: {$first: [$(node.network), $(datacenter.ovdcNetwork)]}
    allowInsecure: $(datacenter.allowInsecure)

vsphere:
  provider: vsphere
  credentials: [username, password, vsphereURL]
  node:
    cpus: integer How many processors.
    memory: integer In MB.
    diskSizeGB: integer In GB.
    template: "string Default: the datacenter's."
    tags:
      list: The machines' tags.
      fields:
        name: string Its name.
        description: string Its description.
        categoryID: "string Default: the datacenter's `tagCategoryID`."
  datacenter:
    datacenter: string The datacenter.
    cluster: string The vSphere cluster.
    datastore: string The datastore, unless there is a `datastoreCluster`.
    datastoreCluster: string A datastore cluster.
    resourcePool: string The resource pool.
    vmNetName: string The network.
    folder: "string Default: `<rootPath>/<clusterName>`."
    rootPath: string The parent of the default folder.
    templates: map Templates by operating system.
    tagCategoryID: string The category of tags that name none.
    allowInsecure: boolean Doesn't verify the API's certificate.
  spec:
    templateVMName:
      $first:
      - $(node.template)
      - $(datacenter.templates.OS)
      - $refuse: "spec.template.cloud.vsphere.template: give it, or spec.datacenter.vsphere.templates"
    cpus: $(node.cpus)
    memoryMB: $(node.memory)
    diskSizeGB: {$first: [$(node.diskSizeGB)]}
    tags:
      $each: $(node.tags)
      then:
        name: $(item.name)
        description: $(item.description)
        categoryID: {$first: [$(item.categoryID), $(datacenter.tagCategoryID)]}
    datacenter: $(datacenter.datacenter)
    cluster: $(datacenter.cluster)
    datastoreCluster: $(datacenter.datastoreCluster)
    datastore: {$if: $(datacenter.datastoreCluster), else: $(datacenter.datastore)}
    resourcePool: $(datacenter.resourcePool)
    vmNetName: $(datacenter.vmNetName)
    folder: {$first: [$(datacenter.folder), $(datacenter.rootPath)/$(cluster)]}
    allowInsecure: $(datacenter.allowInsecure)
