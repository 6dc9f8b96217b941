//! All that a controller may read and write, for one resource, inside that resource's namespace.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::{
    api::core::v1::{ConfigMap, Event, EventSource, ObjectReference, Secret},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api, Resource, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams, Preconditions},
    core::{ObjectMeta, Request},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    Cache, Claim, Halt, Lifetime, Runtime, Summary,
    driver::Stored,
    ownership::Owner,
    report::shorten,
    sources,
    topics::{Subscriptions, Topic},
};
use crate::{
    api::problem::{Problem, Reason},
    render::{
        inputs::{self, Files, Inputs, Source, SourceKind},
        names::{self, Limit},
    },
};

/// No object has this version, so a write that names it can create but not overwrite.
const IF_ABSENT: &str = "1";

pub struct Pass {
    pub(super) runtime: Arc<Runtime>,
    /// The cache of the resource's own kind.
    pub(super) resources: Arc<Cache<Stored>>,
    pub(super) owner: Owner,
    pub(super) resource_version: Option<String>,
    pub(super) is_suspended: bool,
    pub(super) subscriptions: Subscriptions,
    pub(super) has_written: bool,
}

/// Reading. Whatever a pass reads, present or not, brings another pass when it changes.
impl Pass {
    /// From the cache, or else live: an object that isn't ours may lack the cache's label.
    pub async fn get<T: Summary>(&mut self, cache: &Cache<T>, name: &str) -> Result<Option<Arc<T>>, Halt> {
        self.subscribe(&cache.resource.kind, name);
        match cache.get(&(self.owner.namespace.clone(), name.into())) {
            None => Ok(self.read(&cache.resource, name).await?.map(|object| Arc::new(T::new(object)))),
            cached => Ok(cached),
        }
    }

    pub fn group<T: Summary>(&mut self, cache: &Cache<T>, group: &str) -> Vec<Arc<T>> {
        self.subscribe(&cache.resource.kind, group);
        cache.group(&self.owner.namespace, group)
    }

    /// Always live, so that key material is neither stale nor kept in memory.
    pub async fn secret(&mut self, name: &str) -> Result<Option<Secret>, Halt> {
        self.subscribe("Secret", name);
        self.read(&sources::resource(SourceKind::Secret), name).await
    }

    pub async fn files(&mut self, sources: BTreeSet<Source>) -> Result<Inputs<Vec<u8>>, Halt> {
        let mut found = Inputs(Default::default());
        for source in sources {
            self.subscribe(&sources::resource(source.kind).kind, source.name());
            found.0.extend(self.read_files(&source).await?.map(|files| (source, files)));
        }
        Ok(found)
    }

    pub async fn digests(&mut self, sources: BTreeSet<Source>) -> Result<Inputs<[u8; 32]>, Halt> {
        let mut found = Inputs(Default::default());
        for source in sources {
            let topic = self.subscribe(&sources::resource(source.kind).kind, source.name());
            let read = async { Ok::<_, Halt>(self.read_files(&source).await?.as_ref().map(inputs::digests)) };
            found.0.extend(self.runtime.topics.digests(&topic, read).await?.map(|digests| (source, digests)));
        }
        Ok(found)
    }

    /// The newest warning about an object. Events aren't watched.
    pub async fn last_warning(&self, uid: &str) -> Result<Option<String>, Halt> {
        let events = Api::<Event>::namespaced(self.runtime.client.clone(), &self.owner.namespace);
        let warnings = ListParams::default().fields(&format!("type=Warning,involvedObject.uid={uid}")).limit(50);
        let warnings = events.list(&warnings).await.map_err(|error| Halt::of_request("list", "events", error))?;
        Ok(warnings.into_iter().max_by_key(|event| event.last_timestamp.clone()).and_then(|event| event.message))
    }

    pub(super) fn subscribe(&mut self, kind: &str, name: &str) -> Topic {
        let topic = Topic::new(kind, &self.owner.namespace, name);
        self.subscriptions.add(topic.clone());
        topic
    }

    async fn read_files(&self, source: &Source) -> Result<Option<Files>, Halt> {
        let (resource, name) = (sources::resource(source.kind), source.name());
        Ok(match source.kind {
            SourceKind::Secret => self.read::<Secret>(&resource, name).await?.map(inputs::secret_files),
            SourceKind::ConfigMap => self.read::<ConfigMap>(&resource, name).await?.map(inputs::config_map_files),
        })
    }

    async fn read<T: DeserializeOwned>(&self, resource: &ApiResource, name: &str) -> Result<Option<T>, Halt> {
        let request = self.requests(resource).get(name, &Default::default());
        match self.send(request).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            answer => answer.map_err(|error| Halt::of_request("read", &format!("{} {name:?}", resource.kind), error)),
        }
    }

    fn requests(&self, resource: &ApiResource) -> Request {
        Request::new(DynamicObject::url_path(resource, Some(&self.owner.namespace)))
    }

    async fn send<T: DeserializeOwned>(&self, request: Built) -> Result<T, kube::Error> {
        self.runtime.client.request(request.map_err(kube::Error::BuildRequest)?).await
    }
}

type Built = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

/// Writing.
impl Pass {
    pub fn owns(&self, claim: &Claim) -> bool {
        claim.is_held_by(&self.owner)
    }

    pub fn check_owned(&self, kind: &str, name: &str, claim: Option<&Claim>) -> Result<(), Problem> {
        let Some(claim) = claim.filter(|claim| !self.owns(claim)) else { return Ok(()) };
        let message = format!("{kind} {name:?} belongs to {}; choose another name, or delete it", claim.holder());
        Err(Problem::new(Reason::NotOwned, message))
    }

    /// Makes `desired` so, given what this pass read under its name. None if it already was.
    pub async fn apply<K: Resource<DynamicType = ()> + Serialize>(
        &mut self,
        desired: &K,
        existing: Option<&Claim>,
        lifetime: Lifetime,
    ) -> Result<Option<DynamicObject>, Halt> {
        let (resource, name) = (ApiResource::erase::<K>(&()), desired.name_any());
        self.check_owned(&resource.kind, &name, existing)?;
        let mut object = json!(desired);
        self.owner.stamp(&mut object, lifetime);
        if existing.is_some_and(|claim| claim.is_current(&object)) {
            return Ok(None);
        }
        let manager = self.owner.field_manager();
        let request = if existing.is_none() && lifetime == Lifetime::Outlives {
            let options = PostParams { field_manager: Some(manager), dry_run: false };
            self.requests(&resource).create(&options, object.to_string().into())
        } else {
            let version = existing.and_then(|claim| claim.resource_version.as_deref());
            object["metadata"]["resourceVersion"] = version.unwrap_or(IF_ABSENT).into();
            self.requests(&resource).patch(&name, &PatchParams::apply(&manager).force(), &Patch::Apply(object))
        };
        let (verb, done) = if existing.is_some() { ("update", "Updated") } else { ("create", "Created") };
        let written = self.change(verb, &resource.kind, &name, request).await?;
        self.event("Normal", done, &format!("{done} {} {name:?}", resource.kind)).await;
        Ok(Some(written))
    }

    /// Deletes a Secret that an earlier spec named, unless it is a root or no longer ours.
    pub async fn prune_secret(&mut self, name: &str) -> Result<(), Halt> {
        names::check_object_name("status.secretName", name)?;
        let claim = self.secret(name).await?.map(|secret| Claim::new(&secret.metadata));
        let Some(claim) = claim.filter(|claim| claim.is_collected && self.owns(claim)) else { return Ok(()) };
        let unchanged = Preconditions { resource_version: claim.resource_version, uid: None };
        let request = self.requests(&sources::resource(SourceKind::Secret));
        let request = request.delete(name, &DeleteParams::default().preconditions(unchanged));
        self.change::<Value>("delete", "Secret", name, request).await?;
        self.event("Normal", "Deleted", &format!("Deleted Secret {name:?}, which the spec no longer names")).await;
        Ok(())
    }

    /// Records a fact on the resource itself, where a restore that drops the status keeps it.
    pub async fn annotate(&mut self, key: &str, value: &str) -> Result<(), Halt> {
        let (kind, name) = (self.owner.reference.kind.clone(), self.owner.reference.name.clone());
        let patch = json!({"metadata": {"resourceVersion": self.resource_version, "annotations": {key: value}}});
        let options = PatchParams { field_manager: Some(self.owner.field_manager()), ..Default::default() };
        let request = self.requests(&self.resources.resource).patch(&name, &options, &Patch::Merge(patch));
        let written: DynamicObject = self.change("annotate", &kind, &name, request).await?;
        self.resource_version = written.resource_version();
        self.resources.written(written);
        Ok(())
    }

    pub(super) async fn write_status(&mut self, mut status: Value) -> Result<(), Halt> {
        // The scale subresource refuses a null.
        if let Some(fields) = status.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        let (owner, resource) = (&self.owner.reference, &self.resources.resource);
        let metadata = json!({"name": owner.name, "resourceVersion": self.resource_version});
        let object =
            json!({"apiVersion": owner.api_version, "kind": owner.kind, "metadata": metadata, "status": status});
        let options = PostParams { field_manager: Some(self.owner.field_manager()), dry_run: false };
        let request =
            self.requests(resource).replace_subresource("status", &owner.name, &options, object.to_string().into());
        self.has_written = true;
        self.runtime.metrics.wrote(&owner.kind, "status");
        match self.send(request).await {
            Ok(written) => drop(self.resources.written(written)),
            Err(kube::Error::Api(status)) if status.code == 404 => return Err(Halt::Outdated),
            Err(error) => return Err(Halt::of_request("write", "the status", error)),
        }
        Ok(())
    }

    /// Logs the message and records it as an Event. Losing an Event fails no pass.
    pub async fn event(&self, severity: &str, reason: &str, message: &str) {
        tracing::info!(reason, "{message}");
        let (owner, now) = (&self.owner.reference, Some(Time(Timestamp::now())));
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{}-", names::fit(&owner.name, Limit::Label))),
                ..Default::default()
            },
            involved_object: ObjectReference {
                api_version: Some(owner.api_version.clone()),
                kind: Some(owner.kind.clone()),
                namespace: Some(self.owner.namespace.clone()),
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
        let events = Api::namespaced(self.runtime.client.clone(), &self.owner.namespace);
        if let Err(error) = events.create(&PostParams::default(), &event).await {
            tracing::debug!(%error, "couldn't record an event");
        }
    }

    async fn change<T: DeserializeOwned>(
        &mut self,
        verb: &'static str,
        kind: &str,
        name: &str,
        request: Built,
    ) -> Result<T, Halt> {
        let object = format!("{kind} {name:?}");
        if self.is_suspended {
            let message = format!("spec.suspend keeps us from doing this: {verb} {object}");
            return Err(Problem::new(Reason::Suspended, message).into());
        }
        self.has_written = true;
        self.runtime.metrics.wrote(kind, verb);
        self.send(request).await.map_err(|error| Halt::of_request(verb, &object, error))
    }
}
