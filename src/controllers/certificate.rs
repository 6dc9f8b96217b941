//! The KubeCertificate controller, which issues the certificate's Secret and renews it when it is due.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::ResourceExt;

use super::credentials::task_failed;
use crate::{
    api::matryoshka::{IssuedCertificate, KubeCertificate},
    render::certificate::{Outcome, Plan, ROOT_ANNOTATION},
    runtime::{Controller, Lifetime, Ownership, ReconcileContext, ReconcileResult, Report},
    util::files::secret_files,
};

pub struct Certificates;

impl Controller<KubeCertificate> for Certificates {
    type Details = IssuedCertificate;
    type Memory = ();

    fn is_suspended(certificate: &KubeCertificate) -> bool {
        certificate.spec.suspend
    }

    async fn reconcile(
        &self,
        certificate: &KubeCertificate,
        ctx: &mut ReconcileContext,
        report: &mut Report<IssuedCertificate>,
        (): &mut (),
    ) -> ReconcileResult<String> {
        let name = &certificate.spec.secret_name;
        let plan = Plan::new(certificate)?;
        report.ignored.clone_from(&plan.ignored);
        let existing = ctx.secret(name).await?;
        let ownership = existing.as_ref().map(|secret| Ownership::new(&secret.metadata));
        ctx.check_owned("Secret", name, ownership.as_ref())?;
        let inputs = ctx.files(plan.sources()).await?;

        let issuing = move || plan.render(&inputs, existing.map(secret_files).as_ref(), Timestamp::now());
        let Outcome { secret, issued, is_root } = tokio::task::spawn_blocking(issuing).await.map_err(task_failed)??;
        ctx.apply(&secret, ownership.as_ref(), if is_root { Lifetime::Outlives } else { Lifetime::Owned }).await?;
        if let Some(cause) = issued.cause {
            ctx.event("Normal", "Issued", &format!("Issued a certificate, because {cause}")).await;
        }
        // A root key can't be issued again. With this annotation, a missing Secret is reported as lost, not replaced.
        if is_root && certificate.annotations().get(ROOT_ANNOTATION) != Some(name) {
            ctx.annotate(ROOT_ANNOTATION, name).await?;
        }
        if let Some(earlier) = report.details.secret_name.as_ref().filter(|earlier| *earlier != name) {
            ctx.prune_secret(earlier).await?;
        }

        report.requeue_at(issued.renew_at.unwrap_or(issued.not_after));
        report.details = IssuedCertificate {
            secret_name: Some(name.clone()),
            not_after: Some(Time(issued.not_after)),
            renew_at: issued.renew_at.map(Time),
        };
        let limit = if issued.renew_at.is_none() { ", when its issuer expires" } else { "" };
        Ok(format!("Secret {name:?} is valid until {}{limit}", issued.not_after))
    }
}
