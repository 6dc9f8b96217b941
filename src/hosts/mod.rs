//! Linux hosts: SSH access, the steps that turn a host into a node, and bootstrap data for a first boot.

mod allowed_ranges;
pub mod first_boot;
mod labels_and_taints;
mod login;
mod script;
mod settings;
mod ssh;
#[cfg(test)]
mod step_tests;
pub mod steps;
#[cfg(test)]
mod tests;

pub use allowed_ranges::AllowedRanges;
pub use labels_and_taints::LabelsAndTaints;
pub use login::{Address, Login};
pub use script::Script;
use serde_json::Value;
pub use settings::{CountOrPercent, Settings};
pub use ssh::{ScriptOutcome, Session};

use crate::{api::problem::Problem, util::encoding::without_nulls};

/// Quotes any text as one POSIX shell word. A word can't contain a NUL, so [`check_no_nul`] refuses such specs first.
fn quote(text: &str) -> String {
    shlex::Quoter::new().allow_nul(true).quote(text).unwrap_or_default().into()
}

/// Quotes text as one word in a systemd unit. For `ExecStart` and similar settings, the caller must also double `$`.
fn quote_for_systemd(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '%' => "%%".into(),
        _ if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        _ => c.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

fn to_toml(value: &Value) -> String {
    toml::to_string(&without_nulls(value.clone())).expect("a JSON object without nulls is TOML")
}

/// Refuses a spec that contains a NUL in any string or key, and names the field.
fn check_no_nul(field: &str, value: &Value) -> Result<(), Problem> {
    use Value::{Array, Object, String as Text};
    match value {
        Text(text) if text.contains('\0') => Err(Problem::invalid(field, "must not contain a NUL character")),
        Array(items) => {
            items.iter().enumerate().try_for_each(|(index, item)| check_no_nul(&format!("{field}[{index}]"), item))
        }
        Object(fields) => fields.iter().try_for_each(|(name, inner)| {
            check_no_nul(field, &name.as_str().into())?;
            check_no_nul(&format!("{field}.{name}"), inner)
        }),
        _ => Ok(()),
    }
}

/// Whether a registry name or mirror endpoint is safe to use as part of a file path on the host.
fn is_registry_path(text: &str) -> bool {
    let is_part = |part: &str| !part.is_empty() && !part.starts_with('.');
    text.split('/').all(is_part) && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/[]".contains(c))
}
