//! Checks an object against its schema, as the API server would with strict field validation.
//! The CRDs' CEL rules are not evaluated, because the planning code makes the same checks.

use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::api::problem::Problem;

/// Returns the schema of a custom resource's `spec`.
pub fn of_spec<K: CustomResourceExt>() -> Value {
    json!(K::crd().spec.versions[0].schema)["openAPIV3Schema"]["properties"]["spec"].take()
}

/// Validates `value`, and removes its nulls, which the API server treats as unset.
pub fn check(value: &mut Value, schema: &Value, path: &str) -> Result<(), Problem> {
    check_type(value, schema)
        .and_then(|()| check_bounds(value, schema))
        .map_err(|message| Problem::invalid(path, message))?;
    match value {
        Value::Array(items) => {
            let mut items = items.iter_mut().enumerate();
            items.try_for_each(|(index, item)| check(item, &schema["items"], &format!("{path}[{index}]")))
        }
        Value::Object(fields) => {
            let child = |name: &str| if path.is_empty() { name.into() } else { format!("{path}.{name}") };
            for (name, field) in fields.iter_mut() {
                match schema["properties"].as_object() {
                    Some(known) if !known.contains_key(name) => {
                        return Err(Problem::invalid(child(name), unknown_field(name, known.keys())));
                    }
                    _ if field.is_null() => {}
                    Some(known) => check(field, &known[name], &child(name))?,
                    None => check(field, &schema["additionalProperties"], &child(name))?,
                }
            }
            fields.retain(|_, field| !field.is_null());
            let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
            required
                .find(|name| !fields.contains_key(*name))
                .map_or(Ok(()), |name| Err(Problem::invalid(child(name), "is required")))
        }
        _ => Ok(()),
    }
}

fn unknown_field<'a>(name: &str, known: impl ExactSizeIterator<Item = &'a String> + Clone) -> String {
    let closest = known
        .clone()
        .map(|field| (strsim::damerau_levenshtein(&field.to_lowercase(), &name.to_lowercase()), field))
        .min();
    match closest {
        Some((..=2, meant)) => format!("unknown field; did you mean {meant}?"),
        _ if known.len() <= 6 => {
            format!("unknown field; choose from {}", known.cloned().collect::<Vec<_>>().join(", "))
        }
        _ => "unknown field; remove it".into(),
    }
}

/// The error never quotes the value, which may come from a Secret.
fn check_type(value: &Value, schema: &Value) -> Result<(), String> {
    let (fits, wanted) = match schema["type"].as_str() {
        _ if schema["x-kubernetes-int-or-string"] == true => {
            (value.is_i64() || value.is_string(), "a whole number or a string; put it in quotes")
        }
        Some("string") if value.is_number() || value.is_boolean() => (false, "a string; put it in quotes"),
        Some("string") => (value.is_string(), "a string"),
        Some("integer") => (value.is_i64(), "a whole number"),
        Some("boolean") => (value.is_boolean(), "true or false"),
        Some("array") => (value.is_array(), "a list"),
        Some("object") => (value.is_object(), "a map"),
        _ => (true, ""),
    };
    match schema["enum"].as_array() {
        _ if !fits => Err(format!("must be {wanted}")),
        // The one long enum is the field paths that a class may lock, so the error suggests a field and doesn't list
        // all.
        Some(choices) if choices.len() > 20 && !choices.contains(value) => {
            let names: Vec<String> = choices.iter().filter_map(|choice| Some(choice.as_str()?.into())).collect();
            Err(unknown_field(value.as_str().unwrap_or_default(), names.iter()))
        }
        Some(choices) if !choices.contains(value) => {
            Err(format!("must be one of {}", choices.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(", ")))
        }
        _ => Ok(()),
    }
}

fn check_bounds(value: &Value, schema: &Value) -> Result<(), String> {
    let (size, [lowest, highest], verb, unit) = match value {
        Value::Number(number) => (number.as_f64().unwrap_or_default(), ["minimum", "maximum"], "be", ""),
        Value::String(text) => (text.chars().count() as f64, ["minLength", "maxLength"], "have", " character(s)"),
        Value::Array(items) => (items.len() as f64, ["minItems", "maxItems"], "have", " item(s)"),
        _ => return Ok(()),
    };
    match (schema[lowest].as_f64(), schema[highest].as_f64()) {
        (Some(limit), _) if size < limit => Err(format!("must {verb} at least {limit}{unit}")),
        (_, Some(limit)) if size > limit => Err(format!("must {verb} at most {limit}{unit}")),
        _ => Ok(()),
    }
}
