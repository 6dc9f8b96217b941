//! The flags that choose the host cluster, in which the control planes run as pods. They work as kubectl's do.

use std::{ffi::OsString, path::Path};

use super::{connection::Connection, object_name};
use crate::client::HostCluster;

#[derive(clap::Args)]
#[command(next_help_heading = "Host cluster")]
pub struct HostOptions {
    /// The namespace. Default: that of the kubeconfig context.
    #[arg(short, long, global = true, value_parser = object_name)]
    pub namespace: Option<String>,
    /// The kubeconfig context. Default: the current context.
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig file. Default: $KUBECONFIG, ~/.kube/config, or else the pod's service account.
    #[arg(long, global = true, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    kubeconfig: Option<OsString>,
}

impl HostOptions {
    /// As with kubectl, an empty flag counts as not set.
    pub async fn connection(&self) -> anyhow::Result<Connection> {
        let file = self.kubeconfig.as_ref().filter(|path| !path.is_empty()).map(Path::new);
        Connection::find(file, self.context.as_deref().filter(|name| !name.is_empty())).await
    }

    pub async fn host(&self) -> anyhow::Result<HostCluster> {
        let connection = self.connection().await?;
        let namespace = self.namespace.clone().unwrap_or(connection.namespace());
        Ok(HostCluster { url: connection.url(), client: connection.client()?, namespace })
    }
}
