//! `matryoshka etcdctl`: runs etcdctl in an etcd member's pod, with that member's certificate.

use std::{io::IsTerminal, process::ExitCode};

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::AttachParams};
use tokio::io::{self, AsyncWriteExt};

use super::object_name;
use crate::{
    api::{
        matryoshka::{ControlPlane, Etcd},
        names,
    },
    client::HostCluster,
    render::{
        control_plane::ChildNames,
        etcd::{SERVING_LABEL, TLS_DIRECTORY},
    },
};

#[derive(clap::Args)]
#[command(after_help = "etcdctl runs in an etcd member's pod, so file paths refer to that pod.")]
pub struct Arguments {
    /// The name of a control plane or of an Etcd.
    #[arg(value_parser = object_name)]
    name: String,
    /// The arguments for etcdctl, such as: -- endpoint status --cluster -w table
    #[arg(last = true, required = true)]
    arguments: Vec<String>,
}

pub async fn run(Arguments { name, arguments }: Arguments, host: HostCluster) -> anyhow::Result<ExitCode> {
    let pod = running_member(&host, &etcd_of(&host, &name).await?).await?;
    let tls = [("cacert", "ca.crt"), ("cert", "tls.crt"), ("key", "tls.key")];
    let tls = tls.map(|(flag, file)| format!("--{flag}={TLS_DIRECTORY}/{file}"));
    let command = ["/usr/local/bin/etcdctl".into()].into_iter().chain(tls).chain(arguments);
    let streams = AttachParams::default().container("etcd").stdin(!std::io::stdin().is_terminal());
    let process = host.api::<Pod>().exec(&pod, command, &streams).await;
    let mut process = process.with_context(|| format!("couldn't exec into pod {pod}"))?;

    if let Some(mut input) = process.stdin() {
        tokio::spawn(async move { io::copy(&mut io::stdin(), &mut input).await.and(input.shutdown().await) });
    }
    let streams = process.stdout().zip(process.stderr()).zip(process.take_status());
    let ((mut output, mut errors), status) = streams.context("the host cluster opened no exec streams")?;
    let (mut stdout, mut stderr) = (io::stdout(), io::stderr());
    match tokio::try_join!(io::copy(&mut output, &mut stdout), io::copy(&mut errors, &mut stderr)) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(ExitCode::SUCCESS),
        copied => copied?,
    };
    let status = status.await.with_context(|| format!("the connection to pod {pod} broke before etcdctl finished"))?;
    let mut causes = status.details.iter().flat_map(|details| &details.causes).flatten();
    match causes.find(|cause| cause.reason.as_deref() == Some("ExitCode")) {
        Some(cause) => Ok(super::exit_code(cause.message.as_ref().and_then(|code| code.parse().ok()))),
        None if status.status.as_deref() == Some("Success") => Ok(ExitCode::SUCCESS),
        None => bail!("couldn't run etcdctl in pod {pod}: {}", status.message.unwrap_or_default()),
    }
}

async fn etcd_of(host: &HostCluster, name: &str) -> anyhow::Result<String> {
    match host.untyped::<ControlPlane>().get_opt(name).await? {
        Some(control_plane) if control_plane.data["spec"]["etcd"]["external"].is_object() => {
            bail!("{name} uses an external etcd, which the operator doesn't manage; run etcdctl against it directly")
        }
        Some(_) if host.record(name).await.is_ok_and(|record| record.datastore.shared().is_some()) => {
            bail!(
                "{name} uses a shared etcd. If you own that Etcd, run this command with the Etcd's name and namespace. \
                 The key prefix of {name} is in its status.sharedKeys"
            )
        }
        Some(_) => Ok(ChildNames::of(name).etcd),
        None if host.untyped::<Etcd>().get_opt(name).await?.is_some() => Ok(name.into()),
        None => Err(host.not_found_error(name).await),
    }
}

/// Returns the pod of a running voting member. It need not be ready, because etcdctl must work on an unhealthy etcd.
async fn running_member(host: &HostCluster, etcd: &str) -> anyhow::Result<String> {
    let is_running_voter = |pod: &Pod| {
        let mut containers = pod.status.iter().flat_map(|status| &status.container_statuses).flatten();
        pod.labels().get(SERVING_LABEL).is_some_and(|value| value == "true")
            && containers.any(|container| {
                container.name == "etcd" && container.state.as_ref().is_some_and(|state| state.running.is_some())
            })
    };
    let pod = host.pods(&names::app_label("Etcd", etcd)).await?.into_iter().find(is_running_voter);
    pod.map(|pod| pod.name_any()).with_context(|| {
        format!("no member of {etcd} is running; see: kubectl describe etcd {etcd} -n {}", host.namespace)
    })
}
