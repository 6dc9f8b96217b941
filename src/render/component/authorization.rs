//! The API server's authorizers.

use super::Process;
use crate::render::flags::Flags;

pub const FILE_FLAG: &str = "authorization-config";
const MODE_FLAG: &str = "authorization-mode";
/// Each of our authorizers, and who depends on it.
const OURS: [(&str, &str); 2] = [("Node", "kubelets"), ("RBAC", "controllers and add-ons")];

/// The order of the authorizers decides requests, so the user's replace ours, and one that they leave out is reported.
pub fn configure(process: &mut Process) {
    process.flags.set(MODE_FLAG, OURS.map(|(name, _)| name).join(","));
    let (flag, used) = match process.mounted.get(FILE_FLAG) {
        Some(file) => {
            let authorizers = file["authorizers"].as_array().into_iter().flatten();
            (FILE_FLAG, authorizers.filter_map(|each| each["type"].as_str()).collect())
        }
        None => (MODE_FLAG, process.flags.items(MODE_FLAG)),
    };
    if used.is_empty() || used.contains(&"AlwaysAllow") {
        return;
    }
    process.ignored.extend(OURS.iter().filter(|(name, _)| !used.contains(name)).map(|(name, clients)| {
        format!("spec.extraArgs: --{flag} replaces our authorizers, and lacks {name}, which {clients} rely on")
    }));
}

/// The binary turns anonymous requests off when nothing would limit them.
pub fn allows_everyone(flags: &Flags) -> bool {
    let has_none = flags.user_removes(MODE_FLAG) && !flags.user_sets(MODE_FLAG) && !flags.user_sets(FILE_FLAG);
    has_none || flags.items(MODE_FLAG).contains(&"AlwaysAllow")
}
