use proptest::prelude::*;

use super::*;
use crate::testing::{seeded, yaml};

fn class(name: &str, spec: &str) -> Class {
    Class { name: name.into(), spec: yaml(&format!("{{{spec}}}")) }
}

fn resource(spec: &str) -> ControlPlane {
    yaml(&format!("{{metadata: {{name: a, namespace: team-a}}, spec: {{version: 1.34.3, {spec}}}}}"))
}

fn latest(spec: &str, first: Option<&PlatformSnapshot>) -> PlatformSnapshot {
    let first = first.map(PlatformSnapshot::inherited);
    PlatformSnapshot::latest(Some(&class("c", spec)), &Settings::default(), &resource(""), first.as_ref())
}

fn complete(platform: &PlatformSnapshot, given: &str) -> (Value, Vec<String>) {
    platform.merge_spec(&yaml(&format!("{{{given}}}")))
}

#[test]
fn a_tenant_can_opt_out_of_the_shared_etcd_of_its_class_unless_locked() {
    let store = |locked: &str, given: &str| {
        let platform = latest(&format!("defaults: {{etcd: {{shared: {{name: pool}}}}}}, locked: [{locked}]"), None);
        let (effective, overruled) = complete(&platform, given);
        (effective["etcd"].as_object().unwrap().keys().cloned().collect::<String>(), overruled.len())
    };
    assert_eq!(store("", ""), ("shared".into(), 0));
    assert_eq!(store("", "etcd: {managed: {}}"), ("managed".into(), 0));
    let first = latest("defaults: {etcd: {shared: {name: pool}}}", None);
    for lock in ["etcd.managed.replicas", "etcd.shared", "etcd"] {
        let later = latest(&format!("defaults: {{etcd: {{shared: {{name: pool}}}}}}, locked: [{lock}]"), Some(&first));
        let spec = complete(&later, "etcd: {managed: {replicas: 3}}").0;
        assert!(spec["etcd"]["shared"].is_null(), "locking {lock} moves the tenant to the shared etcd");
    }
    assert_eq!(store("etcd.shared", "etcd: {managed: {replicas: 3}}"), ("shared".into(), 1));
    assert_eq!(store("etcd.shared", "etcd: {external: {servers: [a]}}"), ("shared".into(), 1));
}

#[test]
fn the_named_class_wins_then_the_default_then_the_previous_one() {
    let all = [
        class("a", "default: true"),
        class("closed", "default: true, namespaces: [team]"),
        class("near", "default: true, namespaces: ['team-*']"),
        class("plain", ""),
    ];
    let all: Vec<_> = all.iter().collect();
    let choose = |all: &[&Class], spec, last: Option<&str>| {
        let chosen = Class::choose(
            all,
            &resource(spec),
            resource(spec).spec.class_name.as_ref(),
            last.map(String::from).as_ref(),
        );
        chosen.map_or_else(|problem| problem.message, |class| class.map_or("none".into(), |it| it.name.clone()))
    };
    assert_eq!(choose(&all, "", Some("plain")), "near");
    assert_eq!(choose(&all[..2], "", None), "a");
    assert_eq!(choose(&all, "className: plain", None), "plain");
    assert_eq!([None, Some("plain")].map(|last| choose(&all[3..], "", last)), ["none", "plain"]);
    assert!(choose(&all, "className: closed", None).ends_with("\"closed\"; choose from a, near, plain"));
    assert!(choose(&[], "", Some("gone")).contains("has no ControlPlaneClass \"gone\""));
}

#[test]
fn maps_merge_and_the_tenant_wins_even_with_false_or_an_empty_list() {
    let platform = latest(
        "defaults: {pods: {nodeSelector: {a: b}, tolerations: [{key: k}]}, etcd: {managed: {storage: {ephemeral: true}}},
         backup: {keep: 3, store: {s3: {bucket: b}}}}",
        None,
    );
    let own = "pods: {nodeSelector: {c: d}, tolerations: []}, etcd: {managed: {storage: {ephemeral: false}}}, backup: {store: {volume: {}}}";
    let expected = "{pods: {nodeSelector: {a: b, c: d}, tolerations: []}, backup: {keep: 3, store: {volume: {}}},
        etcd: {managed: {version: 3.6.18, storage: {ephemeral: false}}}}";
    assert_eq!(complete(&platform, own), (yaml(expected), vec![]));
    assert_eq!(complete(&platform, "etcd: {external: {prefix: /a}}").0["etcd"], json!({"external": {"prefix": "/a"}}));
}

#[test]
fn a_lock_cannot_be_bypassed_and_its_warning_names_the_class() {
    let platform = latest(
        "defaults: {imageRegistry: m.test, pods: {priorityClassName: low}}, locked: [imageRegistry, pods, resources.etcd]",
        None,
    );
    let (effective, overruled) = complete(
        &platform,
        "imageRegistry: m.test, pods: {priorityClassName: high}, apiServer: {image: mine, overlay: {spec: {nodeName: n, hostname: h}}},
         etcd: {managed: {overlay: {spec: {etcdContainer: {resources: {limits: {cpu: 9}}}}}}}",
    );
    assert_eq!(effective, complete(&platform, "apiServer: {overlay: {spec: {hostname: h}}}").0);
    let fields = overruled.iter().map(|text| text.strip_suffix(": ControlPlaneClass \"c\" locks it").unwrap());
    assert_eq!(
        fields.collect::<Vec<_>>().join(" "),
        "spec.pods spec.apiServer.image spec.apiServer.overlay.spec.nodeName spec.etcd.managed.overlay.spec.etcdContainer.resources"
    );
}

#[test]
fn a_flag_cannot_override_a_locked_field() {
    let defaults = "defaults: {audit: {}, apiServer: {extraArgs: [--v=1]}}";
    let platform = latest(&format!("{defaults}, locked: [audit, authentication.oidc, scheduler.featureGates]"), None);
    let own = "apiServer: {extraArgs: [--audit_log_path=/dev/null, --oidc-issuer-url=x], removeArgs: [audit-policy-file, a]},
        scheduler: {extraArgs: [--feature-gates=A=true, --v=2]}, controllerManager: {extraArgs: [--feature-gates=A=true]}";
    let allowed = "apiServer: {removeArgs: [a]}, scheduler: {extraArgs: [--v=2]},
        controllerManager: {extraArgs: [--feature-gates=A=true]}";
    let (effective, overruled) = complete(&platform, own);
    assert_eq!((effective, vec![]), complete(&platform, allowed));
    assert_eq!(
        overruled
            .iter()
            .map(|text| text.strip_suffix(", and ControlPlaneClass \"c\" locks it").unwrap())
            .collect::<Vec<_>>(),
        [
            "spec.apiServer.extraArgs: --audit-log-path would override audit",
            "spec.apiServer.removeArgs: --audit-policy-file would override audit",
            "spec.apiServer.extraArgs: --oidc-issuer-url would override authentication.oidc",
            "spec.scheduler.extraArgs: --feature-gates would override scheduler.featureGates",
        ]
    );
    assert_eq!(complete(&latest(defaults, None), own).1, Vec::<String>::new());
}

#[test]
fn a_tenants_flags_merge_with_those_of_its_class() {
    let defaults = "defaults: {scheduler: {extraArgs: [--v=1, --profiling, --feature-gates=A=true], removeArgs: [a]}}";
    let open = latest(defaults, None);
    let locked = latest(&format!("{defaults}, locked: [scheduler.extraArgs]"), None);
    let earlier = PlatformSnapshot { merges_flags: false, ..open.clone() };
    let all = "[--v=1, --profiling, --feature-gates=A=true]";
    for (platform, own, extra, removed) in [
        (
            &open,
            "extraArgs: [--v=2, --feature-gates=B=true]",
            "[--profiling, --v=2, '--feature-gates=B=true,A=true']",
            "[a]",
        ),
        (&open, "removeArgs: [profiling]", "[--v=1, --feature-gates=A=true]", "[a, profiling]"),
        (&open, "extraArgs: [], removeArgs: []", "[]", "[]"),
        (&locked, "extraArgs: [--v=2], removeArgs: [profiling], configuration: {parallelism: 1}", all, "[a]"),
        (&earlier, "extraArgs: [--v=2]", "[--v=2]", "[a]"),
    ] {
        let expected: Value = yaml(&format!("{{extraArgs: {extra}, removeArgs: {removed}}}"));
        assert_eq!(complete(platform, &format!("scheduler: {{{own}}}")).0["scheduler"], expected, "{own}");
    }
}

#[test]
fn removing_a_flag_of_the_class_gives_no_warning() {
    let platform = latest("defaults: {scheduler: {extraArgs: [--profiling]}}", None);
    let own = "scheduler: {removeArgs: [profiling, other]}";
    let settings = Settings::default();
    let (effective, overruled) = platform.apply(&resource(own), &yaml(&format!("{{version: 1.34.3, {own}}}"))).unwrap();
    let mut plan = crate::render::control_plane::Plan::new(&effective, None, &settings).unwrap();
    plan.use_platform(&platform, overruled);
    assert_eq!(plan.ignored, ["spec.scheduler.removeArgs: the operator sets no flag \"other\" on this component"]);
}

#[test]
fn locking_an_audit_field_keeps_auditing_enabled() {
    assert_eq!(complete(&latest("locked: [audit.webhook]", None), "audit: {webhook: {url: a}}").0["audit"], json!({}));
}

#[test]
fn an_import_is_refused_rather_than_overruled_and_a_bad_default_names_its_class() {
    let platform = latest("defaults: {backup: {keep: 0}}, locked: [expose]", None);
    let own = "import: {secret: {name: s}}, expose: {host: a.test}";
    let refusal = platform.apply(&resource(own), &yaml(&format!("{{version: a, {own}}}"))).unwrap_err();
    assert!(refusal.message.starts_with("spec.expose: ControlPlaneClass \"c\" locks it, and an import"));
    let blames_class =
        |given| platform.explain(Problem::invalid("spec.backup.keep", "no"), &yaml(given)).message.ends_with("\"c\"");
    assert_eq!(["{}", "{backup: {keep: 0}}"].map(blames_class), [true, false]);
}

#[test]
fn a_change_to_retain_applies_without_waiting_for_a_rollout() {
    let [deleting, keeping] =
        ["Delete", "Retain"].map(|policy| latest(&format!("defaults: {{deletionPolicy: {policy}}}"), None));
    for (mut taken, next) in [(deleting.clone(), &keeping), (keeping.clone(), &deleting)] {
        taken.adopt_retain_policy(next);
        assert_eq!(taken, keeping);
    }
}

#[test]
fn a_class_never_switches_an_existing_control_plane_to_delete() {
    let [delete, retain] = ["Delete", "Retain"].map(|policy| format!("deletionPolicy: {policy}"));
    let classes = ["", &delete, &retain]
        .map(|defaults| ["", "deletionPolicy"].map(|lock| format!("defaults: {{{defaults}}}, locked: [{lock}]")));
    let deletes = |platform: &PlatformSnapshot, spec| complete(platform, spec).0["deletionPolicy"] == "Delete";
    for (first, second) in
        classes.iter().flatten().flat_map(|first| classes.iter().flatten().map(move |second| (first, second)))
    {
        let before = latest(first, None);
        let after = latest(second, Some(&before));
        assert_eq!(latest(second, Some(&after)), after, "{first} and then {second} doesn't settle");
        for spec in ["", &retain] {
            assert!(deletes(&before, spec) || !deletes(&after, spec), "{first} and then {second}, with {spec:?}");
            assert!(first != second || deletes(&before, spec) == deletes(&after, spec), "{first}, with {spec:?}");
        }
    }
    assert!(deletes(&latest(&format!("defaults: {{{delete}}}, locked: [deletionPolicy]"), None), &retain));
}

#[test]
fn etcd_takes_only_patch_versions_from_the_class() {
    let with = |version: &str| format!("defaults: {{etcd: {{managed: {{version: {version}, image: 'e:{version}'}}}}}}");
    let patched = latest(&with("3.5.26"), Some(&latest(&with("3.5.16"), None)));
    let later = latest(&with("3.6.4"), Some(&patched));
    let store = |platform, own| complete(platform, own).0["etcd"]["managed"].take();
    assert_eq!(store(&patched, ""), json!({"version": "3.5.26", "image": "e:3.5.26"}));
    assert_eq!(store(&later, ""), json!({"version": versions::OLDEST_ETCD}));
    assert_eq!(store(&patched, "etcd: {managed: {version: 3.6.4}}"), json!({"version": "3.6.4"}));
}

#[test]
fn an_existing_etcd_gets_the_patches_of_its_own_minor_when_the_default_is_a_later_one() {
    let version = |platform: PlatformSnapshot| complete(&platform, "").0["etcd"]["managed"]["version"].take();
    let existing = |version| latest(&format!("defaults: {{etcd: {{managed: {{version: {version}}}}}}}"), None);
    assert_eq!(version(latest("", None)), versions::default_etcd("1.34.3", None));
    assert_eq!(version(latest("", Some(&existing("3.5.16")))), versions::OLDEST_ETCD);
    assert_eq!(version(latest("", Some(&existing("3.5.99")))), "3.5.99");
    assert_eq!(version(latest("defaults: {etcd: {managed: {image: 'e:v3.5.16'}}}", None)), versions::OLDEST_ETCD);
}

fn any_spec() -> impl Strategy<Value = String> {
    let fields = vec![
        "network: {dnsDomain: NAME}",
        "expose: {type: NAME, port: 1, labels: {a: NAME}}",
        "etcd: {managed: {replicas: 3, storage: {ephemeral: NAME}}}",
        "imageRegistry: NAME",
    ];
    (prop::sample::subsequence(fields, 0..=4), "[a-c]")
        .prop_map(|(fields, name)| fields.join(", ").replace("NAME", &name))
}

fn any_class() -> impl Strategy<Value = String> {
    let locks = vec![
        "network",
        "network.dnsDomain",
        "network.podCIDRs",
        "expose",
        "expose.type",
        "etcd",
        "etcd.managed.storage",
    ];
    (any_spec(), prop::sample::subsequence(locks, 0..=4))
        .prop_map(|(defaults, locks)| format!("defaults: {{{defaults}}}, locked: [{}]", locks.join(", ")))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn class_edits_never_change_fixed_fields(own in any_spec(), classes in prop::collection::vec(any_class(), 2..5)) {
        let fixed = |platform: &PlatformSnapshot| FIXED.map(|path| get(&complete(platform, &own).0, path).clone());
        let mut platform = latest(&classes[0], None);
        prop_assert_eq!(&latest(&classes[0], Some(&platform)), &platform);
        let first = fixed(&platform);
        for class in &classes[1..] {
            platform = latest(class, Some(&platform));
            prop_assert_eq!(&fixed(&platform), &first);
            prop_assert_eq!(&latest(class, Some(&platform)), &platform);
        }
    }
}
