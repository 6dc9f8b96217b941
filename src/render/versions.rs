//! The known versions of Kubernetes and etcd, and the rules for upgrading etcd.
//!
//! Every default follows from these tables. `scripts/versions.sh` reads their rows too, so keep each row on one line.

use k8s_openapi::jiff::Timestamp;

use super::images;
use crate::api::version::Version;

/// One minor version of Kubernetes, with the versions of etcd, CoreDNS and pause that its kubeadm installs.
pub struct KubernetesMinor {
    pub newest_patch: &'static str,
    /// The newest patch of the etcd minor version that kubeadm installs.
    pub etcd: &'static str,
    pub core_dns: &'static str,
    pub pause: &'static str,
    pub end_of_life: &'static str,
}

/// One minor version of etcd.
struct EtcdMinor {
    default_patch: &'static str,
    /// etcd supports an upgrade to the next minor only from this patch on.
    oldest_upgradable: &'static str,
    /// Earlier patches let a user get around the permissions of its role.
    oldest_shareable: &'static str,
}

const ETCD_3_5: &str = "3.5.36";
const ETCD_3_6: &str = "3.6.18";
const ETCD_3_7: &str = "3.7.5";

#[rustfmt::skip]
pub const KUBERNETES: [KubernetesMinor; 8] = [
    KubernetesMinor { newest_patch: "1.30.14", etcd: ETCD_3_5, core_dns: "1.11.3", pause: "3.9", end_of_life: "2025-07-15" },
    KubernetesMinor { newest_patch: "1.31.14", etcd: ETCD_3_5, core_dns: "1.11.3", pause: "3.10", end_of_life: "2025-11-11" },
    KubernetesMinor { newest_patch: "1.32.13", etcd: ETCD_3_5, core_dns: "1.11.3", pause: "3.10", end_of_life: "2026-02-28" },
    KubernetesMinor { newest_patch: "1.33.13", etcd: ETCD_3_5, core_dns: "1.12.0", pause: "3.10", end_of_life: "2026-06-28" },
    KubernetesMinor { newest_patch: "1.34.12", etcd: ETCD_3_6, core_dns: "1.12.1", pause: "3.10.1", end_of_life: "2026-10-27" },
    KubernetesMinor { newest_patch: "1.35.12", etcd: ETCD_3_6, core_dns: "1.13.1", pause: "3.10.1", end_of_life: "2027-02-28" },
    KubernetesMinor { newest_patch: "1.36.8", etcd: ETCD_3_6, core_dns: "1.14.2", pause: "3.10.2", end_of_life: "2027-06-28" },
    KubernetesMinor { newest_patch: "1.37.4", etcd: ETCD_3_7, core_dns: "1.14.6", pause: "3.10.2", end_of_life: "2027-10-28" },
];

const ETCD: [EtcdMinor; 3] = [
    EtcdMinor { default_patch: ETCD_3_5, oldest_upgradable: "3.5.26", oldest_shareable: "3.5.33" },
    EtcdMinor { default_patch: ETCD_3_6, oldest_upgradable: "3.6.11", oldest_shareable: "3.6.14" },
    EtcdMinor { default_patch: ETCD_3_7, oldest_upgradable: "3.7.0", oldest_shareable: "3.7.1" },
];

pub const NEWEST_KUBERNETES: &KubernetesMinor = &KUBERNETES[KUBERNETES.len() - 1];

/// The etcd version to use when nothing says which version wrote the data. It must stay on 3.5, because an upgrade of
/// etcd can't skip a minor version.
pub const OLDEST_ETCD: &str = ETCD_3_5;

fn parse(text: &str) -> Version {
    Version::parse(text).expect("a test parses every version in the tables")
}

/// Returns the row of this version's minor, or the nearest row if the table lacks that minor.
pub fn kubernetes(version: &Version) -> &'static KubernetesMinor {
    KUBERNETES.iter().find(|row| parse(row.newest_patch).release >= version.release).unwrap_or(NEWEST_KUBERNETES)
}

/// Returns a warning if the Kubernetes project no longer patches this version's minor.
pub fn end_of_life_warning(version: &Version, now: Timestamp) -> Option<String> {
    let end = kubernetes(version).end_of_life;
    let newest = NEWEST_KUBERNETES.newest_patch;
    let is_known = version.release <= parse(newest).release;
    // Dates of this form sort as text.
    (is_known && now.strftime("%F").to_string().as_str() > end).then(|| {
        format!(
            "Kubernetes {version} has had no security fixes since {end}, so upgrade it. The newest version that the \
             operator knows is {newest}."
        )
    })
}

fn etcd(version: &Version) -> Option<&'static EtcdMinor> {
    ETCD.iter().find(|row| parse(row.default_patch).release == version.release)
}

/// Returns the etcd version of a new control plane. The version selects etcd's flags, so with a custom image it follows
/// the image's tag.
pub fn default_etcd(kubernetes_version: &str, custom_image: Option<&str>) -> String {
    let Some(image) = custom_image else {
        return Version::parse(kubernetes_version).map_or(NEWEST_KUBERNETES, |parsed| kubernetes(&parsed)).etcd.into();
    };
    let row = images::version_of(image).and_then(|version| etcd(&version));
    row.map_or(OLDEST_ETCD, |row| row.default_patch).into()
}

/// Returns the default patch of this etcd's minor version, or the version itself if it is newer.
pub fn patched_etcd(version: &Version) -> Version {
    etcd(version).map(|row| parse(row.default_patch)).into_iter().fold(version.clone(), Ord::max)
}

/// Returns the first patch of this etcd's minor that may go to the next minor, or the version itself if it is newer.
pub fn oldest_upgradable_etcd(version: &Version) -> Version {
    etcd(version).map(|row| parse(row.oldest_upgradable)).into_iter().fold(version.clone(), Ord::max)
}

/// Checks that members which run one version of etcd may be restarted with another. The error says what to do.
pub fn check_etcd_upgrade(running: &Version, wanted: &Version) -> Result<(), String> {
    let is_upgradable = etcd(running).is_none_or(|row| *running >= parse(row.oldest_upgradable));
    match wanted.minors_after(running) {
        0 => Ok(()),
        1 if is_upgradable => Ok(()),
        1 => Err(format!("the members run {running}. Upgrade them to {} before {wanted}", patched_etcd(running))),
        ..0 => Err(format!(
            "the members run {running}, and etcd can't be downgraded to the minor version of {wanted}. Set the \
             version back to {running}"
        )),
        _ => Err(format!(
            "the members run {running}, and {wanted} skips a minor version. Upgrade etcd one minor at a time"
        )),
    }
}

/// Checks that this etcd version isolates its users from each other. The error says what to do.
pub fn check_etcd_shareable(version: &Version) -> Result<(), String> {
    match etcd(version).filter(|row| *version < parse(row.oldest_shareable)) {
        Some(row) => Err(format!(
            "etcd {version} lets one tenant read and write the keys of another. Upgrade it to {}",
            row.default_patch
        )),
        None => Ok(()),
    }
}

/// Checks that this etcd can start on a snapshot, which fails if a later minor version wrote it. The error says what to
/// do.
pub fn check_etcd_restore(snapshot: &Version, running: &Version) -> Result<(), String> {
    if snapshot.release <= running.release {
        return Ok(());
    }
    Err(format!(
        "the backup was made with etcd {snapshot}, and the older etcd {running} can't restore it. \
         Set etcd's version to {}",
        patched_etcd(snapshot)
    ))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::civil::Date;

    use super::*;

    #[test]
    fn the_tables_have_each_minor_once_and_in_order() {
        let minors = KUBERNETES.each_ref().map(|row| parse(row.newest_patch).minor());
        assert!(minors.windows(2).all(|pair| pair[1] == pair[0] + 1));
        assert!(KUBERNETES.each_ref().map(|row| row.end_of_life.parse::<Date>().unwrap()).is_sorted());
        for row in &KUBERNETES {
            assert_eq!(etcd(&parse(row.etcd)).unwrap().default_patch, row.etcd);
        }
        for row in &ETCD {
            let default = parse(row.default_patch);
            for oldest in [row.oldest_upgradable, row.oldest_shareable].map(parse) {
                assert!(oldest.release == default.release && oldest <= default, "{oldest}");
            }
        }
    }

    #[test]
    fn a_minor_outside_the_table_gets_the_nearest_row() {
        let pause = |version| kubernetes(&parse(version)).pause;
        assert_eq!(["1.29.1", "1.35.99", "1.36.0", "1.99.0"].map(pause), ["3.9", "3.10.1", "3.10.2", "3.10.2"]);
    }

    #[test]
    fn a_minor_is_past_its_end_of_life_from_the_next_day() {
        let warns = |(version, day)| {
            end_of_life_warning(&parse(version), format!("{day}T12:00:00Z").parse().unwrap()).is_some()
        };
        let cases = [("1.35.0", "2027-02-28"), ("1.35.0", "2027-03-01"), ("1.99.0", "2040-01-01")];
        assert_eq!(cases.map(warns), [false, true, false]);
    }

    #[test]
    fn the_examples_and_the_manual_follow_the_tables() {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
        let page = std::fs::read_to_string(root.join("docs/versions.md")).unwrap();
        for KubernetesMinor { newest_patch, etcd, core_dns, pause, end_of_life } in &KUBERNETES {
            let row = format!("| {newest_patch} | {etcd} | {core_dns} | {pause} | {end_of_life} |");
            assert!(page.contains(&row), "docs/versions.md lacks {row}");
        }
        for EtcdMinor { default_patch, oldest_upgradable, oldest_shareable } in &ETCD {
            let row = format!("| {default_patch} | {oldest_upgradable} | {oldest_shareable} |");
            assert!(page.contains(&row), "docs/versions.md lacks {row}");
        }
        let mut paths = Vec::from(["README.md", "docs", "examples"].map(|name| root.join(name)));
        while let Some(path) = paths.pop() {
            if path.is_dir() {
                paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
                continue;
            }
            for rest in std::fs::read_to_string(&path).unwrap().split("version: 1.").skip(1) {
                assert!(format!("1.{rest}").starts_with(NEWEST_KUBERNETES.newest_patch), "{path:?}: 1.{rest:.8}");
            }
        }
    }

    #[test]
    fn the_default_etcd_follows_kubernetes_or_else_a_custom_image() {
        assert_eq!(["1.33.1", "v1.34.0", "1.37.0"].map(|it| default_etcd(it, None)), [ETCD_3_5, ETCD_3_6, ETCD_3_7]);
        let images = ["mirror.test:5000/etcd:3.6.4-0", "etcd:v3.5.16@sha256:00", "mirror.test:5000/etcd", "etcd:ours"];
        assert_eq!(images.map(|it| default_etcd("1.37.0", Some(it))), [ETCD_3_6, ETCD_3_5, ETCD_3_5, ETCD_3_5]);
    }

    #[test]
    fn etcd_moves_up_one_minor_at_a_time_from_a_patch_that_allows_it() {
        for (running, wanted, is_allowed) in [
            ("3.5.16", "3.5.36", true),
            ("3.5.25", "3.6.18", false),
            ("3.5.26", "3.6.18", true),
            ("3.5.36", "3.7.5", false),
            ("3.6.4", "3.6.1", true),
            ("3.6.4", "3.5.36", false),
            ("3.6.10", "3.7.0", false),
            ("3.6.11", "3.7.0", true),
            ("3.8.0", "3.9.0", true),
        ] {
            assert_eq!(check_etcd_upgrade(&parse(running), &parse(wanted)).is_ok(), is_allowed, "{running} {wanted}");
        }
        let refusal = check_etcd_upgrade(&parse("3.5.16"), &parse("3.6.18")).unwrap_err();
        assert!(refusal.contains(&format!("Upgrade them to v{ETCD_3_5} before")), "{refusal}");
    }

    #[test]
    fn only_an_etcd_that_enforces_its_roles_is_shared() {
        let is_shareable = |version| check_etcd_shareable(&parse(version)).is_ok();
        assert_eq!(["3.5.16", "3.5.32", "3.6.13", "3.7.0"].map(is_shareable), [false; 4]);
        assert_eq!(["3.5.33", "3.6.14", "3.7.1", "3.8.0"].map(is_shareable), [true; 4]);
    }

    #[test]
    fn a_snapshot_needs_its_own_minor_or_a_later_one() {
        let opens = |running| check_etcd_restore(&parse("3.6.18"), &parse(running)).is_ok();
        assert_eq!(["3.5.36", "3.6.0", "3.7.5"].map(opens), [false, true, true]);
    }
}
