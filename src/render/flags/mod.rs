//! A command line as an ordered list, with the user's overrides, additions and removals.

mod gates;
mod layers;
mod rules;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fmt::Display};

pub use gates::Gate;
pub use layers::{merge_arguments, merge_maps, merge_pairs};
pub use rules::runs_controller;
use rules::{GATE_PREFIX, Shape};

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
    /// The names of all our flags, also of a list that the user's flags leave with no item.
    known: Vec<String>,
    /// The fields that a flag of the user's leaves without effect, each with the reason.
    pub overridden: Vec<String>,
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
        Ok(Self { users: users.collect::<Result<_, _>>()?, removed, ..Default::default() })
    }

    /// Adds a flag of ours, which stands unless the user replaces or removes it. A list or a map merges with theirs.
    pub fn set(&mut self, name: &str, value: impl Display) {
        self.add(Flag { name: name.into(), value: Some(value.to_string()) });
    }

    /// [`Self::set`] for the value of a field, which is reported if the binary won't see it.
    pub fn set_field(&mut self, name: &str, field: &str, value: impl Display) {
        let value = value.to_string();
        let is_same = self.value(name) == Some(&value);
        if let Some(cause) = self.displacement(name).filter(|_| !is_same) {
            self.overridden.push(format!("{field}: gives way to {cause}"));
        }
        self.set(name, value);
    }

    /// [`Self::set_field`] for a field that is false when it is left out, and so is reported only when it is true.
    pub fn set_switch(&mut self, name: &str, field: &str, is_on: bool) {
        if is_on { self.set_field(name, field, true) } else { self.set(name, false) }
    }

    /// Adds the issuers of service-account tokens. `field` gives the first, and is reported if another one signs.
    pub fn set_issuers<'a>(&mut self, field: &str, issuers: impl IntoIterator<Item = &'a String>) {
        const NAME: &str = "service-account-issuer";
        for (index, issuer) in issuers.into_iter().enumerate() {
            self.set(NAME, issuer);
            if index == 0 && self.values(NAME).next() != Some(issuer) {
                self.overridden.push(format!("{field}: the first --{NAME} in extraArgs is the issuer of new tokens"));
            }
        }
    }

    fn add(&mut self, mut flag: Flag) {
        self.known.push(flag.name.clone());
        let (name, value) = (flag.name.clone(), flag.value.clone().unwrap_or_default());
        match rules::shape(&name).filter(|_| self.keeps(&name) && !value.is_empty()) {
            Some(Shape::Repeated) if self.user_sets(&name) => self.add_repeat(flag.clone(), &value),
            Some(Shape::Repeated) | None => {}
            Some(_) => {
                let items = self.unnamed_items(&name, &value);
                let theirs = self.users.iter_mut().rfind(|each| each.name == name);
                match (theirs.and_then(|each| each.value.as_mut()), items.is_empty()) {
                    (Some(_), true) => {}
                    (Some(list), false) => *list = format!("{list},{}", items.join(",")),
                    (None, true) => return,
                    (None, false) => flag.value = Some(items.join(",")),
                }
            }
        }
        self.ours.push(flag);
    }

    /// Ours follow the user's, as the first issuer is the one that signs.
    fn add_repeat(&mut self, flag: Flag, value: &str) {
        let name = &flag.name;
        if self.values(name).all(|theirs| rules::key(name, theirs) != rules::key(name, value)) {
            let last = self.users.iter().rposition(|each| each.name == *name);
            self.users.insert(last.map_or(0, |index| index + 1), flag);
        }
    }

    /// The items of a list of ours about which the user's flags say nothing.
    fn unnamed_items(&self, name: &str, list: &str) -> Vec<String> {
        let theirs = self.users_items(name);
        let against = rules::opposite(name).map(|other| self.users_items(other)).unwrap_or_default();
        let mut named: Vec<String> = theirs.iter().chain(&against).map(|item| rules::key(name, item)).collect();
        named.extend((name == "controllers" && rules::names_all_controllers(&theirs)).then(|| "*".into()));
        let respell = |item: &str| match theirs.first().filter(|_| name == "feature-gates") {
            Some(first) if first.starts_with(GATE_PREFIX) && !item.contains(':') => format!("{GATE_PREFIX}{item}"),
            Some(first) if !first.starts_with(GATE_PREFIX) => item.trim_start_matches(GATE_PREFIX).into(),
            _ => item.into(),
        };
        list.split(',').filter(|item| !named.contains(&rules::key(name, item))).map(respell).collect()
    }

    fn users_items(&self, name: &str) -> Vec<&str> {
        let lists = self.users.iter().filter(|flag| flag.name == name).filter_map(|flag| flag.value.as_deref());
        lists.flat_map(|list| list.split(',')).map(str::trim).filter(|item| !item.is_empty()).collect()
    }

    /// What takes the place of our flag of this name, if anything does. An empty value empties a list.
    pub fn displacement(&self, name: &str) -> Option<String> {
        let merges = |flag: &Flag| rules::shape(name).is_some() && flag.value.as_ref().is_some_and(|it| !it.is_empty());
        let displaces = |flag: &&Flag| flag.name == name && !merges(flag) || rules::are_exclusive(&flag.name, name);
        let theirs = self.users.iter().find(displaces).map(|flag| format!("--{} in extraArgs", flag.name));
        theirs.or_else(|| self.user_removes(name).then(|| format!("{name} in removeArgs")))
    }

    /// Whether the binary will see our value of this flag, alone or merged with the user's.
    pub fn keeps(&self, name: &str) -> bool {
        self.displacement(name).is_none()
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
            self.set_field(name, field, items.join(","));
        }
        Ok(())
    }

    /// Adds `a=true,b=false`, unless the map is empty.
    pub fn set_switches(&mut self, name: &str, field: &str, switches: &BTreeMap<String, bool>) -> Result<(), Problem> {
        if let Some(key) = switches.keys().find(|key| key.is_empty() || key.contains([',', '='])) {
            return Err(Problem::invalid(field, format!("{key:?} must be one name, without ',' or '='")));
        }
        for (key, on) in switches {
            let is_named = |item: &&str| rules::key(name, item) == rules::key(name, key);
            let theirs = self.users_items(name).into_iter().rfind(is_named);
            // In `--runtime-config`, a key without a value is on.
            if theirs.is_some_and(|item| item.split_once('=').is_none_or(|(_, value)| is_true(value.trim())) != *on) {
                self.overridden.push(format!("{field}.{key}: gives way to --{name} in extraArgs"));
            }
        }
        self.set_list(name, field, &switches.iter().map(|(key, on)| format!("{key}={on}")).collect::<Vec<_>>())
    }

    /// Takes back a flag of ours.
    pub fn unset(&mut self, name: &str) {
        self.ours.retain(|flag| flag.name != name);
    }

    /// Sets one of our flags whatever the user said, for a value that already takes theirs in.
    pub fn force(&mut self, name: &str, value: impl Display) {
        self.unset(name);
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
        let known = |name: &String| self.known.contains(name) || also_known.contains(&name.as_str());
        self.removed.iter().filter(move |name| !known(name))
    }

    fn finished(&self) -> impl Iterator<Item = &Flag> {
        let stands = |flag: &&Flag| !self.user_sets(&flag.name) && self.keeps(&flag.name);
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

/// The report of an entry of `removeArgs` that names none of our flags.
pub fn idle_removal(name: &str) -> String {
    format!("spec.removeArgs: we set no flag {name:?} here")
}

/// Returns the name in `--name=value`.
pub fn name_of(argument: &str) -> String {
    normalise(argument.trim_start_matches('-').split('=').next().unwrap_or_default())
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
