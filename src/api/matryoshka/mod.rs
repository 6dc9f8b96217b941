//! The group `matryoshka.onmetal.de/v1alpha1`.

mod api_server;
mod certificate;
mod component;
mod control_plane;
mod controller_manager;
mod etcd;
mod expose;
mod kubeconfig;
mod overlay;
mod scheduler;
mod secret;

pub use api_server::*;
pub use certificate::*;
pub use component::*;
pub use control_plane::*;
pub use controller_manager::*;
pub use etcd::*;
pub use expose::*;
pub use kubeconfig::*;
pub use overlay::*;
pub use scheduler::*;
pub use secret::*;

use super::is_false;
