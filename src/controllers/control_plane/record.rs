//! Reads and saves a control plane's record: the ConfigMap with the settings that its data depends on, where that data
//! is, and the stage of each operation.

use std::sync::Arc;

use super::Scope;
use crate::{
    controllers::observed::Managed, lifecycle::Record, render::control_plane::Plan, runtime::ReconcileResult,
    util::files::Files,
};

/// The record as this reconcile has read it.
pub struct StoredRecord {
    pub record: Option<Record>,
    config_map: Option<Arc<Managed<Files>>>,
}

impl StoredRecord {
    pub async fn read(scope: &mut Scope<'_>, name: &str) -> ReconcileResult<Self> {
        let config_map = scope.ctx.get(&scope.caches.config_maps, name).await?;
        scope.ctx.check_owned("ConfigMap", name, config_map.as_ref().map(|config_map| &config_map.ownership))?;
        let record = config_map.as_ref().map(|stored| Record::read(name, &stored.contents)).transpose()?;
        Ok(Self { record, config_map })
    }

    pub fn exists(&self) -> bool {
        self.record.is_some()
    }

    /// Saves the plan's record with a compare-and-swap: the write fails if the ConfigMap has changed since it was read.
    pub async fn save(&self, scope: &mut Scope<'_>, plan: &Plan<'_>) -> ReconcileResult<()> {
        // A record of an earlier schema is rewritten only once the control plane is no longer suspended.
        if scope.ctx.suspended_by.is_some() && self.record.as_ref() == Some(&plan.record) {
            return Ok(());
        }
        let ownership = self.config_map.as_ref().map(|config_map| &config_map.ownership);
        let written = scope.ctx.apply(&plan.record_object(), ownership, plan.deletion_policy().into()).await?;
        if let Some(written) = written {
            scope.caches.config_maps.written(written);
        }
        Ok(())
    }
}
