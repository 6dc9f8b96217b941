//! The controller of a tenant's NodeUnits and NodeGroups. It runs beside the API server: on the
//! tenant's own nodes, a unit's taint could evict the only thing that can remove that taint.

use k8s_openapi::api::apps::v1::Deployment;
use serde_json::json;

use super::{Plan, TenantObject, addons::SYSTEM, children::kubeconfig, joining::grant};
use crate::{
    api::{self, matryoshka::Kubeconfig, names, problem::Problem, site},
    render::{
        inputs::{Inputs, Source, SourceKind},
        overlay, pod,
        references::{self, Reference},
        typed,
    },
};

pub(super) const USER: &str = "matryoshka:sites";

impl Plan<'_> {
    pub fn has_sites(&self) -> bool {
        self.spec.addons.as_ref().and_then(|addons| addons.sites.as_ref()?.enabled) == Some(true)
    }

    pub fn sites_kubeconfig(&self) -> Kubeconfig {
        let (metadata, server) = (self.metadata(&self.children.sites), self.internal_url());
        kubeconfig(metadata, &self.record.cluster_name, ("sites", "sites-kubeconfig"), &server, self.secret_labels())
    }

    pub fn sites_source(&self) -> Result<Source, Problem> {
        Source::new(SourceKind::Secret, &self.secret("sites-kubeconfig"), "spec.clusterName")
    }

    pub(super) fn sites_references(&self) -> Result<Vec<Reference>, Problem> {
        let (keys, field) = (Some(vec!["kubeconfig".into()]), "spec.addons.sites".into());
        Ok(vec![Reference { source: self.sites_source()?, keys, optional: false, field }])
    }

    pub fn sites_app(&self) -> String {
        names::app_label("Sites", &self.name)
    }

    pub fn sites_deployment(&self, digests: &Inputs<[u8; 32]>) -> Result<Deployment, Problem> {
        let (source, app) = (self.sites_source()?, self.sites_app());
        let read = self.sites_references()?;
        references::check(&read, digests)?;
        let checksum = references::checksum(&read, digests);
        let mut container = json!(pod::restricted_container("sites", &[]));
        container["image"] = self.pods.helper_image.as_str().into();
        container["args"] = json!([
            "operator",
            "--controllers=sites",
            format!("--kubeconfig={}/kubeconfig", names::mount_path("kubeconfig")),
            "--leader-elect",
            "--leader-election-namespace=kube-system",
            "--leader-election-id=matryoshka-sites",
        ]);
        container["ports"] =
            json!([{"name": "metrics", "containerPort": 8080}, {"name": "health", "containerPort": 8081}]);
        container["readinessProbe"] = json!({"httpGet": {"path": "/readyz", "port": "health"}, "periodSeconds": 2});
        container["resources"] = json!(pod::sized(&self.pods.resources.sites, "10m", "32Mi"));
        container["volumeMounts"] =
            json!([{"name": "kubeconfig", "mountPath": names::mount_path("kubeconfig"), "readOnly": true}]);
        let mut labels = self.metadata("").labels.unwrap_or_default();
        labels.extend(pod::app_labels(&app));
        let mut pod = typed(json!({
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "securityContext": pod::restricted_context(),
            "containers": [container],
            "volumes": [{"name": "kubeconfig", "secret": {"secretName": source.name(), "defaultMode": 0o440}}],
        }));
        overlay::merge_pod(&mut pod, self.pods.overlay())?;
        let pods =
            json!({"metadata": {"labels": labels, "annotations": {pod::CHECKSUM_ANNOTATION: checksum}}, "spec": pod});
        let spec = json!({"replicas": 1, "selector": pod::app_selector(&app), "template": pods});
        Ok(typed(json!({"metadata": self.metadata(&self.children.sites), "spec": spec})))
    }

    /// Its rights in the tenant.
    pub(super) fn sites_grants(&self) -> Vec<TenantObject> {
        let rule = |group: &str, resources: &[&str], verbs: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
        let rules = json!([
            rule(site::GROUP, &["nodeunits"], &["get", "list", "watch", "create", "patch", "delete"]),
            rule(site::GROUP, &["nodegroups"], &["list", "watch"]),
            rule(site::GROUP, &["nodeunits/status", "nodegroups/status"], &["patch"]),
            rule(site::GROUP, &["nodegroups/finalizers"], &["update"]),
            rule("", &["nodes"], &["list", "watch", "patch"]),
            rule("", &["events"], &["create"]),
            rule("", &["pods", "services"], &["list"]),
            rule("apps", &["deployments", "replicasets", "daemonsets", "statefulsets"], &["list"]),
            rule("batch", &["jobs", "cronjobs"], &["list"]),
        ]);
        let lease = json!([
            rule("coordination.k8s.io", &["leases"], &["create"]),
            {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "resourceNames": ["matryoshka-sites"], "verbs": ["get", "update"]},
        ]);
        [grant(None, USER, rules, &[("User", USER)]), grant(SYSTEM, USER, lease, &[("User", USER)])].concat()
    }

    /// They stay when the add-on is turned off, as the tenant's units would go with them.
    pub(super) fn sites_kinds(&self) -> impl Iterator<Item = TenantObject> {
        let kinds =
            api::ADOPTED_KINDS.iter().filter(|(name, _)| self.has_sites() && ["NodeUnit", "NodeGroup"].contains(name));
        kinds.map(|(_, crd)| TenantObject {
            object: json!(crd()),
            is_editable: true,
            is_wanted: true,
            is_frozen: self.is_frozen,
        })
    }
}
