//! `matryoshka images`: lists the images that a Kubernetes version needs, for mirroring.

use super::{ImageSources, terminal};
use crate::{
    api::version::Version,
    render::{
        images,
        versions::{self, NEWEST_KUBERNETES},
    },
};

#[derive(clap::Args)]
#[command(after_help = "With --image-registry, each line also shows the name that the image must have in your mirror.")]
pub struct Arguments {
    /// The Kubernetes version. Repeat the flag to include several, such as for an upgrade.
    #[arg(long, default_value = NEWEST_KUBERNETES.newest_patch, value_parser = version, value_delimiter = ',')]
    version: Vec<Version>,
    /// The etcd version. May be repeated. Default: the default etcd version of each Kubernetes version.
    #[arg(long, value_parser = version, value_delimiter = ',', value_name = "VERSION")]
    etcd_version: Vec<Version>,
    /// Include the flannel images, which a Cluster with the cniInstall hook needs.
    #[arg(long)]
    flannel: bool,
    #[command(flatten)]
    sources: ImageSources,
}

fn version(text: &str) -> Result<Version, &'static str> {
    Version::parse(text).map_err(|_| "give a full version, such as 1.34.3")
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    anyhow::ensure!(arguments.version.iter().all(|version| version.since(30)), "--version: must be 1.30 or later");
    let is_supported = |etcd: &Version| etcd.release >= (3, 5);
    anyhow::ensure!(arguments.etcd_version.iter().all(is_supported), "--etcd-version: must be 3.5 or later");
    let ImageSources { helper_image, image_registry } = &arguments.sources;
    let of_version = |version| {
        let etcd = arguments.etcd_version.first().map_or(versions::kubernetes(version).etcd, |etcd| &etcd.tag);
        images::of_control_plane(version, etcd, helper_image)
    };
    let etcds = arguments.etcd_version.iter().map(|version| images::etcd(&version.tag));
    let flannel = if arguments.flannel { images::FLANNEL.map(String::from).to_vec() } else { Vec::new() };
    let image_names: std::collections::BTreeSet<String> =
        arguments.version.iter().flat_map(of_version).chain(etcds).chain(flannel).collect();
    let line = |official: &String| match image_registry {
        Some(registry) => format!("{official} {}\n", images::mirrored(official, Some(registry))),
        None => format!("{official}\n"),
    };
    terminal::print_data(&image_names.iter().map(line).collect::<String>())
}
