//! Renders the ControlPlane of a hosted Cluster.

use json_patch::merge;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{AUDIT_POLICY, LOG_DIRECTORY, Plan, add_missing, audit_policy, network};
use crate::{
    api::{GROUP, matryoshka::ControlPlane, problem::Problem},
    pki::AltName,
    render::{Settings, control_plane, flags},
    util::encoding::without_nulls,
};

pub(super) const TYPE_ANNOTATION: &str = "k8s.io/apiserver.type";

impl Plan<'_> {
    /// Returns the ControlPlane and its ignored fields. The ControlPlane is returned as JSON, because decoding would
    /// drop the unknown fields that the API server should refuse.
    pub fn control_plane(&self, settings: &Settings) -> Result<(Value, Vec<String>), Problem> {
        let arguments = |index: usize| {
            let is_controller_manager = index == 1;
            let masks = is_controller_manager.then(|| self.network.mask_flags()).into_iter().flatten();
            flags::merge_pairs(masks, self.flags[index].clone())
                .into_iter()
                .map(|(name, value)| format!("--{name}={value}"))
                .collect::<Vec<_>>()
        };
        let external = self.spec.etcd.as_ref().and_then(|etcd| etcd.external.as_ref());
        let ranges = |ranges| network::joined(ranges).split(',').collect::<Value>();
        let enabled = self.skips_addons().then_some(false);
        let mut spec = without_nulls(json!({
            "version": self.version.tag,
            "imageRegistry": self.spec.image_registry,
            "deletionPolicy": self.spec.deletion_policy,
            "network": {"podCIDRs": ranges(&self.network.pods), "serviceCIDRs": ranges(&self.network.services), "dnsDomain": self.network.domain},
            "expose": self.expose(),
            "etcd": external.map(|etcd| json!({"external": {"servers": etcd.endpoints}})),
            "apiServer": {"extraArgs": arguments(0), "overlay": self.audit_volumes()},
            "controllerManager": {"extraArgs": arguments(1)},
            "scheduler": {"extraArgs": arguments(2)},
            "addons": {"coreDNS": {"enabled": enabled}, "kubeProxy": {"enabled": enabled, "mode": self.uses_ipvs().then_some("ipvs")}},
        }));
        if let Some(changes) = &self.spec.control_plane {
            if let Some(field) =
                ["version", "network", "clusterName"].into_iter().find(|field| changes.get(field).is_some())
            {
                let message = "is derived from the Cluster's other fields; remove it";
                return Err(Problem::invalid(format!("spec.controlPlane.{field}"), message));
            }
            let generated = spec.clone();
            merge(&mut spec, changes);
            restore_flags(&generated, changes, &mut spec);
        }
        let object = json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": "ControlPlane", "metadata": self.metadata(&self.name), "spec": spec});

        let fix_field_path = |text: &str| text.replacen("spec.", "spec.controlPlane.", 1);
        let decoded = serde_path_to_error::deserialize::<_, ControlPlane>(&object);
        let decoded =
            decoded.map_err(|error| Problem::invalid(fix_field_path(&error.path().to_string()), error.inner()))?;
        let planned = control_plane::Plan::new(&decoded, None, settings);
        let ignored =
            planned.map_err(|problem| Problem::new(problem.reason, fix_field_path(&problem.message)))?.ignored;
        Ok((without_nulls(object), ignored.iter().map(|text| fix_field_path(text)).collect()))
    }

    /// Derives the ControlPlane's `spec.expose`. If the user sets the type in `spec.controlPlane`, only the names are
    /// derived, because the ports and addresses might not fit that type.
    fn expose(&self) -> Value {
        if self.spec.control_plane.as_ref().is_some_and(|changes| changes.pointer("/expose/type").is_some()) {
            return json!({"host": self.public_names.first().map(ToString::to_string), "extraSANs": self.certificate_names()});
        }
        let is_public = self.features.public_lb == Some(true);
        let is_internal = self.features.internal_lb == Some(true);
        let is_annotated =
            self.resource.annotations().get(TYPE_ANNOTATION).is_some_and(|type_| type_ == "LoadBalancer");
        // `balancer` is the user's own load balancer (`ha.thirdParty`), which takes the place of a LoadBalancer
        // Service.
        let is_balanced = is_annotated || ((is_public || is_internal) && self.balancer().is_none());
        let frontend = self.annotated_address.map(AltName::Ip).or(self.frontends.first().map(|(host, _)| host.clone()));
        let host = self.public_names.first().or(frontend.as_ref());
        let port = self.frontends.first().map(|(_, port)| *port);
        let is_primary = |address: &std::net::IpAddr| address.is_ipv4() == network::is_ipv4(&self.network.pods[0]);
        let internal = json!({
            "service.beta.kubernetes.io/aws-load-balancer-internal": "true",
            "service.beta.kubernetes.io/azure-load-balancer-internal": "true",
            "service.beta.kubernetes.io/openstack-internal-load-balancer": "true",
            "networking.gke.io/load-balancer-type": "Internal",
        });
        json!({
            "type": if is_balanced { "LoadBalancer" } else if host.is_some() { "NodePort" } else { "ClusterIP" },
            "host": host.map(ToString::to_string),
            "port": port,
            "nodePort": port.filter(|port| (30000..=32767).contains(port)),
            "advertiseAddress": frontend.as_ref().and_then(AltName::address).filter(is_primary),
            "loadBalancerIP": if is_balanced { self.annotated_address } else { None },
            "annotations": (is_balanced && is_internal && !is_public).then_some(internal),
            "extraSANs": self.certificate_names(),
        })
    }

    fn audit_volumes(&self) -> Option<Value> {
        let policy =
            (json!({"name": "audit-policy", "configMap": {"name": self.audit_policy().name_any()}}), "/etc/kubernetes");
        let wanted =
            [(AUDIT_POLICY, policy), (LOG_DIRECTORY, (json!({"name": "audit-log", "emptyDir": {}}), LOG_DIRECTORY))];
        let wanted = wanted.into_iter().filter(|(path, _)| self.uses_path(path));
        let (mounts, volumes): (Vec<_>, Vec<_>) =
            wanted.map(|(_, (volume, path))| (json!({"name": volume["name"], "mountPath": path}), volume)).unzip();
        (!volumes.is_empty()).then(|| json!({"spec": {"additionalVolumes": volumes, "apiServerContainer": {"additionalVolumeMounts": mounts}}}))
    }

    pub fn uses_audit_policy(&self) -> bool {
        self.uses_path(AUDIT_POLICY)
    }

    pub fn audit_policy(&self) -> ConfigMap {
        let data = Some([("audit-policy.yaml".into(), audit_policy())].into());
        ConfigMap { metadata: self.metadata(&self.secret("audit-policy")), data, ..Default::default() }
    }
}

/// Merging `changes` replaces whole lists. This restores the Cluster's flags, and the volumes that they need.
fn restore_flags(generated: &Value, changes: &Value, spec: &mut Value) {
    let texts = |list: &Value| Vec::<String>::deserialize(list).ok();
    for part in ["apiServer", "controllerManager", "scheduler"] {
        if let Some((base, later)) = texts(&generated[part]["extraArgs"]).zip(texts(&changes[part]["extraArgs"])) {
            let removed = texts(&changes[part]["removeArgs"]).unwrap_or_default();
            spec[part]["extraArgs"] = flags::merge_arguments(&base, &later, &removed).into();
        }
    }
    let pod = "/apiServer/overlay/spec";
    for (list, key) in [("additionalVolumes", "name"), ("apiServerContainer/additionalVolumeMounts", "mountPath")] {
        let pointer = format!("{pod}/{list}");
        add_missing(spec.pointer_mut(&pointer), generated.pointer(&pointer), key);
    }
}
