//! What a lock reaches.

/// Each part, and the name of its container in an overlay and in `resources`.
const PARTS: [(&str, &str); 4] = [
    ("apiServer", "apiServer"),
    ("controllerManager", "controllerManager"),
    ("scheduler", "scheduler"),
    ("etcd.managed", "etcd"),
];

/// A field of `pods`, and those of an overlay that would undo it.
const IN_OVERLAYS: [(&str, &[&str]); 6] = [
    ("nodeSelector", &["nodeSelector", "nodeName"]),
    ("nodeAffinity", &["affinity.nodeAffinity", "nodeName"]),
    ("tolerations", &["tolerations", "nodeName"]),
    ("priorityClassName", &["priorityClassName", "priority"]),
    ("runtimeClassName", &["runtimeClassName"]),
    ("hostAssignsIDs", &["securityContext"]),
];

const TENANT_IMAGES: [&str; 3] = ["tunnel.agentImage", "addons.coreDNS.image", "addons.kubeProxy.image"];

/// Whether the field is one of these, or within one.
pub fn covers(locks: &[impl AsRef<str>], path: &str) -> bool {
    let mut rests = locks.iter().filter_map(|lock| path.strip_prefix(lock.as_ref()));
    rests.any(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// The other fields by which a tenant could have its way.
pub fn implied(locks: &[String]) -> Vec<String> {
    let fixes_images = covers(locks, "imageRegistry") || covers(locks, "images");
    let fixes_one = PARTS.iter().any(|(part, _)| covers(locks, &format!("{part}.image")));
    let sources = ["imageRegistry", "images"].into_iter().filter(|_| fixes_images || fixes_one);
    let others = sources.chain(TENANT_IMAGES.into_iter().filter(|_| fixes_images));
    let mut paths: Vec<String> = others.map(String::from).collect();
    // A configuration file can say most of what the scheduler's flags can.
    paths.extend(covers(locks, "scheduler.extraArgs").then(|| "scheduler.configuration".into()));
    for (part, container) in PARTS {
        let placed = IN_OVERLAYS.iter().filter(|(field, _)| covers(locks, &format!("pods.{field}")));
        paths.extend(placed.flat_map(|(_, others)| *others).map(|field| format!("{part}.overlay.spec.{field}")));
        paths.extend(fixes_images.then(|| format!("{part}.image")));
        paths.extend(covers(locks, &format!("{part}.extraArgs")).then(|| format!("{part}.removeArgs")));
        if covers(locks, &format!("resources.{container}")) {
            paths.push(format!("{part}.overlay.spec.{container}Container.resources"));
        }
    }
    paths.sort();
    paths.dedup();
    paths.retain(|path| !covers(locks, path));
    paths
}
