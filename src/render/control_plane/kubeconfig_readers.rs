//! Renders the Role and the RoleBinding that let tenants read a control plane's kubeconfig, and no other Secret.

use k8s_openapi::api::rbac::v1::{PolicyRule, Role, RoleBinding, RoleRef, Subject};

use super::Plan;

impl Plan<'_> {
    pub fn kubeconfig_readers(&self, subjects: Vec<Subject>) -> (Role, RoleBinding) {
        let name = format!("{}-kubeconfig", self.name);
        let rule = PolicyRule {
            api_groups: Some(vec![String::new()]),
            resources: Some(vec!["secrets".into()]),
            resource_names: Some(vec![self.secret("kubeconfig")]),
            verbs: vec!["get".into()],
            ..Default::default()
        };
        let metadata = self.metadata(&name);
        let role_ref = RoleRef { api_group: "rbac.authorization.k8s.io".into(), kind: "Role".into(), name };
        (
            Role { metadata: metadata.clone(), rules: Some(vec![rule]) },
            RoleBinding { metadata, role_ref, subjects: Some(subjects) },
        )
    }
}
