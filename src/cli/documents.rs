//! Reads Kubernetes objects from YAML and JSON files.

use std::{
    fmt,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use serde_json::Value;

const MAX_FILE_SIZE: u64 = 32 << 20;

pub struct Document {
    file: String,
    pub object: Value,
}

/// Identifies the document in error messages.
impl fmt::Display for Document {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {} {:?}", self.file, self.text("/kind"), self.text("/metadata/name"))
    }
}

impl Document {
    /// Wraps a child resource, so that its errors also name this parent.
    pub fn child(&self, object: &Value) -> Self {
        Self { file: self.to_string(), object: object.clone() }
    }

    /// Returns the string at a JSON pointer, or an empty string.
    pub fn text(&self, pointer: &str) -> &str {
        self.object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }
}

pub fn read(path: &Path) -> anyhow::Result<Vec<Document>> {
    let mut documents = Vec::new();
    for (file, values) in read_values(path)? {
        documents.extend(objects(&file, values).context(file)?);
    }
    Ok(documents)
}

/// Returns each file's name and its non-empty documents.
pub fn read_values(path: &Path) -> anyhow::Result<Vec<(String, Vec<Value>)>> {
    let name = path.display().to_string();
    if name == "-" {
        return Ok(vec![("standard input".into(), parse(io::stdin()).context("standard input")?)]);
    }
    if !path.is_dir() {
        return Ok(vec![(name.clone(), File::open(path).map_err(Into::into).and_then(parse).context(name)?)]);
    }
    let entries: io::Result<Vec<PathBuf>> =
        fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files = entries.context(name)?;
    files.retain(|file| {
        file.is_file() && file.extension().is_some_and(|suffix| suffix == "yaml" || suffix == "yml" || suffix == "json")
    });
    files.sort();
    Ok(files.iter().map(|file| read_values(file)).collect::<anyhow::Result<Vec<_>>>()?.concat())
}

pub(super) fn parse(reader: impl Read) -> anyhow::Result<Vec<Value>> {
    let mut bytes = Vec::new();
    reader.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_SIZE, "is over the limit of 32 MiB; split it");
    let text = String::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'))
        .context("is not UTF-8 text; save it as UTF-8")?;
    // 0644 is octal, as it is for kubectl. Errors quote no input, because the input may contain a Secret.
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        budget: serde_saphyr::budget! { max_depth: 64, max_documents: 10_000, max_nodes: 2_000_000, max_events: 4_000_000 },
    };
    let values: Vec<Value> = serde_saphyr::from_str_multiple_with_options(&text, options)?;
    Ok(values.into_iter().filter(|value| !value.is_null()).collect())
}

/// Checks that each value is a Kubernetes object, and replaces each List with its items.
pub(super) fn objects(file: &str, values: Vec<Value>) -> anyhow::Result<Vec<Document>> {
    let mut documents = Vec::new();
    for (index, value) in values.into_iter().enumerate() {
        flatten(file, value, &mut documents).with_context(|| format!("document {}", index + 1))?;
    }
    Ok(documents)
}

fn flatten(file: &str, mut object: Value, documents: &mut Vec<Document>) -> anyhow::Result<()> {
    ensure!(object.is_object(), "must be a Kubernetes object, with apiVersion and kind");
    if let Some(field) = ["apiVersion", "kind"].into_iter().find(|field| !object[field].is_string()) {
        bail!("{field}: is required");
    }
    let is_list = object["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
    match object.get_mut("items").and_then(Value::as_array_mut) {
        Some(items) if is_list => items
            .drain(..)
            .enumerate()
            .try_for_each(|(index, item)| flatten(file, item, documents).with_context(|| format!("items[{index}]"))),
        _ => {
            documents.push(Document { file: file.into(), object });
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{testing::seeded, util::encoding::to_yaml};

    fn objects(text: impl AsRef<[u8]>) -> Result<Vec<Value>, String> {
        let documents = parse(text.as_ref())
            .and_then(|values| super::objects("f", values))
            .map_err(|error| format!("{error:#}"))?;
        Ok(documents.into_iter().map(|document| document.object).collect())
    }

    #[test]
    fn line_endings_a_bom_and_json_give_the_same_objects() {
        let clean = "apiVersion: v1\nkind: A\nmode: 0644\ntext: |\n  a\n  b\n";
        let expected = json!({"apiVersion": "v1", "kind": "A", "mode": 420, "text": "a\nb\n"});
        for saved in [
            clean.to_string(),
            clean.replace('\n', "\r\n"),
            format!("\u{feff}{clean}"),
            format!("# a comment\n---\n---\n{clean}...\n---\n# nothing\n"),
            format!("{expected:#}").replace("  ", "\t"),
            json!({"apiVersion": "v1", "kind": "List", "items": [expected]}).to_string(),
        ] {
            assert_eq!(objects(&saved).unwrap(), std::slice::from_ref(&expected), "{saved}");
        }
    }

    #[test]
    fn unreadable_input_is_rejected_with_its_cause() {
        let laughs = (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(",")));
        for (text, cause) in [
            (b"\xff\xfea\0".to_vec(), "UTF-8"),
            (b"kind: A\nkind: B".to_vec(), "duplicate"),
            (b"kind: A".to_vec(), "document 1: apiVersion: is required"),
            (b"- a".to_vec(), "must be a Kubernetes object"),
            (vec![b' '; (32 << 20) + 1], "32 MiB"),
            (format!("{}{}", "[".repeat(100), "]".repeat(100)).into(), "Depth"),
            (format!("a0: &a0 x\n{}", laughs.collect::<String>()).into(), "budget"),
        ] {
            let error = objects(text).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_text_survives_being_printed_and_read(text in "\\PC{0,20}|[0-9:._eExob+-]{1,6}|[yYnN~]|[a #:\n\t\"'-]{0,8}") {
            let object = json!({"apiVersion": "v1", "kind": "A", "value": text, "map": {&text: [text]}});
            prop_assert_eq!(objects(to_yaml(&object)).unwrap(), [object]);
        }
    }
}
