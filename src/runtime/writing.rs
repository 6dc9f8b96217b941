//! The writes that a controller may make for one resource, inside that resource's namespace.

use std::{sync::Arc, time::Duration};

use json_patch::{AddOperation, PatchOperation, ReplaceOperation, jsonptr::PointerBuf};
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference, Secret},
    apimachinery::pkg::apis::meta::v1::{OwnerReference, Time},
    jiff::Timestamp,
};
use kube::{
    Api, Resource, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, EvictParams, Patch, PatchParams, PostParams, Preconditions},
    core::ObjectMeta,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    Cache, Lifetime, Ownership, ReconcileContext, ReconcileError, ReconcileResult, Sharers, Summary,
    context::BuiltRequest,
    report::shorten,
    sources,
    tenant::{self, Tenant},
    version,
};
use crate::{
    api::{
        names::{self, Limit},
        problem::{Problem, Reason},
    },
    render::inputs::SourceKind,
    util::{
        encoding::without_nulls,
        files::{digests, secret_files},
    },
};

/// No object has this resource version, so an apply that names it can create an object but not overwrite one.
const IF_ABSENT: &str = "1";

/// This annotation marks a child that was suspended along with its owner, and not by a user.
pub const INHERITED_SUSPENSION: &str = "matryoshka.onmetal.de/suspended-by-owner";

impl ReconcileContext {
    pub fn owns(&self, ownership: &Ownership) -> bool {
        ownership.is_owned_by(&self.owner)
    }

    /// Returns whether the object is garbage-collected with this resource.
    pub fn is_controller_of(&self, ownership: &Ownership) -> bool {
        ownership.has_controller && self.owns(ownership)
    }

    pub fn check_owned(&self, kind: &str, name: &str, ownership: Option<&Ownership>) -> Result<(), Problem> {
        let Some(ownership) = ownership.filter(|ownership| !self.owns(ownership)) else { return Ok(()) };
        let message = format!(
            "{kind} {name:?} belongs to {}; choose another name, or delete that object if nothing needs it",
            ownership.holder()
        );
        Err(Problem::new(Reason::NotOwned, message))
    }

    /// Applies `desired`. `existing` is what this reconcile read under that name. Returns None if nothing changed.
    pub async fn apply<K: Resource<DynamicType = ()> + Serialize>(
        &mut self,
        desired: &K,
        existing: Option<&Ownership>,
        lifetime: Lifetime,
    ) -> ReconcileResult<Option<DynamicObject>> {
        self.apply_as(&ApiResource::erase::<K>(&()), without_nulls(json!(desired)), existing, lifetime).await
    }

    /// Like [`Self::apply`], but also caches the Secret's digests, which saves a read. Returns the written version.
    pub async fn apply_secret(
        &mut self,
        desired: &Secret,
        existing: Option<&Ownership>,
        lifetime: Lifetime,
    ) -> ReconcileResult<Option<u64>> {
        let topic = self.subscribe("Secret", &desired.name_any());
        let revision = self.runtime.topics.revision(std::slice::from_ref(&topic), &[]);
        let written = self.apply(desired, existing, lifetime).await?;
        Ok(written.and_then(|written| {
            let version = version(&written)?;
            let files = secret_files(written.try_parse().ok()?);
            self.runtime.topics.wrote(&topic, revision, version, digests(&files));
            Some(version)
        }))
    }

    /// Like [`Self::apply_secret`], for a renewed certificate, which is written even while the resource is suspended,
    /// because an expired one would stop the pods. A suspended resource still leaves a user's edit of the Secret alone.
    pub async fn renew_secret(&mut self, desired: &Secret, existing: &Ownership) -> ReconcileResult<Option<u64>> {
        let mut stamped = without_nulls(json!(desired));
        self.owner.stamp(&mut stamped, Lifetime::Owned);
        let suspended_by = self.suspended_by.take_if(|_| !existing.was_last_applied(&stamped));
        let written = self.apply_secret(desired, Some(existing), Lifetime::Owned).await;
        self.suspended_by = self.suspended_by.or(suspended_by);
        written
    }

    /// Like [`Self::apply`], for a kind whose API version is discovered at run time.
    pub async fn apply_as(
        &mut self,
        resource: &ApiResource,
        mut object: Value,
        existing: Option<&Ownership>,
        lifetime: Lifetime,
    ) -> ReconcileResult<Option<DynamicObject>> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default().to_string();
        self.check_owned(&resource.kind, &name, existing)?;
        self.owner.stamp(&mut object, lifetime);
        if existing.is_some_and(|ownership| ownership.is_current(&object)) {
            return Ok(None);
        }
        let manager = self.owner.field_manager();
        // An object that outlives the resource, such as a CA, must never be overwritten unseen, and a create fails if
        // it exists. Every apply names a resource version, so that it fails if the object has changed since it was
        // read.
        let request = if existing.is_none() && lifetime == Lifetime::Outlives {
            let options = PostParams { field_manager: Some(manager), dry_run: false };
            self.requests(resource).create(&options, object.to_string().into())
        } else {
            let version = existing.and_then(|ownership| ownership.resource_version.as_deref());
            object["metadata"]["resourceVersion"] = version.unwrap_or(IF_ABSENT).into();
            self.requests(resource).patch(&name, &PatchParams::apply(&manager).force(), &Patch::Apply(object))
        };
        let verb = if existing.is_some() { "update" } else { "create" };
        let written = self.change(verb, &resource.kind, &name, request).await?;
        match existing {
            Some(_) => self.event("Normal", "Updated", &format!("Updated {} {name:?}", resource.kind)).await,
            None => tracing::info!("Created {} {name:?}", resource.kind),
        }
        Ok(Some(written))
    }

    /// Like [`Self::apply`], for an object in a tenant's cluster, where an owner reference wouldn't work.
    pub async fn apply_inside(
        &mut self,
        tenant: &Tenant,
        path: &str,
        mut object: Value,
        existing: Option<&Ownership>,
    ) -> ReconcileResult<Option<Value>> {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_string();
        let kind = format!("the cluster's {}", text("/kind"));
        let name = text("/metadata/name");
        self.check_owned(&kind, &name, existing)?;
        self.owner.stamp(&mut object, Lifetime::Outlives);
        if existing.is_some_and(|ownership| ownership.is_terminating || ownership.is_current(&object)) {
            return Ok(None);
        }
        self.check_not_suspended(&format!("apply {kind} {name:?}"))?;
        self.has_written = true;
        let version = existing.and_then(|ownership| ownership.resource_version.as_deref());
        object["metadata"]["resourceVersion"] = version.unwrap_or(IF_ABSENT).into();
        let written = tenant.apply_as(&self.owner.field_manager(), path, &object, true).await.map_err(|error| {
            let is_refusal = matches!(error, tenant::Error::Refused { code: ..500, .. });
            let reason = if is_refusal { Reason::Rejected } else { Reason::RequestFailed };
            let problem = Problem::new(reason, format!("couldn't apply {kind} {name:?}: {error}"));
            if error.is(409) { ReconcileError::Conflict } else { problem.into() }
        })?;
        let verb = if existing.is_some() { "Updated" } else { "Created" };
        self.event("Normal", verb, &format!("{verb} {kind} {name:?}")).await;
        Ok(Some(written))
    }

    /// Like [`Self::apply`], for a cached kind. Returns the current object.
    pub async fn ensure<K: Resource<DynamicType = ()> + Serialize, T: Summary + AsRef<Ownership>>(
        &mut self,
        cache: &Cache<T>,
        desired: &K,
        lifetime: Lifetime,
    ) -> ReconcileResult<Arc<T>> {
        let existing = self.get(cache, &desired.name_any()).await?;
        let written = self.apply(desired, existing.as_deref().map(T::as_ref), lifetime).await?;
        let kind = &cache.resource.kind;
        let missing = || Problem::new(Reason::RequestFailed, format!("couldn't apply {kind} {:?}", desired.name_any()));
        Ok(written.map(|object| cache.written(object)).or(existing).ok_or_else(missing)?)
    }

    /// Deletes an object that is no longer wanted, if it exists and this resource owns it.
    pub async fn prune<T: Summary + AsRef<Ownership>>(&mut self, cache: &Cache<T>, name: &str) -> ReconcileResult<()> {
        let Some(existing) = self.cached(cache, name) else { return Ok(()) };
        match (*existing).as_ref() {
            ownership if self.owns(ownership) && !ownership.is_terminating => {
                self.delete(cache, name, &ownership.uid, DeleteParams::default(), "it is no longer wanted").await
            }
            _ => Ok(()),
        }
    }

    /// Deletes the object with this UID, and never a newer object of the same name.
    pub async fn delete<T: Summary>(
        &mut self,
        cache: &Cache<T>,
        name: &str,
        uid: &str,
        options: DeleteParams,
        why: &str,
    ) -> ReconcileResult<()> {
        self.delete_quietly(cache, name, uid, options).await?;
        self.event("Normal", "Deleted", &format!("Deleted {} {name:?}, because {why}", cache.resource.kind)).await;
        Ok(())
    }

    /// Like [`Self::delete`], but records no Event. Use this for routine deletions.
    pub async fn delete_quietly<T: Summary>(
        &mut self,
        cache: &Cache<T>,
        name: &str,
        uid: &str,
        options: DeleteParams,
    ) -> ReconcileResult<()> {
        let options = options.preconditions(Preconditions { uid: Some(uid.into()), resource_version: None });
        let request = self.requests(&cache.resource).delete(name, &options);
        cache.written(self.change("delete", &cache.resource.kind, name, request).await?);
        Ok(())
    }

    /// Evicts the pod with this UID, unless a disruption budget forbids that.
    pub async fn evict<T: Summary>(
        &mut self,
        pods: &Cache<T>,
        name: &str,
        uid: &str,
        why: &str,
    ) -> ReconcileResult<()> {
        let same_pod = Preconditions { uid: Some(uid.into()), resource_version: None };
        let delete_options = Some(DeleteParams::default().preconditions(same_pod));
        let request = self.requests(&pods.resource).evict(name, &EvictParams { delete_options, ..Default::default() });
        // A budget refuses with the code 429, which the client would retry for minutes.
        let answer = timeout(Duration::from_secs(3), self.change::<Value>("evict", "Pod", name, request)).await;
        let refusal = format!("couldn't evict Pod {name:?}; check its PodDisruptionBudgets");
        answer.map_err(|_| Problem::new(Reason::RequestFailed, refusal))??;
        self.event("Normal", "Evicted", &format!("Evicted Pod {name:?}, because {why}")).await;
        Ok(())
    }

    /// Creates an object that is never applied again, and that stays when the resource is deleted.
    pub async fn create<K: Resource<DynamicType = ()> + Serialize>(&mut self, desired: &K) -> ReconcileResult<()> {
        self.apply(desired, None, Lifetime::Outlives).await.map(drop)
    }

    /// Changes single fields of an object that another controller creates.
    pub async fn patch<T: Summary>(&mut self, cache: &Cache<T>, name: &str, fields: Value) -> ReconcileResult<()> {
        let options = PatchParams { field_manager: Some("matryoshka".into()), ..Default::default() };
        let request = self.requests(&cache.resource).patch(name, &options, &Patch::Merge(fields));
        cache.written(self.change("patch", &cache.resource.kind, name, request).await?);
        Ok(())
    }

    /// Adds this resource to the owners of an object that another controller creates. Garbage collection then deletes
    /// the object only once this resource is gone too.
    pub async fn add_as_owner<T: Summary>(&mut self, cache: &Cache<T>, name: &str, uid: &str) -> ReconcileResult<()> {
        let owner = OwnerReference { controller: None, block_owner_deletion: None, ..self.owner.reference.clone() };
        self.patch_owners(cache, name, uid, json!(owner)).await
    }

    /// Removes the owner that has the UID `owner` from an object that another controller creates.
    pub async fn remove_owner<T: Summary>(
        &mut self,
        cache: &Cache<T>,
        name: &str,
        uid: &str,
        owner: &str,
    ) -> ReconcileResult<()> {
        self.patch_owners(cache, name, uid, json!({"$patch": "delete", "uid": owner})).await
    }

    async fn patch_owners<T: Summary>(
        &mut self,
        cache: &Cache<T>,
        name: &str,
        uid: &str,
        entry: Value,
    ) -> ReconcileResult<()> {
        let patch = Patch::Strategic(json!({"metadata": {"uid": uid, "ownerReferences": [entry]}}));
        let options = PatchParams { field_manager: Some(self.owner.field_manager()), ..Default::default() };
        let request = self.requests(&cache.resource).patch(name, &options, &patch);
        cache.written(self.change("patch", &cache.resource.kind, name, request).await?);
        Ok(())
    }

    /// Suspends or resumes a child along with this resource. This write is made even while the resource is suspended.
    pub async fn propagate_suspension<T: Summary>(&mut self, cache: &Cache<T>, name: &str) -> ReconcileResult<()> {
        let suspended_by = self.suspended_by.take();
        let annotation = suspended_by.map(|_| "true");
        let suspend = suspended_by.map(|_| true);
        let fields =
            json!({"metadata": {"annotations": {INHERITED_SUSPENSION: annotation}}, "spec": {"suspend": suspend}});
        let result = self.patch(cache, name, fields).await;
        self.suspended_by = suspended_by;
        result
    }

    /// Fails if the resource is suspended. Writes to the host cluster already check, so call this before other changes.
    pub fn check_not_suspended(&self, change: &str) -> Result<(), Problem> {
        let refusal = |field| Problem::new(Reason::Suspended, format!("{field} prevents this change: {change}"));
        self.suspended_by.map(refusal).map_or(Ok(()), Err)
    }

    /// Makes later writes belong to these sharers instead of this resource, until it is called with None.
    pub fn share_with(&mut self, sharers: Option<Sharers>) {
        self.owner.shared_by = sharers;
    }

    /// Deletes a Secret that an earlier spec named, unless it holds a root CA or has another owner.
    pub async fn prune_secret(&mut self, name: &str) -> ReconcileResult<()> {
        names::check_object_name("status.secretName", name)?;
        self.subscribe("Secret", name);
        self.prune_unwatched(&sources::resource(SourceKind::Secret), name).await
    }

    /// Deletes an object that an earlier spec asked for, unless it outlives the resource or has another owner.
    pub async fn prune_unwatched(&mut self, resource: &ApiResource, name: &str) -> ReconcileResult<()> {
        let ownership =
            self.read::<DynamicObject>(resource, name).await?.map(|object| Ownership::new(&object.metadata));
        let Some(ownership) = ownership.filter(|ownership| self.is_controller_of(ownership)) else { return Ok(()) };
        self.delete_unchanged(resource, name, &ownership).await?;
        let message = format!("Deleted {} {name:?}, which the spec no longer names", resource.kind);
        self.event("Normal", "Deleted", &message).await;
        Ok(())
    }

    /// Deletes an object whoever owns it, unless it has changed since it was read.
    pub async fn delete_unchanged(
        &mut self,
        resource: &ApiResource,
        name: &str,
        ownership: &Ownership,
    ) -> ReconcileResult<()> {
        let unchanged = Preconditions { resource_version: ownership.resource_version.clone(), uid: None };
        let request = self.requests(resource).delete(name, &DeleteParams::default().preconditions(unchanged));
        self.change::<Value>("delete", &resource.kind, name, request).await.map(drop)
    }

    /// Annotates the resource itself. Unlike the status, an annotation survives a restore of the object.
    pub async fn annotate(&mut self, key: &str, value: &str) -> ReconcileResult<()> {
        self.edit_own_metadata(json!({"annotations": {key: value}})).await
    }

    /// Adds the finalizer to the resource itself, unless the resource's `metadata` already has it.
    pub async fn add_finalizer(&mut self, metadata: &ObjectMeta, finalizer: &str) -> ReconcileResult<()> {
        let mut finalizers = metadata.finalizers.clone().unwrap_or_default();
        if finalizers.iter().any(|name| name == finalizer) {
            return Ok(());
        }
        finalizers.push(finalizer.into());
        self.edit_own_metadata(json!({"finalizers": finalizers})).await
    }

    pub async fn edit_own_metadata(&mut self, fields: Value) -> ReconcileResult<()> {
        self.edit_own(json!({"metadata": fields})).await
    }

    /// Merges `patch` into the resource itself. It is a conflict if the resource has changed since it was read.
    pub async fn edit_own(&mut self, mut patch: Value) -> ReconcileResult<()> {
        let kind = self.owner.reference.kind.clone();
        let name = self.owner.reference.name.clone();
        patch["metadata"]["resourceVersion"] = json!(self.resource_version);
        let options = PatchParams { field_manager: Some(self.owner.field_manager()), ..Default::default() };
        let request = self.requests(&self.resources.resource).patch(&name, &options, &Patch::Merge(patch));
        let written: DynamicObject = self.change("patch", &kind, &name, request).await?;
        self.resource_version = written.resource_version();
        self.resources.written(written);
        Ok(())
    }

    /// Replaces the status, or the field at `path` within it. The driver writes the whole status after a reconcile.
    pub async fn write_status(&mut self, path: &[&str], status: Value) -> ReconcileResult<()> {
        // The scale subresource refuses a null.
        let status = without_nulls(status);
        // This is a patch, because a replace that left out the metadata would take its fields from their managers.
        let version_path = PointerBuf::from_tokens(["metadata", "resourceVersion"]);
        let value = json!(self.resource_version);
        let patch = Patch::<()>::Json(json_patch::Patch(vec![
            PatchOperation::Replace(ReplaceOperation { path: version_path, value }),
            PatchOperation::Add(AddOperation {
                path: PointerBuf::from_tokens(["status"].iter().chain(path).copied()),
                value: status,
            }),
        ]));
        let owner = &self.owner.reference;
        let resource = &self.resources.resource;
        let options = PatchParams { field_manager: Some(self.owner.field_manager()), ..Default::default() };
        let request = self.requests(resource).patch_subresource("status", &owner.name, &options, &patch);
        self.has_written = true;
        self.runtime.metrics.wrote(&owner.kind, "status");
        match self.send::<DynamicObject>(request).await {
            Ok(written) => {
                self.resource_version = written.resource_version();
                self.resources.written(written);
            }
            Err(kube::Error::Api(status)) if status.code == 404 => return Err(ReconcileError::Conflict),
            Err(error) => return Err(ReconcileError::of_request("write", "the status", error)),
        }
        Ok(())
    }

    /// Logs the message and records it as an Event. A failure to record the Event doesn't fail the reconcile.
    pub async fn event(&self, severity: &str, reason: &str, message: &str) {
        tracing::info!(reason, "{message}");
        let (owner, now) = (&self.owner.reference, Some(Time(Timestamp::now())));
        let namespace = Some(self.owner.namespace.as_str()).filter(|name| !name.is_empty());
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{}-", names::fit(&owner.name, Limit::Label))),
                ..Default::default()
            },
            involved_object: ObjectReference {
                api_version: Some(owner.api_version.clone()),
                kind: Some(owner.kind.clone()),
                namespace: namespace.map(String::from),
                name: Some(owner.name.clone()),
                uid: Some(owner.uid.clone()),
                ..Default::default()
            },
            type_: Some(severity.into()),
            reason: Some(reason.into()),
            message: Some(shorten(message)),
            source: Some(EventSource { component: Some("matryoshka".into()), host: None }),
            reporting_component: Some("matryoshka".into()),
            reporting_instance: Some(self.runtime.identity.clone()),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Default::default()
        };
        self.runtime.metrics.wrote("Event", "create");
        let events = Api::namespaced(self.runtime.client.clone(), namespace.unwrap_or("default"));
        if let Err(error) = events.create(&PostParams::default(), &event).await {
            tracing::debug!(%error, "couldn't record an event");
        }
    }

    /// Sends a write to the host cluster and counts it, unless the resource is suspended.
    pub(super) async fn change<T: DeserializeOwned>(
        &mut self,
        verb: &'static str,
        kind: &str,
        name: &str,
        request: BuiltRequest,
    ) -> ReconcileResult<T> {
        let object = format!("{kind} {name:?}");
        self.check_not_suspended(&format!("{verb} {object}"))?;
        self.has_written = true;
        self.runtime.metrics.wrote(kind, verb);
        self.send(request).await.map_err(|error| ReconcileError::of_request(verb, &object, error))
    }
}
