//! The group `matryoshka.onmetal.de/v1alpha1`.

mod api_server;
mod audit;
mod backup;
mod certificate;
mod class;
mod clouds;
mod component;
mod control_plane;
mod control_plane_template;
mod controller_manager;
mod etcd;
mod expose;
mod kubeconfig;
mod login;
mod node_deployment;
mod overlay;
mod pods;
mod rotation;
mod scheduler;
mod secret;
mod sleep;
mod ssh_host;

pub use api_server::*;
pub use audit::*;
pub use backup::*;
pub use certificate::*;
pub use class::*;
pub use clouds::{CLOUDS, Cloud};
pub use component::*;
pub use control_plane::*;
pub use control_plane_template::*;
pub use controller_manager::*;
pub use etcd::*;
pub use expose::*;
pub use kubeconfig::*;
pub use login::*;
pub use node_deployment::*;
pub use overlay::*;
pub use pods::*;
pub use rotation::*;
pub use scheduler::*;
pub use secret::*;
pub use sleep::*;
pub use ssh_host::*;

use super::is_false;
