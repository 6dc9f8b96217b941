//! Converts the unversioned record (a control plane's saved state) of release 0.1 to schema 1. Backups of format 1 hold
//! such a record too.

use serde_json::{Value, json};

use super::{Action, Record, Request, Source, rotation::ENCRYPTION_TOKEN};
use crate::{api::matryoshka::ROTATE_ANNOTATION, util::encoding::without_nulls};

/// This never fails. A damaged record converts to JSON that the caller then fails to decode.
pub(super) fn from_unversioned(old: Value) -> Value {
    let (operation, stage) = (&old["operation"], old["operation"]["stage"].as_str());
    let mut new = Record::default().to_json();
    let unchanged = "identity version isRestored isImported inherited nodePort hosts route encryption trust sleep requests lastRestore";
    for field in unchanged.split(' ').filter(|field| !old[field].is_null()) {
        new[field] = old[field].clone();
    }
    new["cluster"] = json!({
        "name": old["clusterName"], "serviceCIDRs": old["serviceCIDRs"], "podCIDRs": old["podCIDRs"],
        "dnsDomain": old["dnsDomain"], "caSecret": old["caSecret"],
    });
    new["lastRequest"] = old["answer"].clone();
    new["lastSleepRequest"] = old["sleepAnswer"].clone();
    if old["answer"]["succeeded"] == false {
        // The failed request may not have been a move. That is harmless, because `failedMove` is used only if its token
        // matches a move's.
        new["failedMove"] = old["answer"].clone();
    }
    new["hasData"] =
        json!(if operation["isOrigin"] == true { stage == Some("Starting") } else { old["version"].is_string() });
    new["datastore"] = match &old["externalPrefix"] {
        // The old record named the target of a move before the data had arrived there.
        Value::Null if operation["moving"].is_object() && stage != Some("Starting") => {
            datastore(&operation["moving"]["from"])
        }
        Value::Null => datastore(&old["home"]),
        prefix => json!({"external": {"prefix": prefix}}),
    };
    if !old["vacated"].is_null() && datastore(&old["vacated"]) != new["datastore"] {
        new["cleanup"] = json!([datastore(&old["vacated"])]);
    }
    if operation.is_object() {
        new["operation"] = convert_operation(operation);
    }
    if old["sleep"].is_object() {
        new["sleep"]["isWakeRequested"] = json!(old["sleep"]["isCalled"] == true);
    }
    if old["trust"]["rotation"].is_object() {
        convert_rotation(&mut new["trust"]["rotation"]);
    }
    // The old backups dropped the handled requests, but kept the token of the last rotation.
    if let (Some(token), Some(requests)) = (old["trust"]["answer"]["token"].as_str(), new["requests"].as_array_mut()) {
        let handled = json!(format!("{ROTATE_ANNOTATION}={token}"));
        requests.extend((token != ENCRYPTION_TOKEN && !requests.contains(&handled)).then_some(handled));
    }
    if old["trust"]["answer"].is_object() {
        new["trust"]["lastResult"] = old["trust"]["answer"].clone();
    }
    without_nulls(new)
}

fn datastore(home: &Value) -> Value {
    if home.is_object() { home.clone() } else { json!("managed") }
}

fn convert_operation(old: &Value) -> Value {
    let (rebuild, backup) = (&old["rebuild"], &old["rebuild"]["backup"]);
    let (source, action) = match () {
        _ if old["moving"].is_object() => (Source::Spec, json!({"move": datastore(&old["moving"]["to"])})),
        _ if old["isOrigin"] == true => {
            (Source::Spec, json!({"initialRestore": {"backup": backup, "isClone": rebuild["clone"] == true}}))
        }
        _ if rebuild["fromSurvivor"] == true => (Source::Annotation, json!({"recover": {"backup": backup}})),
        _ => (Source::Annotation, json!({"restore": {"backup": backup, "savesFirst": old["savesFirst"]}})),
    };
    json!({
        "request": {"token": old["token"], "source": source, "action": action},
        "id": rebuild["token"],
        "stage": if old["stage"] == "Rebuilding" { json!("Loading") } else { old["stage"].clone() },
        "startedAt": old["since"],
        "since": old["since"],
        "backup": backup,
        "attempt": 0,
        "mayHaveChangedData": false,
        "summary": old["done"].as_str().unwrap_or_default(),
        "hasForeignTokens": old["hasForeignTokens"] == true,
        "hasLowerRevision": false,
    })
}

fn convert_rotation(rotation: &mut Value) {
    let request = match rotation["token"].as_str().unwrap_or_default() {
        ENCRYPTION_TOKEN => {
            Request::new(ENCRYPTION_TOKEN, Source::Spec, Action::SetEncryption(rotation["decrypts"] != true))
        }
        token => Request::rotation(token),
    };
    rotation["request"] = json!(request);
    rotation["startedAt"] = rotation["since"].clone();
    rotation["summary"] = rotation["outcome"].clone();
}
