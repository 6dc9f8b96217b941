//! A command line as an ordered list, with the user's overrides, repeats and removals.

use std::{collections::BTreeMap, fmt::Display};

use crate::api::problem::Problem;

#[derive(Clone, Debug, PartialEq)]
struct Flag {
    name: String,
    value: Option<String>,
}

/// Kubernetes' binaries read `_` in a flag's name as `-`.
fn normalise(name: &str) -> String {
    name.replace('_', "-")
}

#[derive(Debug, Default)]
pub struct Flags {
    ours: Vec<Flag>,
    users: Vec<Flag>,
    removed: Vec<String>,
}

impl Flags {
    pub fn new(extra_args: &[String], remove_args: &[String]) -> Result<Self, Problem> {
        let users = extra_args.iter().enumerate().map(|(index, argument)| {
            let (name, value) = argument.split_once('=').map_or((argument.as_str(), None), |(n, v)| (n, Some(v)));
            match name.strip_prefix("--") {
                Some(name) if is_flag_name(name) => Ok(Flag { name: normalise(name), value: value.map(String::from) }),
                _ => Err(Problem::invalid(
                    format!("spec.extraArgs[{index}]"),
                    "write each flag as one entry, --name=value or --name",
                )),
            }
        });
        let removed = remove_args.iter().map(|name| normalise(name.trim_start_matches('-'))).collect();
        Ok(Self { ours: Vec::new(), users: users.collect::<Result<_, _>>()?, removed })
    }

    /// Adds a flag of ours, which stands unless the user replaces or removes it.
    pub fn set(&mut self, name: &str, value: impl Display) {
        self.ours.push(Flag { name: name.into(), value: Some(value.to_string()) });
    }

    /// Adds a comma-separated list, unless it is empty.
    pub fn set_list(&mut self, name: &str, field: &str, items: &[String]) -> Result<(), Problem> {
        if let Some(index) = items.iter().position(|item| item.is_empty() || item.contains(['"', '\n', '\r'])) {
            return Err(Problem::invalid(
                format!("{field}[{index}]"),
                "must not be empty or hold a quote or line break",
            ));
        }
        if !items.is_empty() {
            self.set(name, items.join(","));
        }
        Ok(())
    }

    /// Adds `a=true,b=false`, unless the map is empty.
    pub fn set_switches(&mut self, name: &str, field: &str, switches: &BTreeMap<String, bool>) -> Result<(), Problem> {
        if let Some(key) = switches.keys().find(|key| key.is_empty() || key.contains([',', '='])) {
            return Err(Problem::invalid(field, format!("{key:?} must be one name, without ',' or '='")));
        }
        self.set_list(name, field, &switches.iter().map(|(key, on)| format!("{key}={on}")).collect::<Vec<_>>())
    }

    /// Sets one of our flags whatever the user said, for a value that already takes theirs in.
    pub fn force(&mut self, name: &str, value: impl Display) {
        self.ours.retain(|flag| flag.name != name);
        self.users.retain(|flag| flag.name != name);
        self.users.push(Flag { name: name.into(), value: Some(value.to_string()) });
    }

    pub fn user_sets_any(&self, matches: impl Fn(&str) -> bool) -> bool {
        self.users.iter().any(|flag| matches(&flag.name))
    }

    pub fn user_sets(&self, name: &str) -> bool {
        self.user_sets_any(|each| each == name)
    }

    pub fn user_removes(&self, name: &str) -> bool {
        self.removed.iter().any(|each| each == name)
    }

    /// The entries of `removeArgs` that name none of our flags.
    pub fn idle_removals(&self, also_known: &[&str]) -> impl Iterator<Item = &String> {
        let known =
            |name: &String| self.ours.iter().any(|flag| flag.name == *name) || also_known.contains(&name.as_str());
        self.removed.iter().filter(move |name| !known(name))
    }

    fn finished(&self) -> impl Iterator<Item = &Flag> {
        let stands = |flag: &&Flag| !self.user_sets(&flag.name) && !self.user_removes(&flag.name);
        self.ours.iter().filter(stands).chain(&self.users)
    }

    /// Every value that the binary will see for this flag.
    pub fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.finished().filter(move |flag| flag.name == name).map(|flag| flag.value.as_deref().unwrap_or("true"))
    }

    /// The value that the binary will use, of a flag that takes one.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.values(name).last()
    }

    /// The items of a flag that takes comma-separated lists.
    pub fn items(&self, name: &str) -> Vec<&str> {
        self.values(name).flat_map(|list| list.split(',')).map(str::trim).collect()
    }

    pub fn arguments(&self) -> impl Iterator<Item = String> {
        self.finished().map(|Flag { name, value }| match value {
            Some(value) => format!("--{name}={value}"),
            None => format!("--{name}"),
        })
    }
}

pub fn is_flag_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Go's reading of a boolean flag.
pub fn is_true(value: &str) -> bool {
    ["1", "t", "T", "true", "True", "TRUE"].contains(&value)
}

/// The kubelet expands `$(NAME)` and `$$` in a command. Only the variables named may be expanded.
pub fn escape(argument: &str, variables: &[&str]) -> String {
    let mut parts = argument.split('$');
    let mut escaped = parts.next().unwrap_or_default().to_string();
    for part in parts {
        let variable = part.strip_prefix('(').and_then(|rest| rest.split_once(')'));
        escaped += if variable.is_some_and(|(name, _)| variables.contains(&name)) { "$" } else { "$$" };
        escaped += part;
    }
    escaped
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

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

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn escaped_text_holds_nothing_for_the_kubelet_to_expand(text in "[a$() ]{0,20}") {
            let escaped = escape(&text, &[]);
            prop_assert!(!escaped.replace("$$", "").contains('$'));
            prop_assert_eq!(escaped.replace("$$", "$"), text);
        }

        #[test]
        fn users_flags_arrive_whole_and_in_order(extra in prop::collection::vec("--(issuer|v|x)=\\PC{0,8}", 0..6)) {
            let arguments: Vec<_> = Flags::new(&extra, &[]).unwrap().arguments().collect();
            prop_assert_eq!(arguments, extra);
        }
    }
}
