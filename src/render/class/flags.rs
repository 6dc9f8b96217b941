//! Merges a class's flags with a tenant's, flag by flag.

use serde_json::Value;

use super::{get, set};
use crate::{api::matryoshka::Platform, render::flags};

/// The parts of a spec that have `extraArgs`.
const PARTS: [&str; 5] = ["apiServer", "controllerManager", "scheduler", "etcd.managed", "addons.kubeProxy"];

fn texts(list: &Value) -> Vec<String> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).map(String::from).collect()
}

/// Adds the flags of `defaults` to `own`, which holds no locked field. An empty list still replaces the class's.
pub fn merge(defaults: &Value, own: &mut Value) {
    for part in PARTS {
        let [extra, remove] = ["extraArgs", "removeArgs"].map(|field| format!("{part}.{field}"));
        let is_emptied = |path: &str| get(own, path).as_array().is_some_and(Vec::is_empty);
        let (inherited, removed) = (texts(get(defaults, &extra)), texts(get(own, &remove)));
        let changes_flags = !get(own, &extra).is_null() || !removed.is_empty();
        if changes_flags && !inherited.is_empty() && !is_emptied(&extra) {
            let merged = flags::merge_arguments(&inherited, &texts(get(own, &extra)), &removed);
            set(own, &extra, merged.into());
        }
        if !removed.is_empty() {
            let inherited = texts(get(defaults, &remove)).into_iter().filter(|name| !removed.contains(name));
            set(own, &remove, inherited.chain(removed.clone()).collect());
        }
    }
}

impl Platform {
    /// The part and the name of each flag of the class's that a tenant's `removeArgs` leaves out.
    pub fn removable_flags(&self) -> impl Iterator<Item = (&'static str, String)> {
        let defaults = Value::from(self.defaults.clone());
        let is_open = |path: &String| self.merges_flags && !super::covers(&self.locked, path);
        PARTS.into_iter().flat_map(move |part| {
            let path = Some(format!("{part}.extraArgs")).filter(is_open);
            let arguments = path.map(|path| texts(get(&defaults, &path))).unwrap_or_default();
            arguments.into_iter().map(move |argument| (part, flags::name_of(&argument)))
        })
    }
}
