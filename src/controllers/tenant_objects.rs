//! Applies the operator's objects inside a tenant's cluster, without overwriting fields that the tenant has changed.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::{
    render::control_plane::{TenantObject, admin_binding},
    runtime::{
        HASH_ANNOTATION, ReconcileContext, applied_hash,
        tenant::{Error, Tenant},
    },
    util::hash::sha256,
};

/// The tenant's cluster isn't watched, so a deleted object is recreated only after this long.
const REPAIR_PERIOD: Duration = Duration::from_secs(600);

/// The hash of the objects that were last applied without an error, and when that was.
#[derive(Default)]
pub struct Applied {
    last_success: Option<([u8; 32], Instant)>,
    /// Reset this when the admin's request is refused, because somebody may have deleted the binding.
    pub is_admin_bound: bool,
}

/// Gives the admin its permissions. Call this before `ensure`, because the published kubeconfig is useless until then.
pub async fn bind_admin(tenant: &Tenant, ctx: &ReconcileContext, applied: &mut Applied) {
    if !applied.is_admin_bound && ctx.check_not_suspended("").is_ok() {
        applied.is_admin_bound = ensure_object(tenant, admin_binding()).await.is_ok();
    }
}

/// Applies the objects, unless they were applied recently or the control plane is suspended. An object that the API
/// server refuses doesn't stop the others, and the first refusal is returned at the end.
pub async fn ensure(
    tenant: &Tenant,
    objects: Vec<TenantObject>,
    ctx: &ReconcileContext,
    applied: &mut Applied,
) -> Result<(), Error> {
    let wanted_hash = sha256(format!("{objects:?}").as_bytes());
    let is_recent =
        applied.last_success.is_some_and(|(hash, time)| hash == wanted_hash && time.elapsed() < REPAIR_PERIOD);
    if is_recent || ctx.check_not_suspended("").is_err() {
        return Ok(());
    }
    let mut first_refusal = None;
    for item in objects {
        let name = format!("{} {}", item.object["kind"].as_str().unwrap_or_default(), item.object["metadata"]["name"]);
        match ensure_object(tenant, item).await {
            Err(error @ Error::Refused { .. }) => {
                first_refusal.get_or_insert(Error::NoAnswer(format!("{name}: {error}")));
            }
            other => other?,
        }
    }
    applied.last_success = first_refusal.is_none().then(|| (wanted_hash, Instant::now()));
    first_refusal.map_or(Ok(()), Err)
}

/// Applies an object by force, unless the tenant may edit it. An editable object is applied only when the operator's
/// version of it changes. With `keeps_template`, it is created if missing but never updated.
async fn ensure_object(
    tenant: &Tenant,
    TenantObject { mut object, is_editable, is_wanted, keeps_template }: TenantObject,
) -> Result<(), Error> {
    let path = path(&object);
    if !is_editable {
        return tenant.apply(&path, &object, true).await;
    }
    let hash = applied_hash(&object);
    let existing = tenant.get(&path).await?;
    match existing.as_ref().map(|existing| &existing["metadata"]["annotations"][HASH_ANNOTATION]) {
        // The object has no hash, so the tenant created it.
        Some(Value::Null) => return Ok(()),
        Some(_) if !is_wanted => return tenant.delete(&path).await,
        Some(applied) if *applied == hash || keeps_template => return Ok(()),
        None if !is_wanted => return Ok(()),
        _ => object["metadata"]["annotations"][HASH_ANNOTATION] = hash,
    }
    match tenant.apply(&path, &object, false).await {
        // The tenant has changed these fields, so the object is applied again without them.
        Err(Error::Refused { code: 409, status }) => {
            let conflicts = status["details"]["causes"].as_array().into_iter().flatten();
            conflicts.filter_map(|cause| cause["field"].as_str()).for_each(|field| remove_field(&mut object, field));
            tenant.apply(&path, &object, false).await
        }
        other => other,
    }
}

fn path(object: &Value) -> String {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
    let version = text("/apiVersion").unwrap_or_default();
    let kind = text("/kind").unwrap_or_default().to_lowercase();
    let root = if version == "v1" { "api" } else { "apis" };
    let scope = text("/metadata/namespace").map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    format!("/{root}/{version}{scope}/{}s/{}", kind.trim_end_matches('s'), text("/metadata/name").unwrap_or_default())
}

/// Removes the field that a conflict names, such as `.spec.containers[name="a"].image` or `.data.a.conf`.
fn remove_field(value: &mut Value, field: &str) {
    match value {
        Value::Object(fields) => {
            let rest_after = |name: &String| field.strip_prefix('.')?.strip_prefix(name.as_str());
            let names = fields
                .keys()
                .filter(|name| rest_after(name).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '['])));
            let Some(name) = names.max_by_key(|name| name.len()).cloned() else { return };
            match rest_after(&name).unwrap_or_default() {
                "" => drop(fields.remove(&name)),
                rest => remove_field(&mut fields[&name], rest),
            }
        }
        Value::Array(items) => {
            let Some((keys, rest)) = field.strip_prefix('[').and_then(|field| field.split_once(']')) else { return };
            let keys = || keys.split(',').filter_map(|key| key.split_once('='));
            let has_keys = |item: &Value| {
                keys().all(|(name, text)| serde_json::from_str::<Value>(text).is_ok_and(|key| item[name] == key))
            };
            items.iter_mut().filter(|item| has_keys(item)).for_each(|item| remove_field(item, rest));
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    #[test]
    fn only_the_field_in_conflict_is_removed() {
        let mut object = yaml(
            "{data: {a: 1, a.conf: 2}, ports: [{port: 53, protocol: UDP, name: u}, {port: 53, protocol: TCP, name: t}]}",
        );
        for field in [".data.a.conf", r#".ports[port=53,protocol="TCP"].name"#, ".absent", ".ports[", ""] {
            remove_field(&mut object, field);
        }
        assert_eq!(
            object,
            yaml::<Value>("{data: {a: 1}, ports: [{port: 53, protocol: UDP, name: u}, {port: 53, protocol: TCP}]}")
        );
    }
}
