//! Builds a binary's command line from the operator's default flags and the user's `extraArgs` and `removeArgs`.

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
    defaults: Vec<Flag>,
    user_flags: Vec<Flag>,
    removed: Vec<String>,
    /// The names of all default flags, including lists whose every item the user has overridden.
    known: Vec<String>,
    /// The spec fields that a user's flag overrides, each with the reason.
    pub overridden: Vec<String>,
}

impl Flags {
    pub fn new(extra_args: &[String], remove_args: &[String]) -> Result<Self, Problem> {
        let user_flags = extra_args.iter().enumerate().map(|(index, argument)| {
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
        Ok(Self { user_flags: user_flags.collect::<Result<_, _>>()?, removed, ..Default::default() })
    }

    /// Adds a default flag, which applies unless the user replaces or removes it. A list or map merges with the user's.
    pub fn set(&mut self, name: &str, value: impl Display) {
        self.add(Flag { name: name.into(), value: Some(value.to_string()) });
    }

    /// Like [`Self::set`], for the value of a spec field. Reports the field if the user's flags override it.
    pub fn set_field(&mut self, name: &str, field: &str, value: impl Display) {
        let value = value.to_string();
        let is_same = self.value(name) == Some(&value);
        if let Some(cause) = self.overridden_by(name)
            && !is_same
        {
            self.overridden.push(format!("{field}: is overridden by {cause}"));
        }
        self.set(name, value);
    }

    /// Like [`Self::set_field`], for a field that defaults to false. The field is reported only if it is true.
    pub fn set_switch(&mut self, name: &str, field: &str, is_on: bool) {
        if is_on { self.set_field(name, field, true) } else { self.set(name, false) }
    }

    /// Adds the issuers of service-account tokens. The first issuer comes from `field`, which is reported as
    /// overridden if the user's flags put another issuer first.
    pub fn set_issuers<'a>(&mut self, field: &str, issuers: impl IntoIterator<Item = &'a String>) {
        const NAME: &str = "service-account-issuer";
        for (index, issuer) in issuers.into_iter().enumerate() {
            self.set(NAME, issuer);
            if index == 0 && self.values(NAME).next() != Some(issuer) {
                self.overridden.push(format!(
                    "{field}: the first --{NAME} in extraArgs replaces it as the issuer of new tokens; put {issuer} \
                     first there, or remove the flag"
                ));
            }
        }
    }

    /// Adds a default flag. If the user set the same list, the default's other items are appended to the user's,
    /// because only the user's flag reaches the binary. A default list is dropped if the user's flags contradict all of
    /// its items, as `--disable-admission-plugins` can.
    fn add(&mut self, mut flag: Flag) {
        self.known.push(flag.name.clone());
        let name = flag.name.clone();
        let value = flag.value.clone().unwrap_or_default();
        let is_mergeable = self.uses_default(&name) && !value.is_empty();
        match rules::shape(&name) {
            _ if !is_mergeable => {}
            Some(Shape::Repeated) if self.user_sets(&name) => self.add_repeat(flag.clone(), &value),
            Some(Shape::Repeated) | None => {}
            Some(_) => {
                let items = self.unmentioned_items(&name, &value);
                let user_flag = self.user_flags.iter_mut().rfind(|user_flag| user_flag.name == name);
                match (user_flag.and_then(|user_flag| user_flag.value.as_mut()), items.is_empty()) {
                    (Some(_), true) => {}
                    (Some(list), false) => *list = format!("{list},{}", items.join(",")),
                    (None, true) => return,
                    (None, false) => flag.value = Some(items.join(",")),
                }
            }
        }
        self.defaults.push(flag);
    }

    /// Adds the default of a repeated flag after the user's values. The order matters for `--service-account-issuer`,
    /// because new tokens use the first issuer.
    fn add_repeat(&mut self, flag: Flag, value: &str) {
        let name = &flag.name;
        if self.values(name).all(|existing| rules::key(name, existing) != rules::key(name, value)) {
            let last = self.user_flags.iter().rposition(|user_flag| user_flag.name == *name);
            self.user_flags.insert(last.map_or(0, |index| index + 1), flag);
        }
    }

    /// Returns the items of a default list that the user's flags don't mention.
    fn unmentioned_items(&self, name: &str, list: &str) -> Vec<String> {
        let user_items = self.user_items(name);
        let opposite_items = rules::opposite(name).map(|other| self.user_items(other)).unwrap_or_default();
        let mut mentioned: Vec<String> =
            user_items.iter().chain(&opposite_items).map(|item| rules::key(name, item)).collect();
        // A user who lists controllers without `*` wants only those, so the default's `*` isn't added.
        mentioned.extend((name == "controllers" && rules::names_all_controllers(&user_items)).then(|| "*".into()));
        // A binary rejects a mix of gates with and without the prefix, so the defaults follow the user's spelling.
        let respell = |item: &str| match user_items.first() {
            _ if name != "feature-gates" => item.into(),
            Some(first) if first.starts_with(GATE_PREFIX) && !item.contains(':') => format!("{GATE_PREFIX}{item}"),
            Some(first) if !first.starts_with(GATE_PREFIX) => item.trim_start_matches(GATE_PREFIX).into(),
            _ => item.into(),
        };
        list.split(',').filter(|item| !mentioned.contains(&rules::key(name, item))).map(respell).collect()
    }

    fn user_items(&self, name: &str) -> Vec<&str> {
        let lists = self.user_flags.iter().filter(|flag| flag.name == name).filter_map(|flag| flag.value.as_deref());
        lists.flat_map(|list| list.split(',')).map(str::trim).filter(|item| !item.is_empty()).collect()
    }

    /// Returns the user's setting that overrides this default flag, if any. An empty value clears a list.
    pub fn overridden_by(&self, name: &str) -> Option<String> {
        let merges =
            |flag: &Flag| rules::shape(name).is_some() && flag.value.as_ref().is_some_and(|text| !text.is_empty());
        let overrides = |flag: &&Flag| flag.name == name && !merges(flag) || rules::are_exclusive(&flag.name, name);
        let by_flag = self.user_flags.iter().find(overrides).map(|flag| format!("--{} in extraArgs", flag.name));
        by_flag.or_else(|| self.user_removes(name).then(|| format!("{name} in removeArgs")))
    }

    /// Returns whether the binary gets the default value of this flag, alone or merged with the user's.
    pub fn uses_default(&self, name: &str) -> bool {
        self.overridden_by(name).is_none()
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
            let user_item = self.user_items(name).into_iter().rfind(is_named);
            // In `--runtime-config`, a key without a value is on.
            if user_item.is_some_and(|item| item.split_once('=').is_none_or(|(_, value)| is_true(value.trim())) != *on)
            {
                self.overridden.push(format!("{field}.{key}: is overridden by --{name} in extraArgs"));
            }
        }
        self.set_list(name, field, &switches.iter().map(|(key, on)| format!("{key}={on}")).collect::<Vec<_>>())
    }

    /// Removes a default flag.
    pub fn unset(&mut self, name: &str) {
        self.defaults.retain(|flag| flag.name != name);
    }

    /// Sets a flag even if the user set it too. The value must already account for the user's value.
    pub fn force(&mut self, name: &str, value: impl Display) {
        self.unset(name);
        self.user_flags.retain(|flag| flag.name != name);
        self.user_flags.push(Flag { name: name.into(), value: Some(value.to_string()) });
    }

    pub fn user_sets_any(&self, matches: impl Fn(&str) -> bool) -> bool {
        self.user_flags.iter().any(|flag| matches(&flag.name))
    }

    pub fn user_sets(&self, name: &str) -> bool {
        self.user_sets_any(|user_name| user_name == name)
    }

    pub fn user_removes(&self, name: &str) -> bool {
        self.removed.iter().any(|removed| removed == name)
    }

    /// Returns the entries of `removeArgs` that name no default flag.
    pub fn unmatched_removals(&self, also_known: &[&str]) -> impl Iterator<Item = &String> {
        let known = |name: &String| self.known.contains(name) || also_known.contains(&name.as_str());
        self.removed.iter().filter(move |name| !known(name))
    }

    fn effective(&self) -> impl Iterator<Item = &Flag> {
        let applies = |flag: &&Flag| !self.user_sets(&flag.name) && self.uses_default(&flag.name);
        self.defaults.iter().filter(applies).chain(&self.user_flags)
    }

    /// Returns every value that the binary gets for this flag.
    pub fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.effective().filter(move |flag| flag.name == name).map(|flag| flag.value.as_deref().unwrap_or("true"))
    }

    /// Returns the value that the binary uses for a single-valued flag.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.values(name).last()
    }

    /// Returns the items of a flag that takes comma-separated lists.
    pub fn items(&self, name: &str) -> Vec<&str> {
        self.values(name).flat_map(|list| list.split(',')).map(str::trim).collect()
    }

    pub fn arguments(&self) -> impl Iterator<Item = String> {
        self.effective().map(|Flag { name, value }| match value {
            Some(value) => format!("--{name}={value}"),
            None => format!("--{name}"),
        })
    }
}

/// Returns the message for an entry of `removeArgs` that names no default flag.
pub fn unmatched_removal(name: &str) -> String {
    format!("spec.removeArgs: the operator sets no flag {name:?} on this component")
}

/// Returns the name in `--name=value`.
pub fn name_of(argument: &str) -> String {
    normalise(argument.trim_start_matches('-').split('=').next().unwrap_or_default())
}

pub fn is_flag_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Parses a boolean flag as Go does.
pub fn is_true(value: &str) -> bool {
    ["1", "t", "T", "true", "True", "TRUE"].contains(&value)
}

/// Escapes `$`, because the kubelet expands `$(NAME)` and `$$` in a command. Only `variables` stay expandable.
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
