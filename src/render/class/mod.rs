//! Adds the defaults and locks of a ControlPlane's class, and the operator's own defaults, to its spec. A lock is a
//! field that the spec can't override. A [`PlatformSnapshot`] is the copy of these values in a control plane's status.

mod flags;
mod locks;
#[cfg(test)]
mod tests;

use json_patch::merge;
pub use locks::covers;
use locks::implied_locks;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Settings, versions};
use crate::{
    api::{
        matryoshka::{CLASS_KIND, ClassSpec, ControlPlane, PlatformSnapshot, REPLACED_WHOLE},
        names,
        problem::{Problem, Reason},
        version::Version,
    },
    lifecycle::Inherited,
    util::encoding::without_nulls,
};

/// A ControlPlane with this annotation gets no update of its class or of the operator.
pub const HOLD_ANNOTATION: &str = "matryoshka.onmetal.de/hold";

/// The data or the workers depend on these fields, so a control plane keeps the values that its class first gave them.
const FIXED: [&str; 16] = [
    "network.serviceCIDRs",
    "network.podCIDRs",
    "network.dnsDomain",
    "pki.caSecret",
    "etcd.external",
    "etcd.shared",
    "etcd.managed.storage.ephemeral",
    "expose.type",
    "expose.host",
    "expose.port",
    "expose.nodePort",
    "expose.advertiseAddress",
    "expose.loadBalancerClass",
    "expose.loadBalancerIP",
    "expose.adoptService",
    "expose.ipFamilies",
];
/// A mistake in one of these fields can keep new pods from starting, while the old pods go on serving.
const POD_SETTINGS: &str = "version imageRegistry images pods resources authentication audit apiServer controllerManager scheduler \
    etcd.managed.version etcd.managed.image etcd.managed.extraArgs etcd.managed.overlay";
const DELETION_POLICY: &str = "deletionPolicy";
const ETCD_VERSION: &str = "etcd.managed.version";
const ETCD_IMAGE: &str = "etcd.managed.image";

pub struct Class {
    pub name: String,
    pub spec: ClassSpec,
}

fn get<'a>(value: &'a Value, path: &str) -> &'a Value {
    path.split('.').fold(value, |value, name| &value[name])
}

/// Sets the field at a dotted path. Null removes the field, and any map that becomes empty. `audit` and `backup` stay
/// when empty, because `{}` turns those features on.
fn set(value: &mut Value, path: &str, new: Value) {
    match path.split_once('.') {
        _ if new.is_null() && get(value, path).is_null() => {}
        None if new.is_null() => drop(value.as_object_mut().map(|fields| fields.remove(path))),
        None => value[path] = new,
        Some((name, rest)) => {
            set(&mut value[name], rest, new);
            if value[name].as_object().is_some_and(Map::is_empty) && !["audit", "backup"].contains(&name) {
                set(value, name, Value::Null);
            }
        }
    }
}

fn into_map(value: Value) -> Map<String, Value> {
    if let Value::Object(fields) = value { fields } else { Map::new() }
}

impl Class {
    fn allows_namespace(&self, namespace: &str) -> bool {
        self.spec.namespaces.is_empty() || names::matches_any(&self.spec.namespaces, namespace)
    }

    /// Returns the named class, or else the namespace's default, or else the control plane's last class. A control
    /// plane that has had a class never falls back to none, because it would lose its registry and its placement.
    pub fn choose<'a>(
        classes: &[&'a Self],
        resource: &ControlPlane,
        requested: Option<&String>,
        last: Option<&String>,
    ) -> Result<Option<&'a Self>, Problem> {
        let namespace = resource.metadata.namespace.as_deref().unwrap_or("default");
        let available = || classes.iter().copied().filter(|class| class.allows_namespace(namespace));
        // A default class that lists its namespaces wins over one for all namespaces.
        let default = available()
            .filter(|class| class.spec.default)
            .min_by_key(|class| (class.spec.namespaces.is_empty(), &class.name));
        let Some(name) = requested.or(default.map(|class| &class.name)).or(last) else {
            return Ok(None);
        };
        available().find(|class| class.name == *name).map(Some).ok_or_else(|| {
            let field = if resource.spec.class_name.is_some() { "spec.className: " } else { "" };
            let names = available().map(|class| class.name.as_str()).collect::<Vec<_>>().join(", ");
            let advice = if names.is_empty() {
                "ask the platform team to create it".into()
            } else {
                format!("choose from {names}")
            };
            Problem::new(Reason::ClassMissing, format!("{field}this namespace has no {CLASS_KIND} {name:?}; {advice}"))
        })
    }
}

impl PlatformSnapshot {
    /// Returns the current values of the class and the operator. `inherited` has the [`FIXED`] values that the control
    /// plane first got, and is None until its state has been saved.
    pub fn latest(
        class: Option<&Class>,
        settings: &Settings,
        resource: &ControlPlane,
        inherited: Option<&Inherited>,
    ) -> Self {
        let mut defaults = without_nulls(json!({"imageRegistry": settings.image_registry}));
        let spec = class.map(|class| class.spec.clone()).unwrap_or_default();
        merge(&mut defaults, &spec.defaults.into());
        if get(&defaults, ETCD_VERSION).is_null() {
            let own_image = resource.spec.etcd.as_ref().and_then(|store| store.managed.as_ref()?.image.as_deref());
            let image = own_image.or(get(&defaults, ETCD_IMAGE).as_str());
            let version = versions::default_etcd(&resource.spec.version, image);
            set(&mut defaults, ETCD_VERSION, version.into());
        }
        // An exempt field is locked, but keeps the user's value. That is so for etcd's version, which can't go back, and for
        // fixed fields whose lock came after the control plane had started with its own value.
        let (mut locked, mut exempt) = (spec.locked, vec![ETCD_VERSION]);
        if let Some(inherited) = inherited {
            inherited.restore_fixed_values(&mut defaults);
            exempt.extend(FIXED.iter().filter(|path| !covers(&inherited.locked, path)));
            let lifted = FIXED.into_iter().filter(|path| covers(&inherited.locked, path) && !covers(&locked, path));
            locked.extend(lifted.map(String::from).collect::<Vec<_>>());
            // A class never switches an existing control plane to `Delete`, either by a new default or by a new lock.
            if defaults[DELETION_POLICY] == "Delete" {
                if inherited.defaults.get(DELETION_POLICY) != defaults.get(DELETION_POLICY) {
                    set(&mut defaults, DELETION_POLICY, Value::Null);
                }
                exempt.extend((!covers(&inherited.locked, DELETION_POLICY)).then_some(DELETION_POLICY));
            }
        } else if resource.spec.restore_from.is_some() || resource.spec.import.is_some() {
            // Restored or imported data already has its network ranges.
            set(&mut defaults, "network", Value::Null);
            exempt.extend(FIXED.iter().filter(|path| path.starts_with("network.")));
        }
        Self {
            class: class.map(|class| class.name.clone()),
            defaults: into_map(defaults),
            exempt: exempt.into_iter().filter(|path| covers(&locked, path)).map(String::from).collect(),
            locked,
            merges_flags: true,
            helper_image: settings.helper_image.clone(),
            rendered_by: settings.release(),
        }
    }

    /// Returns the defaults and locks that limit what a later change of the class may do to the control plane.
    pub fn inherited(&self) -> Inherited {
        let (platform_defaults, mut defaults) = (json!(self.defaults), json!({}));
        FIXED
            .iter()
            .chain([&ETCD_VERSION, &DELETION_POLICY])
            .for_each(|path| set(&mut defaults, path, get(&platform_defaults, path).clone()));
        let is_locked = |path: &&str| covers(&self.locked, path) && !covers(&self.exempt, path);
        let locked = FIXED.into_iter().chain([DELETION_POLICY]).filter(is_locked).map(String::from).collect();
        Inherited { defaults: into_map(defaults), locked }
    }

    /// Returns the spec that takes effect.
    pub fn effective_spec(&self, user_spec: &Value) -> Value {
        let (effective, _) = self.merge_spec(user_spec);
        effective
    }

    /// Returns the spec that takes effect, and a note for each field of `user_spec` that a lock has replaced.
    pub fn merge_spec(&self, user_spec: &Value) -> (Value, Vec<String>) {
        let locks: Vec<String> = self.locked.iter().cloned().chain(implied_locks(&self.locked)).collect();
        let (mut user_values, mut effective) = (user_spec.clone(), json!(self.defaults));
        // The user's locked fields are dropped, so that the class's values show through.
        locks.iter().for_each(|path| set(&mut user_values, path, Value::Null));
        self.exempt.iter().for_each(|path| set(&mut user_values, path, get(user_spec, path).clone()));
        // A control plane has one kind of etcd. The class's shared etcd wins if it is locked, and else the user's choice.
        let is_bound_to_shared = covers(&locks, "etcd.shared")
            && !covers(&self.exempt, "etcd.shared")
            && effective["etcd"]["shared"].is_object();
        let other_stores = ["etcd.managed", "etcd.external"].map(String::from);
        let locks = if is_bound_to_shared { [&locks[..], &other_stores].concat() } else { locks };
        for store in &other_stores {
            match get(user_spec, store) {
                Value::Null => {}
                _ if is_bound_to_shared => set(&mut user_values, store, Value::Null),
                _ => set(&mut effective, "etcd.shared", Value::Null),
            }
        }
        // The class's settings for a managed etcd don't apply to another kind.
        let unmanaged =
            [&user_values["etcd"]["external"], &user_values["etcd"]["shared"], &effective["etcd"]["shared"]];
        if unmanaged.into_iter().any(Value::is_object) {
            set(&mut effective, "etcd.managed", Value::Null);
        }
        // Some objects make no sense half from the class and half from the user, so the user's replaces the class's.
        let replaced = REPLACED_WHOLE.iter().filter(|path| !get(&user_values, path).is_null());
        replaced.for_each(|path| set(&mut effective, path, Value::Null));
        // The class's etcd image holds the class's version, so it is dropped if the user wants another.
        if ![&Value::Null, get(&effective, ETCD_VERSION)].contains(&get(&user_values, ETCD_VERSION)) {
            set(&mut effective, ETCD_IMAGE, Value::Null);
        }
        let mut locked_flags = Vec::new();
        // This is false only in a status that release 0.1 wrote, until that control plane is updated.
        if self.merges_flags {
            locked_flags = flags::remove_locked(&self.locked, &mut user_values);
            flags::merge(&effective, &mut user_values);
        }
        merge(&mut effective, &user_values);

        let is_overruled = |path: &&String| {
            let mut merged = get(&effective, path).clone();
            let user_value = get(user_spec, path);
            merge(&mut merged, user_value);
            !user_value.is_null() && merged != *get(&effective, path)
        };
        let class = self.class.as_deref().unwrap_or_default();
        let overruled =
            locks.iter().filter(is_overruled).map(|path| format!("spec.{path}: {CLASS_KIND} {class:?} locks it"));
        let locked_flags = locked_flags.into_iter().map(|flag| format!("{flag}, and {CLASS_KIND} {class:?} locks it"));
        let overruled = overruled.chain(locked_flags).collect();
        (effective, overruled)
    }

    /// Whether the defaults have a value at this dotted path.
    pub fn sets(&self, path: &str) -> bool {
        !get(&json!(self.defaults), path).is_null()
    }

    /// Adds the class's name to the message, if the invalid field comes from the class.
    pub fn explain(&self, problem: Problem, user_spec: &Value) -> Problem {
        let is_from_class = problem.spec_field().is_some_and(|path| get(user_spec, path).is_null() && self.sets(path));
        match &self.class {
            Some(class) if is_from_class && problem.reason == Reason::InvalidSpec => {
                Problem::new(problem.reason, format!("{problem}. The field comes from {CLASS_KIND} {class:?}"))
            }
            _ => problem,
        }
    }

    /// Adopts the class's change to `deletionPolicy: Retain` without waiting for an update, because the change protects
    /// data and restarts no pod.
    pub fn adopt_retain_policy(&mut self, latest: &Self) {
        match latest.defaults.get(DELETION_POLICY) {
            Some(policy) if policy == "Delete" => {}
            Some(policy) => drop(self.defaults.insert(DELETION_POLICY.into(), policy.clone())),
            None => drop(self.defaults.remove(DELETION_POLICY)),
        }
    }

    /// Like [`Self::merge_spec`], but returns a typed resource. `user_spec` is the stored JSON, in which false differs
    /// from unset.
    pub fn apply(&self, resource: &ControlPlane, user_spec: &Value) -> Result<(ControlPlane, Vec<String>), Problem> {
        let (effective, overruled) = self.merge_spec(user_spec);
        // If a lock changed an import's settings, the import would take over a cluster and then cut off its workers.
        if let Some(first) = overruled.first()
            && resource.spec.import.is_some()
        {
            let message = format!(
                "{first}, and an import (spec.import) is refused if the class would override your value, because that \
                 could disconnect the cluster's workers. Set spec.className to a class that doesn't lock this field, \
                 or remove the field to accept the class's value"
            );
            return Err(Problem::new(Reason::InvalidSpec, message));
        }
        let spec = serde_path_to_error::deserialize(effective)
            .map_err(|error| Problem::invalid(format!("spec.{}", error.path()), error.inner()))?;
        Ok((ControlPlane { metadata: resource.metadata.clone(), spec, status: None }, overruled))
    }
}

impl Inherited {
    /// Puts the [`FIXED`] values back into `defaults`. If the default etcd is now of another minor version, the control
    /// plane keeps its own minor version, and gets the operator's default patch release of it.
    fn restore_fixed_values(&self, defaults: &mut Value) {
        let first_defaults = json!(self.defaults);
        FIXED.iter().for_each(|path| set(defaults, path, get(&first_defaults, path).clone()));
        let version = |spec: &Value| Version::parse(get(spec, ETCD_VERSION).as_str()?).ok();
        let Some(running) = version(&first_defaults) else { return };
        if version(defaults).is_none_or(|default| default.release != running.release) {
            set(defaults, ETCD_IMAGE, Value::Null);
            set(defaults, ETCD_VERSION, versions::patched_etcd(&running).tag.trim_start_matches('v').into());
        }
    }
}

/// Returns the spec that a ControlPlane runs with: its own, or the last valid one if the operator has refused that.
fn accepted_spec(object: &Value) -> &Value {
    let (status, last_valid) = (&object["status"], &object["status"]["specs"]["lastValid"]);
    let is_observed = status["observedGeneration"] == object["metadata"]["generation"];
    if is_observed && last_valid.is_object() { last_valid } else { &object["spec"] }
}

/// Returns the spec of a ControlPlane, given as JSON, with the values of the class that its status names.
pub fn effective_spec_of(object: &Value) -> Value {
    let platform = PlatformSnapshot::deserialize(&object["status"]["platform"]).unwrap_or_default();
    platform.effective_spec(accepted_spec(object))
}

/// Returns the spec for a backup. That is the user's spec with the class's [`FIXED`] values. The class's other
/// defaults are left out, because another host cluster has other classes.
pub fn portable_spec(object: &Value) -> Value {
    let mut spec = accepted_spec(object).clone();
    let effective = effective_spec_of(object);
    FIXED.iter().for_each(|path| set(&mut spec, path, get(&effective, path).clone()));
    spec
}

/// Returns `spec` with the fields that decide whether the pods can start taken from `source`.
pub fn with_pod_settings(spec: &Value, source: &Value) -> Value {
    let mut spec = spec.clone();
    let is_managed = |spec: &Value| spec["etcd"]["shared"].is_null() && spec["etcd"]["external"].is_null();
    let (has_etcd, paths) = (is_managed(&spec), POD_SETTINGS.split(' '));
    for path in paths.filter(|path| has_etcd || !path.starts_with("etcd.")) {
        set(&mut spec, path, get(source, path).clone());
    }
    spec
}
