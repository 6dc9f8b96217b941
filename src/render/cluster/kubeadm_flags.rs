//! Merges the user's `extraArgs` with the operator's and with kubeadm's defaults. Otherwise a flag that holds a list,
//! such as `enable-admission-plugins`, would replace kubeadm's default items.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::add_missing;
use crate::render::flags::merge_pairs;

/// Each component, and kubeadm's defaults for its list flags. `service-account-issuer` is left out because some
/// releases of kubeadm sort a repeated flag by value, which would change the issuer that signs tokens.
const KUBEADM_LISTS: [(&str, &[(&str, &str)]); 4] = [
    (
        "/apiServer",
        &[
            ("enable-admission-plugins", "NodeRestriction"),
            ("requestheader-allowed-names", "front-proxy-client"),
            ("requestheader-extra-headers-prefix", "X-Remote-Extra-"),
            ("requestheader-group-headers", "X-Remote-Group"),
            ("requestheader-username-headers", "X-Remote-User"),
            ("service-account-key-file", "/etc/kubernetes/pki/sa.pub"),
        ],
    ),
    ("/controllerManager", &[("controllers", "*,bootstrapsigner,tokencleaner")]),
    ("/scheduler", &[]),
    ("/etcd/local", &[]),
];

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Argument {
    name: String,
    value: String,
}

fn pairs(component: &Value) -> Option<Vec<(String, String)>> {
    let arguments = Vec::<Argument>::deserialize(&component["extraArgs"]).ok()?;
    Some(arguments.into_iter().map(|Argument { name, value }| (name, value)).collect())
}

/// `generated` is the document from the Cluster's own fields, and `document` is a copy with `spec.kubeadm` applied.
/// A list that doesn't consist of names and values is left unchanged for kubeadm to validate.
pub fn merge(generated: &Value, document: &mut Value) {
    for (pointer, lists) in KUBEADM_LISTS {
        let (Some(base), Some(component)) = (generated.pointer(pointer), document.pointer_mut(pointer)) else {
            continue;
        };
        add_missing(component.get_mut("extraVolumes"), base.get("extraVolumes"), "mountPath");
        let Some((base, user_flags)) = pairs(base).zip(pairs(component)) else { continue };
        let combined = merge_pairs(base, user_flags);
        let defaults = lists.iter().filter(|(list, _)| combined.iter().any(|(name, _)| name == list));
        let defaults: Vec<_> = defaults.map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let merged = merge_pairs(defaults, combined).into_iter().map(|(name, value)| Argument { name, value });
        component["extraArgs"] = json!(merged.collect::<Vec<_>>());
    }
}
