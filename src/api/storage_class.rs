//! Chooses the default StorageClass as Kubernetes does.

use std::cmp::Reverse;

use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;

const DEFAULT_ANNOTATIONS: [&str; 2] =
    ["storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class"];

/// Of several classes that are marked as the default, Kubernetes takes the newest, and then the first by name.
pub fn default_of(classes: &[StorageClass]) -> Option<&StorageClass> {
    let is_marked = |class: &&StorageClass| {
        DEFAULT_ANNOTATIONS.iter().any(|key| class.annotations().get(*key).is_some_and(|value| value == "true"))
    };
    classes.iter().filter(is_marked).max_by_key(|class| (class.creation_timestamp(), Reverse(class.name_any())))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_newest_marked_class_is_the_default() {
        let class = |(name, year, mark)| {
            let annotations = json!({DEFAULT_ANNOTATIONS[0]: mark});
            let created = format!("{year}-01-01T00:00:00Z");
            let metadata = json!({"name": name, "creationTimestamp": created, "annotations": annotations});
            serde_json::from_value(json!({"metadata": metadata, "provisioner": "any"})).unwrap()
        };
        let classes = [("a", 2020, "true"), ("b", 2021, "true"), ("c", 2021, "true"), ("d", 2022, "false")].map(class);
        assert_eq!(default_of(&classes).map(ResourceExt::name_any).as_deref(), Some("b"));
        assert_eq!(default_of(&classes[3..]), None);
    }
}
