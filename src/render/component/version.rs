//! A Kubernetes version as users write it.

use crate::api::problem::Problem;

#[derive(Clone, Debug, PartialEq)]
pub struct Version {
    release: (u32, u32),
    /// With one `v`, as images are tagged.
    pub tag: String,
}

impl Version {
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let bare = text.strip_prefix('v').unwrap_or(text);
        let (numbers, suffix) = bare.split_once('-').unwrap_or((bare, "none"));
        let fits_a_tag = !suffix.is_empty() && suffix.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let number = |part: &str| part.parse::<u32>().ok().filter(|_| !part.starts_with('+'));
        match numbers.split('.').map(number).collect::<Vec<_>>()[..] {
            [Some(major), Some(minor), Some(_)] if fits_a_tag => {
                Ok(Self { release: (major, minor), tag: format!("v{bare}") })
            }
            _ => Err(Problem::invalid(
                "spec.version",
                format!("{text:?} must be a full Kubernetes version, such as 1.34.3"),
            )),
        }
    }

    /// Whether this is 1.`minor` or later.
    pub fn since(&self, minor: u32) -> bool {
        self.release >= (1, minor)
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
    fn what_is_not_a_full_version_is_refused() {
        for text in ["", "1.34", "latest", "vv1.34.3", "1.34.3.1", "1.34.3-", "1.+34.3", "1.34.3-a/b", "1.34.3+k3s1"] {
            assert!(Version::parse(text).is_err(), "{text}");
        }
    }
}
