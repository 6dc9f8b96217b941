//! Validates each ControlPlaneClass, so that a mistake shows on the class even before a control plane uses it.

use kube::ResourceExt;

use crate::{
    api::matryoshka::{ClassState, ControlPlaneClass},
    render::{Settings, class::Class, control_plane::check_class},
    runtime::{Controller, ReconcileContext, ReconcileResult, Report},
};

pub struct Classes(pub Settings);

impl Controller<ControlPlaneClass> for Classes {
    type Details = ClassState;
    type Memory = ();

    fn is_suspended(_: &ControlPlaneClass) -> bool {
        false
    }

    async fn reconcile(
        &self,
        class: &ControlPlaneClass,
        _: &mut ReconcileContext,
        _: &mut Report<ClassState>,
        (): &mut (),
    ) -> ReconcileResult<String> {
        check_class(&Class { name: class.name_any(), spec: class.spec.clone() }, &self.0)?;
        Ok("The class's defaults are valid".into())
    }
}
