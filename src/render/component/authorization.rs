//! The API server's authorizers.

use super::Process;
use crate::render::flags::Flags;

pub const FILE_FLAG: &str = "authorization-config";
const MODE_FLAG: &str = "authorization-mode";
/// The default authorizers, each with the clients that depend on it.
const DEFAULTS: [(&str, &str); 2] = [("Node", "kubelets"), ("RBAC", "controllers and add-ons")];

/// The order of authorizers matters, so the user's list replaces the default one. A missing default is reported.
pub fn configure(process: &mut Process) {
    process.flags.set(MODE_FLAG, DEFAULTS.map(|(name, _)| name).join(","));
    let (flag, used) = match process.mounted.get(FILE_FLAG) {
        Some(file) => {
            let authorizers = file["authorizers"].as_array().into_iter().flatten();
            (FILE_FLAG, authorizers.filter_map(|authorizer| authorizer["type"].as_str()).collect())
        }
        None => (MODE_FLAG, process.flags.items(MODE_FLAG)),
    };
    if used.is_empty() || used.contains(&"AlwaysAllow") {
        return;
    }
    process.ignored.extend(DEFAULTS.iter().filter(|(name, _)| !used.contains(name)).map(|(name, clients)| {
        format!(
            "spec.extraArgs: --{flag} replaces the default authorizers, and lacks {name}, which {clients} rely on. \
             Add the {name} authorizer"
        )
    }));
}

/// Returns whether every request is authorized, which is also the case if no flag names an authorizer, because the
/// binary defaults to AlwaysAllow. The API server then turns anonymous requests off.
pub fn allows_everyone(flags: &Flags) -> bool {
    let has_none = flags.user_removes(MODE_FLAG) && !flags.user_sets(MODE_FLAG) && !flags.user_sets(FILE_FLAG);
    has_none || flags.items(MODE_FLAG).contains(&"AlwaysAllow")
}
