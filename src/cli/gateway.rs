//! `matryoshka gateway`: runs the shared gateway, which accepts all tenants' connections on one port and forwards
//! each by its TLS server name.

use std::{pin::pin, sync::atomic::Ordering};

use anyhow::Context;
use kube::{Api, core::Duration};

use super::{
    daemon::{Endpoints, Logging, stop_requested},
    host::HostOptions,
    object_name,
};
use crate::{
    controllers::routes::Routes,
    net::{
        gateway::{Counts, Gateway},
        listener::Listener,
    },
    render::gateway,
    runtime::{Runtime, metrics::Metrics},
};

#[derive(clap::Args)]
#[command(after_help = "The gateway serves tenants in all namespaces, unless you set --namespace or --namespaces.")]
pub struct Arguments {
    /// The gateway's domain. A tenant's default hostname is <name>.<namespace>.<domain>.
    #[arg(long, value_parser = object_name)]
    domain: String,
    /// The port to listen on.
    #[arg(long, default_value_t = 8443)]
    port: u16,
    /// The namespace where the operator records which tenant owns each custom hostname. Default: the pod's or the
    /// context's namespace.
    #[arg(long, value_parser = object_name, value_name = "NAMESPACE")]
    claims_namespace: Option<String>,
    #[command(flatten)]
    scope: super::daemon::Scope,
    /// The maximum number of connections per tenant through this replica.
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..), value_name = "COUNT")]
    connections_per_tenant: u32,
    /// How long to keep accepting connections after SIGTERM, so that load balancers can remove this replica first.
    #[arg(long, default_value = "5s", value_name = "DURATION")]
    shutdown_delay: Duration,
    /// How long open connections may continue after the shutdown delay.
    #[arg(long, default_value = "20s", value_name = "DURATION")]
    drain_timeout: Duration,
    #[command(flatten)]
    endpoints: Endpoints,
    #[command(flatten)]
    logging: Logging,
}

pub async fn run(arguments: Arguments, host: HostOptions) -> anyhow::Result<()> {
    arguments.logging.start();
    let mut stop_requested = pin!(stop_requested()?);
    let connection = host.connection().await?;
    let counts = Counts::default();
    let metrics = Metrics::of_gateway(|registry| counts.register(registry));
    let is_ready = arguments.endpoints.serve(&metrics).await?;

    let namespace = arguments.claims_namespace.unwrap_or(connection.namespace());
    let client = connection.client()?;
    let runtime =
        |namespace| Runtime::new(client.clone(), namespace, metrics.clone(), String::new(), Default::default());
    let tenant_runtimes: Vec<_> = arguments.scope.watched_namespaces(host.namespace).into_iter().map(runtime).collect();
    let claims_runtime = runtime(Some(namespace.clone()));
    let leases = Api::namespaced(client.clone(), &namespace);
    let settings = gateway::Gateway { domain: arguments.domain, namespace, ..Default::default() };
    let routes = tokio::select! {
        routes = Routes::watch(settings, &tenant_runtimes, &claims_runtime, leases) => routes,
        () = &mut stop_requested => return Ok(()),
    };
    let limit = arguments.connections_per_tenant.try_into()?;
    tokio::spawn(routes.clone().prune_leases());
    let gateway = Gateway::new(Box::new(routes), limit, counts);
    tokio::spawn(gateway.clone().report_open_connections());
    let listener = Listener::on_every_interface(arguments.port).context("--port: couldn't listen; give a free port")?;
    is_ready.store(true, Ordering::Relaxed);

    let stop = async {
        stop_requested.await;
        tracing::info!("stopping");
        is_ready.store(false, Ordering::Relaxed);
        tokio::time::sleep(arguments.shutdown_delay.into()).await;
    };
    listener.serve(gateway, Gateway::handle, stop).await.drain_for(arguments.drain_timeout.into()).await;
    Ok(())
}
