//! The names that the operator derives, and the limits that Kubernetes puts on names.

use std::fmt::Display;

use k8s_openapi::api::core::v1::Taint;

use crate::{
    api::{self, problem::Problem},
    util::hash::short_hash,
};

/// Labels a component's Deployment and pods. Users' Services select on this label.
pub const APP_LABEL: &str = "matryoshka.onmetal.de/app";
/// Labels every object that a ControlPlane writes, and holds the ControlPlane's name.
pub const CONTROL_PLANE_LABEL: &str = "matryoshka.onmetal.de/control-plane";
/// Labels a ControlPlane's pods with their version, from which the operator reads the progress of an upgrade.
pub const VERSION_LABEL: &str = "matryoshka.onmetal.de/version";
/// Holds the owner's `Kind/name`. It shows ownership where there is no owner reference: on the Secrets of CAs and other
/// root keys, and after a restore or an orphaning delete.
pub const WRITER_ANNOTATION: &str = "matryoshka.onmetal.de/written-by";
/// Says which operator shard reconciles a resource.
pub const SHARD_LABEL: &str = "matryoshka.onmetal.de/shard";
/// Marks the ConfigMap that lists what deletions in a namespace couldn't clean up, and holds that namespace's name.
pub const LEFT_BEHIND_LABEL: &str = "matryoshka.onmetal.de/left-behind";
/// Names the DaemonSet and ServiceAccount, in a tenant's kube-system, of the agent that tunnels to the API server.
pub const AGENT: &str = "matryoshka-agent";
/// The user name in the operator's client certificate for a tenant.
pub const OPERATOR: &str = "matryoshka:operator";

/// The maximum length of a name, by what the name is used for.
#[derive(Clone, Copy, Debug)]
pub enum Limit {
    /// Leaves room for `-etcd` in the name of a StatefulSet.
    ControlPlane = api::LONGEST_CONTROL_PLANE as isize,
    /// Leaves room for a revision's hash in a label.
    StatefulSet = api::LONGEST_STATEFUL_SET as isize,
    Label = 63,
    CommonName = 64,
    /// Leaves room for the suffix of a ReplicaSet.
    Deployment = 242,
}

/// Returns the name itself if it fits, or else a prefix and a hash of the whole name.
pub fn fit(name: &str, limit: Limit) -> String {
    const HASH: usize = 10;
    if name.len() <= limit as usize {
        return name.into();
    }
    let start = &name[..name.floor_char_boundary(limit as usize - HASH - 1)];
    format!("{}-{}", start.trim_end_matches(['-', '.']), short_hash(name, HASH / 2))
}

pub fn app_label(kind: &str, name: &str) -> String {
    fit(&format!("{}-{name}", kind.to_lowercase()), Limit::Label)
}

/// Returns the name of a volume that the operator adds to a pod. `slot` is the volume's purpose, such as `tls`.
pub fn volume(slot: &str) -> String {
    format!("matryoshka-onmetal-de-{slot}")
}

pub fn mount_path(slot: &str) -> String {
    format!("/srv/kubernetes/{slot}")
}

/// A name from a spec must pass this check before it becomes part of a URL.
pub fn check_object_name(field: impl Display, name: &str) -> Result<(), Problem> {
    if name.is_empty() {
        return Err(Problem::invalid(field, "a name is required"));
    }
    if !is_subdomain(name) {
        let rule = "use at most 253 lower-case letters, digits, '-' and '.', with a letter or digit at each end";
        return Err(Problem::invalid(field, format!("{name:?} is not a valid name: {rule}")));
    }
    Ok(())
}

/// Checks the name of a resource that also names a Service, and so can't be shortened.
pub fn check_service_name(name: &str, limit: Limit) -> Result<(), Problem> {
    let limit = limit as usize;
    if name.len() > limit
        || !is_subdomain(name)
        || name.contains('.')
        || !name.starts_with(|c: char| c.is_ascii_lowercase())
    {
        return Err(Problem::invalid("metadata.name", api::service_name_rule(limit)));
    }
    Ok(())
}

/// Returns the DNS names of a Service that don't depend on the host cluster's domain, the longest last.
pub fn of_service(name: &str, owner: &kube::core::ObjectMeta) -> [String; 3] {
    let namespace = owner.namespace.as_deref().unwrap_or("default");
    [name.into(), format!("{name}.{namespace}"), format!("{name}.{namespace}.svc")]
}

/// A pattern is an exact name, or a prefix followed by `*`.
pub fn matches_any(patterns: &[String], name: &str) -> bool {
    patterns.iter().any(|pattern| pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start)))
}

/// Returns advice on deleting a control plane with its data. The command names the namespace, so that it can't delete
/// a control plane of the same name in another namespace.
pub fn purge_advice(control_plane: &str, owner: &kube::core::ObjectMeta) -> String {
    let namespace = owner.namespace.as_deref().unwrap_or("default");
    format!("To start over with no data, run: matryoshka delete {control_plane} -n {namespace} --purge")
}

pub fn check_data_key(field: impl Display, key: &str) -> Result<(), Problem> {
    if key.is_empty() || key.len() > 253 || key == "." || key.starts_with("..") || !key.chars().all(is_name_character) {
        return Err(Problem::invalid(
            field,
            format!("{key:?} is not a valid key: use letters, digits, '-', '_' and '.'"),
        ));
    }
    Ok(())
}

pub fn check_labels<'a>(
    field: &str,
    labels: impl IntoIterator<Item = (&'a String, &'a String)>,
) -> Result<(), Problem> {
    for (key, value) in labels {
        if !is_label_key(key) || !(value.is_empty() || is_label_word(value)) {
            return Err(Problem::invalid(field, format!("{key:?}: {value:?} is not a valid label: {LABEL_RULE}")));
        }
    }
    Ok(())
}

/// Kubernetes validates an annotation's key like a label's key, after converting it to lower case.
pub fn check_annotation_key(field: &str, key: &str) -> Result<(), Problem> {
    if is_label_key(&key.to_lowercase()) {
        return Ok(());
    }
    Err(Problem::invalid(field, format!("{key:?} is not a valid annotation key: {LABEL_RULE}")))
}

const LABEL_RULE: &str = "use at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

fn is_label_word(text: &str) -> bool {
    text.len() <= 63 && has_alphanumeric_ends(text) && text.chars().all(is_name_character)
}

fn is_label_key(key: &str) -> bool {
    key.split_once('/').map_or(is_label_word(key), |(prefix, name)| is_subdomain(prefix) && is_label_word(name))
}

pub fn check_taint(field: &str, taint: &Taint) -> Result<(), Problem> {
    check_labels(field, [(&taint.key, &taint.value.clone().unwrap_or_default())])?;
    match api::TAINT_EFFECTS.contains(&taint.effect.as_str()) {
        true => Ok(()),
        false => Err(Problem::invalid(format!("{field}.effect"), "must be NoSchedule, PreferNoSchedule or NoExecute")),
    }
}

pub fn is_subdomain(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    name.len() <= 253 && name.split('.').all(|part| has_alphanumeric_ends(part) && part.chars().all(allowed))
}

fn has_alphanumeric_ends(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.ends_with(|c: char| c.is_ascii_alphanumeric())
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

/// Rejects credentials, a query and a fragment, so that the URL is safe to quote in a status.
pub fn is_url(text: &str, schemes: &[&str]) -> bool {
    let Ok(url) = text.parse::<http::Uri>() else { return false };
    let has_host = url.authority().is_some_and(|server| !server.host().is_empty() && !server.as_str().contains('@'));
    has_host && url.scheme_str().is_some_and(|scheme| schemes.contains(&scheme)) && !text.contains(['?', '#'])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn a_name_that_fits_is_kept() {
        assert_eq!(app_label("KubeAPIServer", "1st.example"), "kubeapiserver-1st.example");
        assert_eq!(fit(&"a".repeat(63), Limit::Label), "a".repeat(63));
    }

    #[test]
    fn the_shortened_form_never_changes_because_selectors_hold_it() {
        assert_eq!(fit(&"a".repeat(64), Limit::Label), format!("{}-ffe054fe7a", "a".repeat(52)));
    }

    #[test]
    fn names_that_could_leave_the_namespace_are_refused() {
        for name in ["", "..", "../other/secrets/x", "a/b", "a?watch=1", "A", "a..b", "-a"] {
            assert!(check_object_name("spec.x", name).unwrap_err().message.starts_with("spec.x: "), "{name}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn shortened_names_are_valid_and_distinct(stem in "[a-z0-9]([.-]?[a-z0-9]){0,125}") {
            let (first, second) = (format!("{stem}a"), format!("{stem}b"));
            for limit in [Limit::Label, Limit::CommonName, Limit::Deployment] {
                let short = fit(&first, limit);
                prop_assert!(short.len() <= limit as usize && is_subdomain(&short), "{short}");
                prop_assert_ne!(short, fit(&second, limit));
            }
        }
    }
}
