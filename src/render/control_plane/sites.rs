//! Renders the sites add-on, which is the controller of a tenant's NodeUnits and NodeGroups. A NodeUnit is a set of
//! Nodes, such as those at one location (a site), that get the same labels and taints. A NodeGroup is a set of units.
//!
//! The controller runs in the host cluster, because on the tenant's nodes a unit's taint could evict the only
//! controller that can remove that taint.

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, DeploymentSpec},
        core::v1::{Container, PodSpec, PodTemplateSpec, Probe, SecretVolumeSource, Volume, VolumeMount},
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::core::ObjectMeta;
use serde_json::json;

use super::{Plan, TenantObject, addons::SYSTEM, children::kubeconfig, joining::grant};
use crate::{
    api::{self, matryoshka::Kubeconfig, names, problem::Problem, site},
    render::{
        inputs::{Inputs, Source, SourceKind},
        overlay, pod,
        references::{self, Reference},
    },
};

pub(super) const USER: &str = "matryoshka:sites";
pub const SITES_LEASE: &str = "matryoshka-sites";

impl Plan<'_> {
    pub fn has_sites(&self) -> bool {
        self.spec.addons.as_ref().and_then(|addons| addons.sites.as_ref()?.enabled) == Some(true)
    }

    /// Returns the Lease that the controller holds in the tenant's `kube-system`, if the add-on is on.
    pub fn sites_lease(&self) -> Option<&'static str> {
        self.has_sites().then_some(SITES_LEASE)
    }

    pub fn sites_kubeconfig(&self) -> Kubeconfig {
        let metadata = self.metadata(&self.children.sites);
        let server = self.internal_url();
        kubeconfig(metadata, &self.record.cluster.name, ("sites", "sites-kubeconfig"), &server, self.secret_labels())
    }

    pub fn sites_source(&self) -> Result<Source, Problem> {
        Source::new(SourceKind::Secret, &self.secret("sites-kubeconfig"), "spec.clusterName")
    }

    pub(super) fn sites_references(&self) -> Result<Vec<Reference>, Problem> {
        let keys = Some(vec!["kubeconfig".into()]);
        let field = "spec.addons.sites".into();
        Ok(vec![Reference { source: self.sites_source()?, keys, optional: false, field }])
    }

    pub fn sites_app(&self) -> String {
        names::app_label("Sites", &self.name)
    }

    pub fn sites_deployment(&self, digests: &Inputs<[u8; 32]>) -> Result<Deployment, Problem> {
        let source = self.sites_source()?;
        let app = self.sites_app();
        let directory = names::mount_path("kubeconfig");
        let arguments = [
            "operator",
            "--controllers=sites",
            &format!("--kubeconfig={directory}/kubeconfig"),
            "--leader-elect",
            "--leader-election-namespace=kube-system",
            &format!("--leader-election-id={SITES_LEASE}"),
        ];
        let probe = pod::http_probe("/readyz", IntOrString::String("health".into()));
        let container = Container {
            image: Some(self.pods.helper_image.clone()),
            args: Some(arguments.map(String::from).into()),
            ports: Some(pod::ports(&[("metrics", 8080), ("health", 8081)])),
            readiness_probe: Some(Probe { period_seconds: Some(2), ..probe }),
            resources: Some(pod::resources_or_default(&self.pods.resources.sites, "10m", "32Mi")),
            volume_mounts: Some(vec![VolumeMount { read_only: Some(true), ..pod::mount("kubeconfig", &directory) }]),
            ..pod::restricted_container("sites", &[])
        };
        let secret_name = Some(source.name().into());
        let secret = SecretVolumeSource { secret_name, default_mode: Some(0o440), ..Default::default() };
        let mut pod = PodSpec {
            automount_service_account_token: Some(false),
            enable_service_links: Some(false),
            security_context: Some(pod::restricted_context()),
            containers: vec![container],
            volumes: Some(vec![Volume { name: "kubeconfig".into(), secret: Some(secret), ..Default::default() }]),
            ..Default::default()
        };
        overlay::merge_pod(&mut pod, self.pods.overlay())?;
        let mut labels = self.metadata("").labels.unwrap_or_default();
        labels.extend(pod::app_labels(&app));
        let metadata = Some(ObjectMeta { labels: Some(labels), ..Default::default() });
        let mut template = PodTemplateSpec { metadata, spec: Some(pod) };
        references::add_checksum(&mut template, &self.sites_references()?, digests)?;
        let spec =
            DeploymentSpec { replicas: Some(1), selector: pod::app_selector(&app), template, ..Default::default() };
        Ok(Deployment { metadata: self.metadata(&self.children.sites), spec: Some(spec), status: None })
    }

    /// Returns the controller's RBAC objects in the tenant.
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
        let lease_rules = json!([
            rule("coordination.k8s.io", &["leases"], &["create"]),
            {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "resourceNames": [SITES_LEASE], "verbs": ["get", "update"]},
        ]);
        [grant(None, USER, rules, &[("User", USER)]), grant(SYSTEM, USER, lease_rules, &[("User", USER)])].concat()
    }

    /// Returns the CRDs. They stay when the add-on is turned off, because deleting them would delete the tenant's
    /// units.
    pub(super) fn sites_crds(&self) -> impl Iterator<Item = TenantObject> {
        let kinds = api::THIRD_PARTY_KINDS
            .iter()
            .filter(|(name, _)| self.has_sites() && ["NodeUnit", "NodeGroup"].contains(name));
        kinds.map(|(_, crd)| TenantObject {
            object: json!(crd()),
            is_editable: true,
            is_wanted: true,
            keeps_template: self.keeps_template,
        })
    }
}
