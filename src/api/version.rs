//! A version of Kubernetes or etcd, as users write it.

use std::{cmp::Ordering, fmt};

use crate::api::problem::Problem;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    /// The major and minor version numbers.
    pub release: (u32, u32),
    patch: u32,
    /// The version with one leading `v`, as in image tags.
    pub tag: String,
}

impl Version {
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let bare = text.strip_prefix('v').unwrap_or(text);
        let (numbers, suffix) = bare.split_once('-').unwrap_or((bare, "none"));
        let fits_a_tag = !suffix.is_empty() && suffix.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let number = |part: &str| if part.starts_with('+') { None } else { part.parse::<u32>().ok() };
        match numbers.split('.').map(number).collect::<Vec<_>>()[..] {
            [Some(major), Some(minor), Some(patch)] if fits_a_tag => {
                Ok(Self { release: (major, minor), patch, tag: format!("v{bare}") })
            }
            _ => Err(Problem::invalid("spec.version", format!("{text:?} must be a full version, such as 1.37.0"))),
        }
    }

    pub fn minor(&self) -> u32 {
        self.release.1
    }

    /// Returns whether this is Kubernetes 1.`minor` or later.
    pub fn since(&self, minor: u32) -> bool {
        self.release >= (1, minor)
    }

    /// Returns how many minor versions this is ahead of `other`. The result is negative if it is behind.
    pub fn minors_after(&self, other: &Self) -> i64 {
        let count = |(major, minor): (u32, u32)| i64::from(major) * 1000 + i64::from(minor);
        count(self.release) - count(other.release)
    }

    /// Pre-releases sort before their release, and their numeric parts compare as numbers.
    fn rank(&self) -> impl Ord {
        let suffix = self.tag.split_once('-').map(|(_, suffix)| suffix);
        let parts = suffix.into_iter().flat_map(|suffix| suffix.split(['.', '-']));
        let parts: Vec<_> = parts.map(|part| part.parse::<u64>().map_err(|_| part)).collect();
        (self.release, self.patch, suffix.is_none(), parts, &self.tag)
    }
}

impl Ord for Version {
    fn cmp(&self, other: &Self) -> Ordering {
        self.rank().cmp(&other.rank())
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tag_has_exactly_one_v() {
        for (text, tag) in [("1.34.3", "v1.34.3"), ("v1.34.3", "v1.34.3"), ("1.35.0-rc.1", "v1.35.0-rc.1")] {
            assert_eq!(Version::parse(text).unwrap().tag, tag);
        }
    }

    #[test]
    fn versions_are_ordered_by_their_numbers() {
        let texts = ["1.9.9", "1.34.0-alpha.1", "1.34.0-rc.2", "1.34.0-rc.10", "1.34.0", "1.34.2", "v1.34.10", "2.0.0"];
        assert!(texts.map(|text| Version::parse(text).unwrap()).is_sorted_by(|one, next| one < next));
    }

    #[test]
    fn what_is_not_a_full_version_is_refused() {
        for text in ["", "1.34", "latest", "vv1.34.3", "1.34.3.1", "1.34.3-", "1.+34.3", "1.34.3-a/b", "1.34.3+k3s1"] {
            assert!(Version::parse(text).is_err(), "{text}");
        }
    }
}
