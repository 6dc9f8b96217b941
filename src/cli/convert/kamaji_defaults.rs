//! Handles defaults that differ from Kamaji's: the converted spec keeps Kamaji's behaviour, or a warning is printed.

use std::path::Path;

use json_patch::merge;
use serde_json::{Value, json};

use super::kamaji_fields::{COMPONENTS, Fields, items};
use crate::{render::pod, util::encoding::without_nulls};

/// Where Kamaji mounts its certificates and kubeconfigs.
const KAMAJI_DIRECTORIES: [&str; 4] =
    ["/etc/kubernetes/", "/etc/ca-certificates/", "/usr/share/ca-certificates/", "/usr/local/share/ca-certificates/"];
/// The volume types whose content is the same in every pod.
const READ_ONLY_VOLUMES: [&str; 5] = ["secret", "configMap", "projected", "downwardAPI", "image"];

/// Changes the converted `spec` to behave as Kamaji did, and adds a warning to `fields` for each remaining difference.
pub fn preserve_behaviour(fields: &mut Fields, spec: &mut Value, old_name: &str, new_name: &str) {
    preserve_flags(fields, spec, old_name);
    preserve_service_account(fields, spec);
    preserve_added_containers(fields, &mut spec["apiServer"]["overlay"]["spec"]);
    for component in COMPONENTS {
        check_files(fields, component, &mut spec[component]);
    }
    warn_about_differences(fields, spec, (old_name, new_name));
}

fn flag_name(argument: &Value) -> &str {
    argument.as_str().unwrap_or_default().split('=').next().unwrap_or_default()
}

fn flag_value(argument: &Value) -> &str {
    argument.as_str().and_then(|text| text.split_once('=')).map_or("", |(_, value)| value)
}

/// Returns the items of a comma-separated flag.
fn flag_items(arguments: &[Value], flag: &str) -> Vec<String> {
    let values = arguments.iter().filter(|argument| flag_name(argument) == flag).map(flag_value);
    values.flat_map(|value| value.split(',')).filter(|item| !item.is_empty()).map(String::from).collect()
}

fn set_flag(arguments: &mut Vec<Value>, flag: &str, value: &str) {
    arguments.retain(|argument| flag_name(argument) != flag);
    arguments.push(format!("{flag}={value}").into());
}

fn preserve_flags(fields: &mut Fields, spec: &mut Value, old_name: &str) {
    let [mut server, mut manager, mut scheduler] = COMPONENTS.map(|component| items(&spec[component]["extraArgs"]));
    let has = |arguments: &[Value], flag: &str| arguments.iter().any(|argument| flag_name(argument) == flag);
    if !has(&server, "--anonymous-auth") && !has(&server, "--authentication-config") {
        set_flag(&mut server, "--anonymous-auth", "true");
        fields.warnings.push(
            "--anonymous-auth=true is added to match Kamaji. Remove it unless a load balancer or a client reads \
             /healthz, /version or the like without a credential"
                .into(),
        );
    }
    let [enabled, mut disabled] =
        ["--enable-admission-plugins", "--disable-admission-plugins"].map(|flag| flag_items(&server, flag));
    if !enabled.iter().chain(&disabled).any(|plugin| plugin == "NodeRestriction") {
        disabled.push("NodeRestriction".into());
        set_flag(&mut server, "--disable-admission-plugins", &disabled.join(","));
        fields.warnings.push(
            "the admission plugin NodeRestriction stays off to match Kamaji. Move it to --enable-admission-plugins \
             once no kubelet needs to change other nodes or restricted labels"
                .into(),
        );
    }
    if !has(&server, "--kubelet-preferred-address-types") {
        set_flag(&mut server, "--kubelet-preferred-address-types", "InternalIP,ExternalIP,Hostname");
    }

    // Kamaji passes only the last value of a repeated flag to the controller manager and the scheduler.
    for arguments in [&mut manager, &mut scheduler] {
        for argument in std::mem::take(arguments) {
            arguments.retain(|earlier| flag_name(earlier) != flag_name(&argument));
            arguments.push(argument);
        }
    }
    for flag in
        ["--bind-address", "--leader-elect"].into_iter().filter(|flag| has(&scheduler, flag)).collect::<Vec<_>>()
    {
        scheduler.retain(|argument| flag_name(argument) != flag);
        fields.warnings.push(format!("the scheduler's {flag} is left out, because Kamaji overrides it"));
    }
    // Cloud providers use the cluster name in the names of their load balancers and routes.
    if !has(&manager, "--cluster-name") {
        set_flag(&mut manager, "--cluster-name", old_name);
    }
    // In Kamaji a user's list replaces the default, whereas the operator would add these two controllers.
    if has(&manager, "--controllers") {
        let mut controllers = flag_items(&manager, "--controllers");
        for name in ["bootstrapsigner", "tokencleaner"] {
            if !controllers.iter().any(|controller| controller.replace('-', "").starts_with(name)) {
                controllers.push(format!("-{name}"));
            }
        }
        set_flag(&mut manager, "--controllers", &controllers.join(","));
    }
    for (component, arguments) in COMPONENTS.into_iter().zip([server, manager, scheduler]) {
        spec[component]["extraArgs"] = arguments.into();
    }
}

fn preserve_service_account(fields: &mut Fields, spec: &mut Value) {
    for field in ["serviceAccountName", "automountServiceAccountToken"] {
        let value = fields.take_deployment(field);
        COMPONENTS.into_iter().for_each(|component| spec[component]["overlay"]["spec"][field] = value.clone());
    }
}

/// Moves the default pod security context to the API server's container, so that it doesn't affect added containers.
fn preserve_added_containers(fields: &mut Fields, overlay: &mut Value) {
    let added = [items(&overlay["additionalContainers"]), items(&overlay["additionalInitContainers"])].concat();
    if added.is_empty() {
        return;
    }
    let kamaji_context = fields.take_deployment("podSecurityContext");
    let mut defaults = without_nulls(json!(pod::restricted_context()));
    let mut context = json!({"fsGroup": defaults["fsGroup"].take()});
    // A setting that every added container already has stays on the pod, where Pod Security admission may require it.
    let every_added_container =
        |holds: fn(&Value) -> bool| added.iter().all(|container| holds(&container["securityContext"]));
    if every_added_container(|security| security["runAsNonRoot"] == true) {
        context["runAsNonRoot"] = true.into();
    }
    if every_added_container(|security| security["seccompProfile"].is_object())
        && kamaji_context["seccompProfile"].is_null()
    {
        context["seccompProfile"] = defaults["seccompProfile"].clone();
    }
    if kamaji_context.is_object() {
        merge(&mut context, &kamaji_context);
    }
    let mut security = json!(pod::restricted_container("", &["NET_BIND_SERVICE".into()]).security_context);
    // The API server shares a socket with the sidecar, which runs as the pod's user, or else as its image's user.
    for (name, value) in defaults.as_object().into_iter().flatten() {
        let is_set_on_pod =
            kamaji_context.get(name).is_some() || (name == "runAsNonRoot" && kamaji_context.get("runAsUser").is_some());
        security[name] = if is_set_on_pod { Value::Null } else { value.clone() };
    }
    overlay["securityContext"] = context;
    overlay["apiServerContainer"]["securityContext"] = without_nulls(security);
    overlay["enableServiceLinks"] = true.into();
    if overlay["automountServiceAccountToken"].is_null() {
        overlay["automountServiceAccountToken"] = true.into();
    }
    fields.warnings.push(format!(
        "the additional containers keep their user IDs, and run only in the API server's pod, where the API is at \
         localhost:6443. The controller manager and the scheduler run in separate pods. Volumes belong to the group {}",
        overlay["securityContext"]["fsGroup"]
    ));
}

/// Checks flags that name files, because Kamaji's containers can write anywhere and mount other certificates.
fn check_files(fields: &mut Fields, component: &str, spec: &mut Value) {
    let arguments = items(&spec["extraArgs"]);
    let container = format!("{component}Container");
    let overlay = &mut spec["overlay"]["spec"];
    let mut volumes = items(&overlay["additionalVolumes"]);
    let mut mounts = items(&overlay[&container]["additionalVolumeMounts"]);
    let is_api_server = component == COMPONENTS[0];
    for volume in &volumes {
        if !is_api_server && READ_ONLY_VOLUMES.iter().all(|kind| volume.get(kind).is_none()) {
            fields.warnings.push(format!(
                "{component}: now runs in a separate pod, so it may not see what other containers write to volume {}",
                volume["name"]
            ));
        }
    }
    for argument in &arguments {
        let flag = flag_name(argument);
        let path = Path::new(flag_value(argument));
        let covers = |mount: &Value| mount["mountPath"].as_str().is_some_and(|mount_path| path.starts_with(mount_path));
        if !path.is_absolute() || mounts.iter().any(covers) {
            continue;
        }
        let directory = path.parent().filter(|parent| parent.parent().is_some());
        if let Some(directory) = directory
            && flag == "--audit-log-path"
            && !path.starts_with("/dev")
        {
            volumes.push(json!({"name": "kamaji-audit-log", "emptyDir": {}}));
            mounts.push(json!({"name": "kamaji-audit-log", "mountPath": directory}));
        } else if KAMAJI_DIRECTORIES.iter().any(|directory| path.starts_with(directory)) {
            fields.warnings.push(format!(
                "{component}: {flag} names {}, which only Kamaji mounts; mount that file, or remove the flag",
                path.display()
            ));
        }
    }
    overlay["additionalVolumes"] = volumes.into();
    overlay[&container]["additionalVolumeMounts"] = mounts.into();
}

fn warn_about_differences(fields: &mut Fields, spec: &Value, (old, new): (&str, &str)) {
    let without_requests: Vec<&str> = COMPONENTS.into_iter().filter(|name| spec["resources"][name].is_null()).collect();
    let warnings = [
        Some(
            "the components run as user 65532, with a read-only root file system and no service account token of the \
             host cluster, unless their overlays change that. That user needs access to any hostPath volume"
                .into(),
        ),
        Some(format!(
            "the pods lack Kamaji's labels, so update what selects them, such as NetworkPolicies and monitors. The \
             admin's kubeconfig moves from the Secret {old}-admin-kubeconfig to {new}-kubeconfig"
        )),
        Some(
            "the pods are spread over nodes, get a PodDisruptionBudget if there are several, are replaced one at a \
             time, and pull an image only if the node lacks it. A default ControlPlaneClass may add to this spec"
                .into(),
        ),
        Some(
            "the API server has --profiling=false and connects to aggregated APIs by pod IP, and the controller \
             manager has higher rate limits, unless extraArgs say otherwise"
                .into(),
        ),
        (!without_requests.is_empty())
            .then(|| format!("spec.resources: default requests apply to {}", without_requests.join(", "))),
        (spec["replicas"].as_i64() > Some(2)).then(|| "the controller manager and the scheduler get 2 replicas".into()),
        (spec["tunnel"]["enabled"] != false)
            .then(|| "the built-in tunnel replaces konnectivity, whose agents you can delete".into()),
    ];
    fields.warnings.extend(warnings.into_iter().flatten());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        api::matryoshka::ControlPlane,
        cli::convert::kamaji_fields::drop_empty,
        render::{Settings, component, control_plane::Plan},
        testing::yaml,
    };

    /// Returns the pods of the API server, the controller manager and the scheduler, and the notes.
    fn convert(deployment: &str) -> ([Value; 3], String) {
        let mut fields = Fields::new(&yaml(&format!(
            "{{kubernetes: {{version: v1.34.3}}, controlPlane: {{deployment: {{{deployment}}}}}}}"
        )));
        let mut spec = fields.carry_over();
        preserve_behaviour(&mut fields, &mut spec, "shop", "shop-hosted");
        drop_empty(&mut spec);
        let resource: ControlPlane =
            serde_json::from_value(json!({"metadata": {"name": "shop-hosted", "namespace": "a"}, "spec": spec}))
                .unwrap();
        let settings = Settings::default();
        let plan = Plan::new(&resource, None, &settings).unwrap();
        let (release, endpoint) = (plan.wanted_pods(), plan.endpoint(&Default::default()).unwrap());
        let planned = [
            component::Plan::new(&plan.api_server(&endpoint, &release).unwrap(), &settings),
            component::Plan::new(&plan.controller_manager(&release).unwrap(), &settings),
            component::Plan::new(&plan.scheduler(&release).unwrap(), &settings),
        ];
        (planned.map(|plan| json!(plan.unwrap().pod())), [fields.unconverted(), fields.warnings].concat().join("\n"))
    }

    fn setting(pod: &Value, container: &Value, name: &str) -> Value {
        container["securityContext"].get(name).unwrap_or(&pod["securityContext"][name]).clone()
    }

    fn flag(pod: &Value, name: &str) -> Vec<String> {
        flag_items(&items(&pod["containers"][0]["command"]), name)
    }

    #[test]
    fn an_added_container_keeps_its_user_and_its_token() {
        let added = "additionalContainers: [{name: c, image: i}], additionalInitContainers: [{name: d, image: i}]";
        let ([pod, manager, _], _) = convert(added);
        for container in [&pod["containers"], &pod["initContainers"]].map(|list| items(list).pop().unwrap()) {
            for name in ["runAsUser", "runAsGroup", "runAsNonRoot", "seccompProfile"] {
                assert_eq!(setting(&pod, &container, name), Value::Null, "{name}");
            }
        }
        assert_eq!(pod["automountServiceAccountToken"], true);
        for pod in [&pod, &manager] {
            assert_eq!(setting(pod, &pod["containers"][0], "runAsUser"), 65532);
            assert_eq!(setting(pod, &pod["containers"][0], "readOnlyRootFilesystem"), true);
        }

        let pod_settings =
            "podSecurityContext: {runAsUser: 7}, serviceAccountName: s, automountServiceAccountToken: false";
        let ([pod, ..], warnings) = convert(&format!("{added}, {pod_settings}"));
        assert!(items(&pod["containers"]).iter().all(|container| setting(&pod, container, "runAsUser") == 7));
        assert_eq!(json!([pod["serviceAccountName"], pod["automountServiceAccountToken"]]), json!(["s", false]));
        assert!(!warnings.contains("podSecurityContext"), "{warnings}");
        assert!(convert(pod_settings).1.contains("spec.controlPlane.deployment.podSecurityContext"));
    }

    #[test]
    fn the_components_keep_kamajis_flags() {
        let ([server, manager, scheduler], _) = convert(
            "extraArgs: {apiServer: [--disable-admission-plugins=Priority], scheduler: [--leader-elect=false],
               controllerManager: [--controllers=job, '--controllers=*,token-cleaner-controller']}",
        );
        assert_eq!(flag(&server, "--anonymous-auth"), ["true"]);
        assert_eq!(flag(&server, "--disable-admission-plugins"), ["Priority", "NodeRestriction"]);
        assert!(flag(&server, "--enable-admission-plugins").is_empty());
        assert_eq!(flag(&server, "--kubelet-preferred-address-types"), ["InternalIP", "ExternalIP", "Hostname"]);
        assert_eq!(flag(&manager, "--cluster-name"), ["shop"]);
        let has = |name: &str| flag(&manager, "--controllers").iter().any(|controller| controller == name);
        assert_eq!(["job", "bootstrapsigner", "token-cleaner-controller"].map(has), [false, false, true]);
        assert_eq!(flag(&scheduler, "--leader-elect"), ["true"]);
        assert_eq!(
            flag(&convert("extraArgs: {apiServer: [--anonymous-auth=false]}").0[0], "--anonymous-auth"),
            ["false"]
        );
    }

    #[test]
    fn a_path_that_only_kamaji_has_gets_a_volume_or_a_warning() {
        let ([server, ..], warnings) = convert(
            "replicas: 3, extraArgs: {apiServer: [--audit-log-path=/var/log/audit.log,
               --kubelet-certificate-authority=/etc/kubernetes/pki/ca.crt, --audit-policy-file=/etc/kubernetes/own/a]},
             additionalVolumes: [{name: own, emptyDir: {}}], additionalVolumeMounts: {
               apiServer: [{name: own, mountPath: /etc/kubernetes/own}], scheduler: [{name: own, mountPath: /own}]}",
        );
        assert!(items(&server["containers"][0]["volumeMounts"]).iter().any(|mount| mount["mountPath"] == "/var/log"));
        for words in ["--kubelet-certificate-authority names", "scheduler: now runs in a separate", "get 2 replicas"] {
            assert!(warnings.contains(words), "{warnings}");
        }
        assert!(!warnings.contains("--audit-policy-file"), "{warnings}");
    }
}
