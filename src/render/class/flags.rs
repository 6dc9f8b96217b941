//! Merges the flags of a ControlPlaneClass with those in a tenant's own spec, flag by flag.

use serde_json::Value;

use super::{get, set};
use crate::{api::matryoshka::PlatformSnapshot, render::flags};

/// The parts of a spec that have `extraArgs`.
const COMPONENTS: [&str; 5] = ["apiServer", "controllerManager", "scheduler", "etcd.managed", "addons.kubeProxy"];

fn strings(list: &Value) -> Vec<String> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).map(String::from).collect()
}

/// Adds the class's flags in `defaults` to the spec `tenant`, from which locked fields are already removed. An
/// empty list in `tenant` still replaces the class's list.
pub fn merge(defaults: &Value, tenant: &mut Value) {
    for component in COMPONENTS {
        let [extra, remove] = ["extraArgs", "removeArgs"].map(|field| format!("{component}.{field}"));
        let is_emptied = |path: &str| get(tenant, path).as_array().is_some_and(Vec::is_empty);
        let inherited = strings(get(defaults, &extra));
        let removed = strings(get(tenant, &remove));
        let changes_flags = !get(tenant, &extra).is_null() || !removed.is_empty();
        if changes_flags && !inherited.is_empty() && !is_emptied(&extra) {
            let merged = flags::merge_arguments(&inherited, &strings(get(tenant, &extra)), &removed);
            set(tenant, &extra, merged.into());
        }
        if !removed.is_empty() {
            let inherited = strings(get(defaults, &remove)).into_iter().filter(|name| !removed.contains(name));
            set(tenant, &remove, inherited.chain(removed.clone()).collect());
        }
    }
}

impl PlatformSnapshot {
    /// Returns the component and name of each class flag that a tenant may remove with `removeArgs`.
    pub fn removable_flags(&self) -> impl Iterator<Item = (&'static str, String)> {
        let defaults = Value::from(self.defaults.clone());
        let is_unlocked = |path: &String| self.merges_flags && !super::covers(&self.locked, path);
        COMPONENTS.into_iter().flat_map(move |component| {
            let path = Some(format!("{component}.extraArgs")).filter(is_unlocked);
            let arguments = path.map(|path| strings(get(&defaults, &path))).unwrap_or_default();
            arguments.into_iter().map(move |argument| (component, flags::name_of(&argument)))
        })
    }
}
