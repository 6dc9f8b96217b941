//! The template language in `clouds.yaml`, which describes what machine-controller gets for each cloud.
//!
//! `$(a.b)` alone is that value from the context, and within text it is interpolated. `OS` in a path stands for the
//! operating system. An absent or empty value is left out, along with any text that contains it. Only `clouds.yaml` is
//! evaluated, never a user's value. The operators are:
//!
//! - `$first`: the first item of a list that is present and not 0.
//! - `$join`: merges maps, where the last wins, or combines lists, sorted and without duplicates.
//! - `$if`: `then` if the operand is present and neither false nor 0, or else `else`. With `is`, the operand must
//!   equal that value, and with `holds`, it must contain that text.
//! - `$each`: evaluates `then` for each element of a list, which is available as `item`.
//! - `$before`: the part of a text before the first `separator`.
//! - `$text`: a number as text.
//! - `$refuse`: rejects the spec with this message.

use std::{cell::RefCell, collections::BTreeSet};

use serde_json::{Map, Value};

use crate::api::problem::{Problem, Reason};

pub struct Context {
    values: Value,
    /// Every path that was looked up.
    read: RefCell<BTreeSet<String>>,
}

pub fn is_empty(value: &Value) -> bool {
    value.is_null()
        || value == ""
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty)
}

pub fn is_true(value: &Value) -> bool {
    !is_empty(value) && *value != false && *value != 0
}

impl Context {
    pub fn new(values: Value) -> Self {
        Self { values, read: RefCell::default() }
    }

    /// Returns the fields of `object` that are set, but that no template has read.
    pub fn unread(&self, object: &str) -> Vec<&String> {
        let read = self.read.borrow();
        let is_read = |name: &str| read.iter().any(|path| path.split('.').take(2).eq([object, name]));
        let fields = self.values[object].as_object().into_iter().flatten();
        fields.filter(|(name, value)| is_true(value) && !is_read(name)).map(|(name, _)| name).collect()
    }

    pub fn evaluate(&self, template: &Value) -> Result<Value, Problem> {
        self.evaluate_with(template, &Value::Null)
    }

    fn evaluate_with(&self, template: &Value, item: &Value) -> Result<Value, Problem> {
        let evaluate_all = |templates: &Vec<Value>| {
            let values: Result<Vec<_>, _> =
                templates.iter().map(|template| self.evaluate_with(template, item)).collect();
            values.map(|values| values.into_iter().filter(|value| !value.is_null()))
        };
        let result = match template {
            Value::String(text) => return Ok(self.interpolate(text, item).unwrap_or_default()),
            Value::Array(templates) => evaluate_all(templates)?.collect(),
            Value::Object(fields) => match fields.iter().find(|(name, _)| name.starts_with('$')) {
                Some((name, Value::Array(choices))) if name == "$first" => {
                    let mut values = choices.iter().map(|choice| self.evaluate_with(choice, item));
                    values
                        .find(|value| !value.as_ref().is_ok_and(|value| value.is_null() || *value == 0))
                        .unwrap_or(Ok(().into()))?
                }
                Some((name, Value::Array(parts))) if name == "$join" => join(evaluate_all(parts)?),
                Some((name, operand)) => {
                    self.apply_operator(name, self.evaluate_with(operand, item)?, template, item)?
                }
                None => {
                    let mut object = Map::new();
                    for (name, field) in fields {
                        if let (Some(Value::String(name)), value) =
                            (self.interpolate(name, item), self.evaluate_with(field, item)?)
                        {
                            object.extend((!value.is_null()).then_some((name, value)));
                        }
                    }
                    object.into()
                }
            },
            literal => literal.clone(),
        };
        Ok(if is_empty(&result) { Value::Null } else { result })
    }

    fn apply_operator(&self, name: &str, operand: Value, template: &Value, item: &Value) -> Result<Value, Problem> {
        match name {
            "$if" => {
                let holds = match (template.get("is"), template["holds"].as_str()) {
                    (Some(wanted), _) => operand == *wanted,
                    (_, Some(part)) => operand.as_str().is_some_and(|text| text.contains(part)),
                    _ => is_true(&operand),
                };
                self.evaluate_with(&template[if holds { "then" } else { "else" }], item)
            }
            "$each" => {
                let values =
                    operand.as_array().into_iter().flatten().map(|item| self.evaluate_with(&template["then"], item));
                values.filter(|value| !value.as_ref().is_ok_and(Value::is_null)).collect()
            }
            "$before" => {
                let separator = template["separator"].as_str().unwrap_or_default();
                Ok(operand.as_str().and_then(|text| text.split(separator).next()).into())
            }
            "$text" => Ok(operand.as_i64().map(|number| number.to_string()).into()),
            _ => Err(Problem::new(Reason::InvalidSpec, operand.as_str().unwrap_or(name))),
        }
    }

    fn interpolate(&self, text: &str, item: &Value) -> Option<Value> {
        let mut parts = text.split("$(");
        let mut interpolated = parts.next()?.to_string();
        for part in parts {
            let (path, after) = part.split_once(')')?;
            let value = self.look_up(path, item)?;
            // If the text is only `$(path)`, the value keeps its type.
            if path.len() + 3 == text.len() {
                return Some(value.clone());
            }
            interpolated = format!("{interpolated}{}{after}", value.as_str()?);
        }
        Some(interpolated.into())
    }

    fn look_up<'a>(&'a self, path: &str, item: &'a Value) -> Option<&'a Value> {
        self.read.borrow_mut().insert(path.into());
        let steps =
            path.split('.').map(|step| if step == "OS" { self.values["os"].as_str().unwrap_or(step) } else { step });
        let pointer: String = steps.map(|step| format!("/{step}")).collect();
        let value = pointer.strip_prefix("/item").map_or(self.values.pointer(&pointer), |rest| item.pointer(rest));
        value.filter(|value| !is_empty(value))
    }
}

fn join(parts: impl Iterator<Item = Value>) -> Value {
    let (mut fields, mut texts) = (Map::new(), BTreeSet::new());
    for part in parts {
        texts.extend(part.as_array().into_iter().flatten().filter_map(Value::as_str).map(String::from));
        fields.extend(part.as_object().cloned().unwrap_or_default());
    }
    if fields.is_empty() { texts.into_iter().collect() } else { fields.into() }
}
