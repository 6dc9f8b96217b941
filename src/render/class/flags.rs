//! Merges the flags of a ControlPlaneClass with those in a tenant's own spec, flag by flag.

use serde_json::Value;

use super::{covers, get, set};
use crate::{api::matryoshka::PlatformSnapshot, render::flags};

/// The parts of a spec that have `extraArgs`.
const COMPONENTS: [&str; 5] = ["apiServer", "controllerManager", "scheduler", "etcd.managed", "addons.kubeProxy"];

/// Each field that flags can override, the part that takes those flags, and how their names begin.
const OVERRIDING_FLAGS: [(&str, &str, &[&str]); 5] = [
    ("audit", "apiServer", &["audit-"]),
    ("authentication", "apiServer", &["authentication-", "oidc-", "token-auth-file"]),
    ("apiServer.featureGates", "apiServer", &["feature-gates"]),
    ("controllerManager.featureGates", "controllerManager", &["feature-gates"]),
    ("scheduler.featureGates", "scheduler", &["feature-gates"]),
];

fn strings(list: &Value) -> Vec<String> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).map(String::from).collect()
}

/// Removes the flags from the spec `tenant` that would override a locked field, and returns a description of each.
pub fn remove_locked(locks: &[String], tenant: &mut Value) -> Vec<String> {
    let mut removed = Vec::new();
    for (field, component, prefixes) in OVERRIDING_FLAGS {
        // A flag can also override a lock on a part of the field, such as `audit.webhook`.
        let Some(lock) = locks.iter().find(|lock| covers(&[lock], field) || covers(&[field], lock)) else { continue };
        for path in ["extraArgs", "removeArgs"].map(|list| format!("{component}.{list}")) {
            let overrides = |flag: &String| prefixes.iter().any(|prefix| flags::name_of(flag).starts_with(prefix));
            let (locked, kept): (Vec<_>, Vec<_>) = strings(get(tenant, &path)).into_iter().partition(overrides);
            if !locked.is_empty() {
                // An empty list would remove the class's flags too.
                set(tenant, &path, if kept.is_empty() { Value::Null } else { kept.into() });
            }
            let describe = |flag: &String| format!("spec.{path}: --{} would override {lock}", flags::name_of(flag));
            removed.extend(locked.iter().map(describe));
        }
    }
    removed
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
        let is_unlocked = |path: &String| self.merges_flags && !covers(&self.locked, path);
        COMPONENTS.into_iter().flat_map(move |component| {
            let path = Some(format!("{component}.extraArgs")).filter(is_unlocked);
            let arguments = path.map(|path| strings(get(&defaults, &path))).unwrap_or_default();
            arguments.into_iter().map(move |argument| (component, flags::name_of(&argument)))
        })
    }
}
