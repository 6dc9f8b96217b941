use proptest::prelude::*;

use super::*;
use crate::{api::version::Version, testing::seeded};

fn flags(extra: &[&str], remove: &[&str]) -> Result<Flags, Problem> {
    let owned = |texts: &[&str]| texts.iter().map(ToString::to_string).collect::<Vec<_>>();
    let mut flags = Flags::new(&owned(extra), &owned(remove))?;
    flags.set("event-ttl", "1h");
    flags.set("issuer", "ours");
    Ok(flags)
}

#[test]
fn users_override_repeat_and_remove() {
    for (extra, remove, expected) in [
        (&[][..], &[][..], "--event-ttl=1h --issuer=ours"),
        (&["--issuer=b", "--v=4", "--issuer=a"], &[], "--event-ttl=1h --issuer=b --v=4 --issuer=a"),
        (&["--event_ttl=2h", "--profiling"], &[], "--issuer=ours --event-ttl=2h --profiling"),
        (&["--x=a=b", "--y="], &["event-ttl", "--issuer"], "--x=a=b --y="),
        (&["--issuer=a"], &["issuer"], "--event-ttl=1h --issuer=a"),
    ] {
        assert_eq!(flags(extra, remove).unwrap().arguments().collect::<Vec<_>>().join(" "), expected);
    }
}

#[test]
fn an_entry_that_is_not_one_flag_is_refused_by_index() {
    for bad in ["v=4", "-v=4", "--v 4", "--", "--=x", ""] {
        assert!(flags(&["--ok", bad], &[]).unwrap_err().message.starts_with("spec.extraArgs[1]: "), "{bad}");
    }
}

#[test]
fn only_declared_variables_stay_expandable() {
    assert_eq!(escape("--a=$(IP):$(PORT)$$", &["IP"]), "--a=$(IP):$$(PORT)$$$$");
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

#[test]
fn lists_and_maps_merge_and_the_later_source_wins() {
    const CONTROLLERS: &str = "--controllers=*,bootstrapsigner";
    for (base, later, removed, expected) in [
        (CONTROLLERS, "--controllers=*,-ttl", "", "--controllers=*,-ttl,bootstrapsigner"),
        (CONTROLLERS, "--controllers=-ttl", "", "--controllers=-ttl,*,bootstrapsigner"),
        (CONTROLLERS, "--controllers=job", "", "--controllers=job,bootstrapsigner"),
        (CONTROLLERS, "--controllers=-bootstrap-signer-controller", "", "--controllers=-bootstrap-signer-controller,*"),
        (CONTROLLERS, "--controllers=job", "controllers", "--controllers=job"),
        ("--feature-gates=A=true,B=true", "--feature_gates=B=false", "", "--feature-gates=B=false,A=true"),
        (
            "--feature-gates=A=true,B=true",
            "--feature-gates=kube:B=false",
            "",
            "--feature-gates=kube:B=false,kube:A=true",
        ),
        ("--feature-gates=kube:A=true", "--feature-gates=B=true", "", "--feature-gates=B=true,A=true"),
        ("--runtime-config=api/v1=true,a/v1", "--runtime-config=v1=false", "", "--runtime-config=v1=false,a/v1"),
        ("--requestheader-allowed-names=a", "--requestheader-allowed-names=", "", "--requestheader-allowed-names="),
        ("--enable-admission-plugins=A", "--disable-admission-plugins=A", "", "--disable-admission-plugins=A"),
        (
            "--disable-admission-plugins=A,B",
            "--enable-admission-plugins=A",
            "",
            "--disable-admission-plugins=B --enable-admission-plugins=A",
        ),
        (
            "--tls-sni-cert-key=a,b --tls-sni-cert-key=c,d",
            "--tls-sni-cert-key=c,d --v=1",
            "",
            "--tls-sni-cert-key=c,d --tls-sni-cert-key=a,b --v=1",
        ),
        ("--eviction-hard=a<1,b<1", "--eviction-hard=a<2", "", "--eviction-hard=a<2,b<1"),
        ("--tls-cipher-suites=A,B --profiling", "--tls-cipher-suites=A", "", "--profiling --tls-cipher-suites=A"),
        (
            "--authorization-config=a --oidc-client-id=b",
            "--authorization-mode=RBAC --authentication-config=c",
            "",
            "--authorization-mode=RBAC --authentication-config=c",
        ),
    ] {
        assert_eq!(merge_arguments(&words(base), &words(later), &words(removed)).join(" "), expected);
    }
}

#[test]
fn a_feature_follows_the_version_and_the_flags() {
    const GATE: Gate = Gate { name: "A", alpha: 31, beta: 32, stable: Some(34) };
    for (version, arguments, is_on) in [
        ("1.30.0", "--feature-gates=A=true", false),
        ("1.31.0", "", false),
        ("1.31.0", "--feature-gates=AllAlpha=true", true),
        ("1.32.0", "", true),
        ("1.32.0", "--feature-gates=kube:A=false", false),
        ("1.32.0", "--feature-gates=AllBeta=false", false),
        ("1.32.0", "--feature-gates=A=true,AllBeta=false", true),
        ("1.32.0", "--emulated-version=1.31", false),
        ("1.34.0", "--feature-gates=AllBeta=false", true),
    ] {
        let flags = Flags::new(&words(arguments), &[]).unwrap();
        assert_eq!(flags.has_feature(&GATE, &Version::parse(version).unwrap()), is_on, "{version} {arguments}");
    }
}

/// Generates up to three flags of one name, each with a few items that match the pattern.
fn lists(name: &'static str, item: &'static str) -> impl Strategy<Value = Vec<String>> {
    let list = prop::collection::vec(item, 1..4).prop_map(move |items| format!("--{name}={}", items.join(",")));
    prop::collection::vec(list, 0..3)
}

/// Returns the items that a binary reads for a flag, in order.
fn read<'a>(arguments: &'a [String], name: &str) -> Vec<&'a str> {
    let prefix = format!("--{name}=");
    arguments.iter().filter_map(|each| each.strip_prefix(&prefix)).flat_map(|list| list.split(',')).collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn escaped_text_holds_nothing_for_the_kubelet_to_expand(text in "[a$() ]{0,20}") {
        let escaped = escape(&text, &[]);
        prop_assert!(!escaped.replace("$$", "").contains('$'));
        prop_assert_eq!(escaped.replace("$$", "$"), text);
    }

    /// A binary keeps the last value of each key.
    #[test]
    fn a_merged_map_is_equivalent_to_passing_both_lists(
        base in lists("feature-gates", "[A-D]=(true|false)"),
        later in lists("feature-gates", "[A-D]=(true|false)"),
    ) {
        let map = |arguments: &[String]| -> BTreeMap<String, String> {
            read(arguments, "feature-gates").iter().map(|item| (item[..1].into(), item[2..].into())).collect()
        };
        let merged = merge_arguments(&base, &later, &[]);
        prop_assert_eq!(map(&merged), map(&[base.clone(), later].concat()));
        prop_assert_eq!(merge_arguments(&base, &merged, &[]), merged);
    }

    /// The first item that names a controller decides.
    #[test]
    fn a_controller_stays_as_it_was_unless_the_later_list_names_it(
        base in lists("controllers", "-?[a-d]"),
        later in lists("controllers", "-?[a-d]|\\*"),
    ) {
        let merged = merge_arguments(&base, &later, &[]);
        for name in ["a", "b", "c", "d"] {
            let choice = |arguments| read(arguments, "controllers").into_iter().find(|item| item.ends_with(name));
            prop_assert_eq!(choice(&merged), choice(&later).or(choice(&base)));
        }
    }

    #[test]
    fn a_plugin_stays_enabled_unless_the_later_source_disables_it(
        base in lists("enable-admission-plugins", "[A-F]"),
        enabled in lists("enable-admission-plugins", "[A-C]"),
        disabled in lists("disable-admission-plugins", "[D-F]"),
    ) {
        let merged = merge_arguments(&base, &[enabled.clone(), disabled.clone()].concat(), &[]);
        for name in ["A", "B", "C", "D", "E", "F"] {
            let has = |arguments, flag| read(arguments, &format!("{flag}-admission-plugins")).contains(&name);
            let is_wanted = (has(&base, "enable") || has(&enabled, "enable")) && !has(&disabled, "disable");
            prop_assert_eq!((has(&merged, "enable"), has(&merged, "disable")), (is_wanted, has(&disabled, "disable")));
        }
    }

    #[test]
    fn users_flags_arrive_whole_and_in_order(extra in prop::collection::vec("--(issuer|v|x)=\\PC{0,8}", 0..6)) {
        let arguments: Vec<_> = Flags::new(&extra, &[]).unwrap().arguments().collect();
        prop_assert_eq!(arguments, extra);
    }
}
