//! Works out which fields of a spec a ControlPlaneClass locks. A lock is the path of a field that a tenant can't set.

/// Each component's path in the spec, and the name of its container in an overlay and in `resources`.
const COMPONENTS: [(&str, &str); 4] = [
    ("apiServer", "apiServer"),
    ("controllerManager", "controllerManager"),
    ("scheduler", "scheduler"),
    ("etcd.managed", "etcd"),
];

/// Each field of `pods`, and the overlay fields that could override it.
const OVERLAY_OVERRIDES: [(&str, &[&str]); 6] = [
    ("nodeSelector", &["nodeSelector", "nodeName"]),
    ("nodeAffinity", &["affinity.nodeAffinity", "nodeName"]),
    ("tolerations", &["tolerations", "nodeName"]),
    ("priorityClassName", &["priorityClassName", "priority"]),
    ("runtimeClassName", &["runtimeClassName"]),
    ("hostAssignsIDs", &["securityContext"]),
];

const TENANT_IMAGES: [&str; 3] = ["tunnel.agentImage", "addons.coreDNS.image", "addons.kubeProxy.image"];

/// Whether `path` is one of `locks`, or a field inside one.
pub fn covers(locks: &[impl AsRef<str>], path: &str) -> bool {
    let mut suffixes = locks.iter().filter_map(|lock| path.strip_prefix(lock.as_ref()));
    suffixes.any(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// Returns the other fields that must be locked too, because a tenant could use them to bypass `locks`.
pub fn implied_locks(locks: &[String]) -> Vec<String> {
    let locks_all_images = covers(locks, "imageRegistry") || covers(locks, "images");
    let locks_one_image = COMPONENTS.iter().any(|(component, _)| covers(locks, &format!("{component}.image")));
    let mut paths = Vec::new();
    if locks_all_images || locks_one_image {
        paths.extend(["imageRegistry", "images"].map(String::from));
    }
    if locks_all_images {
        paths.extend(TENANT_IMAGES.map(String::from));
    }
    // A configuration file can set most of what the scheduler's flags can.
    paths.extend(covers(locks, "scheduler.extraArgs").then(|| "scheduler.configuration".into()));
    for (component, container) in COMPONENTS {
        let overrides = OVERLAY_OVERRIDES.iter().filter(|(field, _)| covers(locks, &format!("pods.{field}")));
        paths
            .extend(overrides.flat_map(|(_, others)| *others).map(|field| format!("{component}.overlay.spec.{field}")));
        paths.extend(locks_all_images.then(|| format!("{component}.image")));
        paths.extend(covers(locks, &format!("{component}.extraArgs")).then(|| format!("{component}.removeArgs")));
        if covers(locks, &format!("resources.{container}")) {
            paths.push(format!("{component}.overlay.spec.{container}Container.resources"));
        }
    }
    paths.sort();
    paths.dedup();
    paths.retain(|path| !covers(locks, path));
    paths
}
