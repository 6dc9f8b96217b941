//! `matryoshka convert`: converts other projects' resources to matryoshka's.

mod kamaji;
mod kamaji_defaults;
mod kamaji_fields;
mod kubermatic;

use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde_json::Value;

use super::{Output, documents, object_name};

#[derive(clap::Args)]
#[command(after_help = "\
Kamaji: pass each TenantControlPlane with its status, its DataStore and its namespace's Secrets. To export them:
  kubectl get tenantcontrolplanes,datastores,secrets -n NAMESPACE -o yaml
The output is a ControlPlane named NAME-hosted that imports the tenant, and two Secrets with its keys.

Kubermatic: pass a node deployment in the format of Kubermatic's API, or a list of them. Kubermatic stores some \
settings elsewhere, so add spec.datacenter, spec.credentialsSecret and spec.sshPublicKeys to the result.

Fields that aren't converted, or that behave differently here, are reported on standard error.")]
pub struct Arguments {
    /// A JSON or YAML file, a directory of them, or - for standard input. May be repeated.
    #[arg(short, long = "filename", required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// For Kubermatic: the ControlPlane or Cluster that the workers join. Default: the input's label system/cluster.
    #[arg(long, value_parser = object_name, value_name = "NAME")]
    cluster_name: Option<String>,
    #[command(flatten)]
    output: Output,
}

fn is_kamaji_object(value: &Value) -> bool {
    value["apiVersion"].as_str().is_some_and(|text| text.starts_with("kamaji.clastix.io/"))
        || value["items"].as_array().is_some_and(|items| items.iter().any(is_kamaji_object))
}

pub fn run(arguments: &Arguments, namespace: Option<&str>) -> anyhow::Result<()> {
    let files =
        arguments.files.iter().map(|path| documents::read_values(path)).collect::<anyhow::Result<Vec<_>>>()?.concat();
    if !files.iter().flat_map(|(_, values)| values).any(is_kamaji_object) {
        return arguments.output.print(&kubermatic::convert_all(files, arguments.cluster_name.as_deref(), namespace)?);
    }
    ensure!(arguments.cluster_name.is_none(), "--cluster-name only applies to Kubermatic input; remove it");
    let mut objects = Vec::new();
    for (file, values) in files {
        objects.extend(documents::objects(&file, values).context(file)?);
    }
    arguments.output.print(&kamaji::convert_all(&objects, namespace)?)
}
