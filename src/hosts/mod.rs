//! Linux hosts: logging in to them, the steps that make them nodes, and data for their first boot.

pub mod first_boot;
mod login;
mod marks;
mod reach;
mod script;
mod settings;
mod ssh;
#[cfg(test)]
mod step_tests;
pub mod steps;
#[cfg(test)]
mod tests;

pub use login::{Address, Login};
pub use marks::Marks;
pub use reach::Reach;
pub use script::Script;
use serde_json::Value;
pub use settings::{Allowance, Settings};
pub use ssh::{Ending, Session};

use crate::{api::problem::Problem, util::encoding::without_nulls};

/// One word for a POSIX shell, whatever it holds. No word can hold a NUL, so specs with one are refused first.
fn quote(text: &str) -> String {
    shlex::Quoter::new().allow_nul(true).quote(text).unwrap_or_default().into()
}

/// One word in a systemd unit. Only `ExecStart` and its like expand variables, so there `$` must be doubled too.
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

/// Refuses a spec with a NUL in any text, by the field's name.
fn check_text(field: &str, value: &Value) -> Result<(), Problem> {
    use Value::{Array, Object, String as Text};
    match value {
        Text(text) if text.contains('\0') => Err(Problem::invalid(field, "can't hold a NUL")),
        Array(items) => {
            items.iter().enumerate().try_for_each(|(index, item)| check_text(&format!("{field}[{index}]"), item))
        }
        Object(fields) => fields.iter().try_for_each(|(name, inner)| {
            check_text(field, &name.as_str().into())?;
            check_text(&format!("{field}.{name}"), inner)
        }),
        _ => Ok(()),
    }
}

/// A mirror's endpoint and a registry's name become part of a path on the host.
fn is_registry_path(text: &str) -> bool {
    let is_part = |part: &str| !part.is_empty() && !part.starts_with('.');
    text.split('/').all(is_part) && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/[]".contains(c))
}
