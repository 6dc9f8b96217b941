//! Merges a user's overlay into a rendered pod.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Container, PodSpec};

use crate::api::{
    matryoshka::{ContainerOverlay, OverlayMetadata, PodOverlay},
    problem::Problem,
};

fn append<T>(rendered: &mut Option<Vec<T>>, overlay: Option<Vec<T>>) {
    if let Some(overlay) = overlay.filter(|items| !items.is_empty()) {
        rendered.get_or_insert_default().extend(overlay);
    }
}

fn replace<T>(rendered: &mut Option<T>, overlay: Option<T>) {
    if overlay.is_some() {
        *rendered = overlay;
    }
}

pub fn ignored_metadata(metadata: &OverlayMetadata) -> impl Iterator<Item = String> {
    let set_fields =
        [("name", &metadata.name), ("namespace", &metadata.namespace)].into_iter().filter(|(_, value)| value.is_some());
    set_fields.map(|(field, _)| format!("spec.overlay.metadata.{field}: is ignored; the resource's {field} is used"))
}

pub fn merge_container(container: &mut Container, overlay: ContainerOverlay) {
    append(&mut container.ports, overlay.additional_ports);
    append(&mut container.env, overlay.additional_env);
    append(&mut container.env_from, overlay.additional_env_from);
    append(&mut container.volume_mounts, overlay.additional_volume_mounts);
    append(&mut container.volume_devices, overlay.additional_volume_devices);
    replace(&mut container.resources, overlay.resources);
    replace(&mut container.image_pull_policy, overlay.image_pull_policy);
    replace(&mut container.security_context, overlay.security_context);
}

pub fn merge_pod(pod: &mut PodSpec, overlay: PodOverlay) -> Result<(), Problem> {
    let has_default_context = overlay.security_context.is_none();
    pod.containers.extend(overlay.additional_containers.into_iter().flatten());
    append(&mut pod.volumes, overlay.additional_volumes);
    append(&mut pod.init_containers, overlay.additional_init_containers);
    append(&mut pod.image_pull_secrets, overlay.additional_image_pull_secrets);
    append(&mut pod.readiness_gates, overlay.additional_readiness_gates);
    replace(&mut pod.dns_policy, overlay.dns_policy);
    replace(&mut pod.dns_config, overlay.dns_config);
    replace(&mut pod.node_selector, overlay.node_selector);
    replace(&mut pod.node_name, overlay.node_name);
    replace(&mut pod.service_account_name, overlay.service_account_name);
    replace(&mut pod.automount_service_account_token, overlay.automount_service_account_token);
    replace(&mut pod.host_network, overlay.host_network);
    replace(&mut pod.host_pid, overlay.host_pid);
    replace(&mut pod.host_ipc, overlay.host_ipc);
    replace(&mut pod.share_process_namespace, overlay.share_process_namespace);
    replace(&mut pod.security_context, overlay.security_context);
    replace(&mut pod.hostname, overlay.hostname);
    replace(&mut pod.subdomain, overlay.subdomain);
    replace(&mut pod.set_hostname_as_fqdn, overlay.set_hostname_as_fqdn);
    replace(&mut pod.host_aliases, overlay.host_aliases);
    replace(&mut pod.affinity, overlay.affinity);
    replace(&mut pod.tolerations, overlay.tolerations);
    replace(&mut pod.topology_spread_constraints, overlay.topology_spread_constraints);
    replace(&mut pod.scheduler_name, overlay.scheduler_name);
    replace(&mut pod.priority_class_name, overlay.priority_class_name);
    replace(&mut pod.priority, overlay.priority);
    replace(&mut pod.preemption_policy, overlay.preemption_policy);
    replace(&mut pod.runtime_class_name, overlay.runtime_class_name);
    replace(&mut pod.enable_service_links, overlay.enable_service_links);

    // The pod's default of `runAsNonRoot` must not block a container that asks to run as root.
    let containers = pod.containers.iter_mut().chain(pod.init_containers.iter_mut().flatten());
    for security in containers.filter_map(|container| container.security_context.as_mut()) {
        if has_default_context && security.run_as_user == Some(0) {
            security.run_as_non_root.get_or_insert(false);
        }
    }
    check_names(pod)
}

fn check_names(pod: &PodSpec) -> Result<(), Problem> {
    let containers = || pod.containers.iter().chain(pod.init_containers.iter().flatten());
    let volumes = || pod.volumes.iter().flatten().map(|volume| &volume.name);
    check_unique("container", containers().map(|container| &container.name))?;
    check_unique("volume", volumes())?;
    for container in containers() {
        let mounts = || container.volume_mounts.iter().flatten();
        check_unique("mount path", mounts().map(|mount| &mount.mount_path))?;
        if let Some(mount) = mounts().find(|mount| !volumes().any(|name| *name == mount.name)) {
            let advice = format!("container {:?} mounts {:?}; add it to additionalVolumes", container.name, mount.name);
            return Err(Problem::invalid("spec.overlay.spec", advice));
        }
    }
    Ok(())
}

fn check_unique<'a>(what: &str, mut names: impl Iterator<Item = &'a String>) -> Result<(), Problem> {
    let mut seen = BTreeSet::new();
    match names.find(|name| !seen.insert(*name)) {
        Some(name) => {
            Err(Problem::invalid("spec.overlay.spec", format!("the {what} {name:?} is already in use; choose another")))
        }
        None => Ok(()),
    }
}
