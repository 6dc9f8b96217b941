//! Where our defaults differ from Kamaji's. Each difference is undone in the converted spec, or else named in a note.

use std::path::Path;

use json_patch::merge;
use serde_json::{Value, json};

use super::kamaji_fields::{COMPONENTS, Fields, items};
use crate::{render::pod, util::encoding::without_nulls};

/// Where Kamaji mounts its certificates and kubeconfigs.
const KAMAJIS_DIRECTORIES: [&str; 4] =
    ["/etc/kubernetes/", "/etc/ca-certificates/", "/usr/share/ca-certificates/", "/usr/local/share/ca-certificates/"];
/// The kinds of volume that look the same from every pod.
const READ_ONLY_VOLUMES: [&str; 5] = ["secret", "configMap", "projected", "downwardAPI", "image"];

/// `spec` is the converted one, and `names` has the old name and the new.
pub fn keep_or_name(fields: &mut Fields, spec: &mut Value, names: (&str, &str)) {
    keep_flags(fields, spec, names.0);
    keep_service_account(fields, spec);
    keep_added_containers(fields, &mut spec["apiServer"]["overlay"]["spec"]);
    for component in COMPONENTS {
        check_files(fields, component, &mut spec[component]);
    }
    name_the_rest(fields, spec, names);
}

fn flag_name(argument: &Value) -> &str {
    argument.as_str().unwrap_or_default().split('=').next().unwrap_or_default()
}

fn flag_value(argument: &Value) -> &str {
    argument.as_str().and_then(|text| text.split_once('=')).map_or("", |(_, value)| value)
}

/// Returns the items of a flag's list.
fn listed(arguments: &[Value], flag: &str) -> Vec<String> {
    let values = arguments.iter().filter(|each| flag_name(each) == flag).map(flag_value);
    values.flat_map(|value| value.split(',')).filter(|item| !item.is_empty()).map(String::from).collect()
}

fn set(arguments: &mut Vec<Value>, flag: &str, value: &str) {
    arguments.retain(|each| flag_name(each) != flag);
    arguments.push(format!("{flag}={value}").into());
}

fn keep_flags(fields: &mut Fields, spec: &mut Value, old_name: &str) {
    let [mut server, mut manager, mut scheduler] = COMPONENTS.map(|component| items(&spec[component]["extraArgs"]));
    let has = |arguments: &[Value], flag: &str| arguments.iter().any(|each| flag_name(each) == flag);
    if !has(&server, "--anonymous-auth") && !has(&server, "--authentication-config") {
        set(&mut server, "--anonymous-auth", "true");
        fields.notes.push(
            "--anonymous-auth=true is added, as Kamaji has it. Remove it unless a load balancer or a client reads \
             /healthz, /version or the like without a credential"
                .into(),
        );
    }
    let [enabled, mut disabled] =
        ["--enable-admission-plugins", "--disable-admission-plugins"].map(|flag| listed(&server, flag));
    if !enabled.iter().chain(&disabled).any(|plugin| plugin == "NodeRestriction") {
        disabled.push("NodeRestriction".into());
        set(&mut server, "--disable-admission-plugins", &disabled.join(","));
        fields.notes.push(
            "the admission plugin NodeRestriction stays off, as under Kamaji. Move it to --enable-admission-plugins \
             once no kubelet needs to change other nodes or restricted labels"
                .into(),
        );
    }
    if !has(&server, "--kubelet-preferred-address-types") {
        set(&mut server, "--kubelet-preferred-address-types", "InternalIP,ExternalIP,Hostname");
    }

    // Kamaji passes only the last of a repeated flag to these two.
    for arguments in [&mut manager, &mut scheduler] {
        for argument in std::mem::take(arguments) {
            arguments.retain(|earlier| flag_name(earlier) != flag_name(&argument));
            arguments.push(argument);
        }
    }
    for flag in
        ["--bind-address", "--leader-elect"].into_iter().filter(|flag| has(&scheduler, flag)).collect::<Vec<_>>()
    {
        scheduler.retain(|each| flag_name(each) != flag);
        fields.notes.push(format!("the scheduler's {flag} is left out, as Kamaji overrides it"));
    }
    // Cloud providers put this name in those of their load balancers and routes.
    if !has(&manager, "--cluster-name") {
        set(&mut manager, "--cluster-name", old_name);
    }
    // A user's list replaces Kamaji's, whose two extra controllers we would keep.
    if has(&manager, "--controllers") {
        let mut controllers = listed(&manager, "--controllers");
        for name in ["bootstrapsigner", "tokencleaner"] {
            if !controllers.iter().any(|each| each.replace('-', "").starts_with(name)) {
                controllers.push(format!("-{name}"));
            }
        }
        set(&mut manager, "--controllers", &controllers.join(","));
    }
    for (component, arguments) in COMPONENTS.into_iter().zip([server, manager, scheduler]) {
        spec[component]["extraArgs"] = arguments.into();
    }
}

fn keep_service_account(fields: &mut Fields, spec: &mut Value) {
    for field in ["serviceAccountName", "automountServiceAccountToken"] {
        let given = fields.of_pods(field);
        COMPONENTS.into_iter().for_each(|component| spec[component]["overlay"]["spec"][field] = given.clone());
    }
}

/// Our pod's security context would apply to the added containers too, so it moves to the API server's container.
fn keep_added_containers(fields: &mut Fields, overlay: &mut Value) {
    let added = [items(&overlay["additionalContainers"]), items(&overlay["additionalInitContainers"])].concat();
    if added.is_empty() {
        return;
    }
    let (given, mut ours) = (fields.of_pods("podSecurityContext"), without_nulls(json!(pod::restricted_context())));
    let mut context = json!({"fsGroup": ours["fsGroup"].take()});
    // What every added container has anyway can stay on the pod, where a namespace's Pod Security level may need it.
    let all = |holds: fn(&Value) -> bool| added.iter().all(|container| holds(&container["securityContext"]));
    if all(|own| own["runAsNonRoot"] == true) {
        context["runAsNonRoot"] = true.into();
    }
    if all(|own| own["seccompProfile"].is_object()) && given["seccompProfile"].is_null() {
        context["seccompProfile"] = ours["seccompProfile"].clone();
    }
    if given.is_object() {
        merge(&mut context, &given);
    }
    let mut own = json!(pod::restricted_container("", &["NET_BIND_SERVICE".into()]).security_context);
    // The API server shares a socket with our sidecar, whose user is that of the pod, or else of our image.
    for (name, value) in ours.as_object().into_iter().flatten() {
        let is_given = given.get(name).is_some() || (name == "runAsNonRoot" && given.get("runAsUser").is_some());
        own[name] = if is_given { Value::Null } else { value.clone() };
    }
    (overlay["securityContext"], overlay["apiServerContainer"]["securityContext"]) = (context, without_nulls(own));
    overlay["enableServiceLinks"] = true.into();
    if overlay["automountServiceAccountToken"].is_null() {
        overlay["automountServiceAccountToken"] = true.into();
    }
    fields.notes.push(format!(
        "the added containers keep their users, and run beside the API server alone, which is at localhost:6443. The \
         controller manager and the scheduler have pods of their own. The volumes belong to the group {}",
        overlay["securityContext"]["fsGroup"]
    ));
}

/// Kamaji's containers can write anywhere, and have its certificates at paths that ours lack.
fn check_files(fields: &mut Fields, component: &str, tuning: &mut Value) {
    let (arguments, container) = (items(&tuning["extraArgs"]), format!("{component}Container"));
    let overlay = &mut tuning["overlay"]["spec"];
    let (mut volumes, mut mounts) =
        (items(&overlay["additionalVolumes"]), items(&overlay[&container]["additionalVolumeMounts"]));
    for volume in volumes.iter().filter(|_| component != COMPONENTS[0]) {
        if READ_ONLY_VOLUMES.iter().all(|kind| volume.get(kind).is_none()) {
            fields.notes.push(format!(
                "{component}: it has a pod of its own, so it may not see what other containers write to the volume {}",
                volume["name"]
            ));
        }
    }
    for argument in &arguments {
        let (flag, path) = (flag_name(argument), Path::new(flag_value(argument)));
        let covers = |mount: &Value| mount["mountPath"].as_str().is_some_and(|place| path.starts_with(place));
        if !path.is_absolute() || mounts.iter().any(covers) {
            continue;
        }
        let directory = path.parent().filter(|parent| parent.parent().is_some());
        if let Some(directory) = directory.filter(|_| flag == "--audit-log-path" && !path.starts_with("/dev")) {
            volumes.push(json!({"name": "kamaji-audit-log", "emptyDir": {}}));
            mounts.push(json!({"name": "kamaji-audit-log", "mountPath": directory}));
        } else if KAMAJIS_DIRECTORIES.iter().any(|directory| path.starts_with(directory)) {
            fields.notes.push(format!(
                "{component}: {flag} names {}, which only Kamaji mounts; mount that file, or remove the flag",
                path.display()
            ));
        }
    }
    (overlay["additionalVolumes"], overlay[&container]["additionalVolumeMounts"]) = (volumes.into(), mounts.into());
}

fn name_the_rest(fields: &mut Fields, spec: &Value, (old, new): (&str, &str)) {
    let without_requests: Vec<&str> = COMPONENTS.into_iter().filter(|name| spec["resources"][name].is_null()).collect();
    let notes = [
        Some(
            "the components run as the user 65532, on a read-only root file system and with no token of the host, unless \
             their overlays say otherwise. That user needs access to any hostPath volume"
                .into(),
        ),
        Some(format!(
            "the pods lack Kamaji's labels, so update what selects them, such as NetworkPolicies and monitors. The \
             admin's kubeconfig moves from the Secret {old}-admin-kubeconfig to {new}-kubeconfig"
        )),
        Some(
            "the pods are spread over nodes, get a disruption budget if there are several, are replaced one at a time, \
             and pull an image only if the node lacks it. A default ControlPlaneClass may add to this spec"
                .into(),
        ),
        Some(
            "the API server has --profiling=false and dials aggregated APIs at their pods, and the controller manager \
             has higher rate limits, unless extraArgs say otherwise"
                .into(),
        ),
        (!without_requests.is_empty()).then(|| format!("spec.resources: our default requests apply to {}", without_requests.join(", "))),
        (spec["replicas"].as_i64() > Some(2)).then(|| "the controller manager and the scheduler get 2 replicas".into()),
        (spec["tunnel"]["enabled"] != false).then(|| "our tunnel replaces konnectivity, whose agents you can delete".into()),
    ];
    fields.notes.extend(notes.into_iter().flatten());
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
        keep_or_name(&mut fields, &mut spec, ("shop", "shop-hosted"));
        drop_empty(&mut spec);
        let resource: ControlPlane =
            serde_json::from_value(json!({"metadata": {"name": "shop-hosted", "namespace": "a"}, "spec": spec}))
                .unwrap();
        let settings = Settings::default();
        let plan = Plan::new(&resource, None, &settings).unwrap();
        let (release, endpoint) = (plan.wanted_release(), plan.endpoint(&Default::default()).unwrap());
        let planned = [
            component::Plan::new(&plan.api_server(&endpoint, &release).unwrap(), &settings),
            component::Plan::new(&plan.controller_manager(&release).unwrap(), &settings),
            component::Plan::new(&plan.scheduler(&release).unwrap(), &settings),
        ];
        (planned.map(|plan| json!(plan.unwrap().pod())), [fields.left(), fields.notes].concat().join("\n"))
    }

    fn setting(pod: &Value, container: &Value, name: &str) -> Value {
        container["securityContext"].get(name).unwrap_or(&pod["securityContext"][name]).clone()
    }

    fn flag(pod: &Value, name: &str) -> Vec<String> {
        listed(&items(&pod["containers"][0]["command"]), name)
    }

    #[test]
    fn an_added_container_keeps_its_user_and_its_token() {
        let added = "additionalContainers: [{name: c, image: i}], additionalInitContainers: [{name: d, image: i}]";
        let ([pod, manager, _], _) = convert(added);
        for container in [&pod["containers"], &pod["initContainers"]].map(|all| items(all).pop().unwrap()) {
            for name in ["runAsUser", "runAsGroup", "runAsNonRoot", "seccompProfile"] {
                assert_eq!(setting(&pod, &container, name), Value::Null, "{name}");
            }
        }
        assert_eq!(pod["automountServiceAccountToken"], true);
        for pod in [&pod, &manager] {
            assert_eq!(setting(pod, &pod["containers"][0], "runAsUser"), 65532);
            assert_eq!(setting(pod, &pod["containers"][0], "readOnlyRootFilesystem"), true);
        }

        let given = "podSecurityContext: {runAsUser: 7}, serviceAccountName: s, automountServiceAccountToken: false";
        let ([pod, ..], notes) = convert(&format!("{added}, {given}"));
        assert!(items(&pod["containers"]).iter().all(|container| setting(&pod, container, "runAsUser") == 7));
        assert_eq!(json!([pod["serviceAccountName"], pod["automountServiceAccountToken"]]), json!(["s", false]));
        assert!(!notes.contains("podSecurityContext"), "{notes}");
        assert!(convert(given).1.contains("spec.controlPlane.deployment.podSecurityContext"));
    }

    #[test]
    fn the_components_behave_as_with_kamajis_flags() {
        let ([server, manager, scheduler], _) = convert(
            "extraArgs: {apiServer: [--disable-admission-plugins=Priority], scheduler: [--leader-elect=false],
               controllerManager: [--controllers=job, '--controllers=*,token-cleaner-controller']}",
        );
        assert_eq!(flag(&server, "--anonymous-auth"), ["true"]);
        assert_eq!(flag(&server, "--disable-admission-plugins"), ["Priority", "NodeRestriction"]);
        assert!(flag(&server, "--enable-admission-plugins").is_empty());
        assert_eq!(flag(&server, "--kubelet-preferred-address-types"), ["InternalIP", "ExternalIP", "Hostname"]);
        assert_eq!(flag(&manager, "--cluster-name"), ["shop"]);
        let has = |name: &str| flag(&manager, "--controllers").iter().any(|each| each == name);
        assert_eq!(["job", "bootstrapsigner", "token-cleaner-controller"].map(has), [false, false, true]);
        assert_eq!(flag(&scheduler, "--leader-elect"), ["true"]);
        assert_eq!(
            flag(&convert("extraArgs: {apiServer: [--anonymous-auth=false]}").0[0], "--anonymous-auth"),
            ["false"]
        );
    }

    #[test]
    fn a_file_that_only_kamaji_has_is_provided_or_named() {
        let ([server, ..], notes) = convert(
            "replicas: 3, extraArgs: {apiServer: [--audit-log-path=/var/log/audit.log,
               --kubelet-certificate-authority=/etc/kubernetes/pki/ca.crt, --audit-policy-file=/etc/kubernetes/own/a]},
             additionalVolumes: [{name: own, emptyDir: {}}], additionalVolumeMounts: {
               apiServer: [{name: own, mountPath: /etc/kubernetes/own}], scheduler: [{name: own, mountPath: /own}]}",
        );
        assert!(items(&server["containers"][0]["volumeMounts"]).iter().any(|mount| mount["mountPath"] == "/var/log"));
        for words in ["--kubelet-certificate-authority names", "scheduler: it has a pod of its own", "get 2 replicas"] {
            assert!(notes.contains(words), "{notes}");
        }
        assert!(!notes.contains("--audit-policy-file"), "{notes}");
    }
}
