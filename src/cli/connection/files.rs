//! Finds and reads the kubeconfig files, and chooses a context's cluster and user from them.

use std::{
    env, fs,
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use crate::util::encoding::to_yaml;

/// A file's path, and one document from that file.
pub type Kubeconfig = (PathBuf, Value);

/// A context with its cluster and user. All file paths in it are absolute.
pub struct Selection {
    pub context: String,
    pub namespace: Option<String>,
    pub cluster: Value,
    pub user: Value,
    pub user_name: String,
    pub user_file: PathBuf,
}

/// Treats an empty string as an absent field, because kubectl does, and writes such fields itself.
pub fn text<'a>(object: &'a Value, field: &str) -> Option<&'a str> {
    object[field].as_str().filter(|text| !text.is_empty())
}

/// Returns what `FIELD-data` holds in base64, or else the content of the file that `FIELD` names.
pub fn data_or_file(object: &Value, field: &str) -> anyhow::Result<Option<Vec<u8>>> {
    let inline = format!("{field}-data");
    if let Some(data) = text(object, &inline) {
        let decoded = STANDARD.decode(data.replace(['\r', '\n'], "")).ok();
        return decoded.with_context(|| format!("{inline}: must be base64")).map(Some);
    }
    text(object, field).map(|path| fs::read(path).with_context(|| format!("{field}: couldn't read {path}"))).transpose()
}

/// Loads the kubeconfig files. A missing file is an error only if `--kubeconfig` names it.
pub fn load(path_from_flag: Option<&Path>) -> anyhow::Result<Vec<Kubeconfig>> {
    let paths: Vec<PathBuf> = match (path_from_flag, env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
        (Some(path), _) => vec![path.into()],
        (None, Some(list)) => env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect(),
        (None, None) => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    let mut kubeconfigs = Vec::new();
    for path in paths {
        let documents = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound && path_from_flag.is_none() => continue,
            bytes => bytes.map_err(Into::into).and_then(|bytes| parse(&bytes)),
        };
        let name = if path_from_flag.is_some() { "--kubeconfig" } else { "the kubeconfig" };
        let documents = documents.with_context(|| format!("{name}: couldn't read {}", path.display()))?;
        let path = std::path::absolute(path)?;
        kubeconfigs.extend(documents.into_iter().map(|document| (path.clone(), document)));
    }
    Ok(kubeconfigs)
}

/// Reads YAML or JSON, in UTF-8 or in the UTF-16 that PowerShell writes.
pub fn parse(bytes: &[u8]) -> anyhow::Result<Vec<Value>> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let content = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes.into()).ok(),
    };
    let content = content.context("the file is not text; save it as UTF-8")?;
    // Errors quote no input, because the input may contain a token.
    let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins, with_snippet: false };
    let mut documents: Vec<Value> =
        serde_saphyr::from_str_multiple_with_options(content.trim_start_matches('\u{feff}'), options)?;
    documents.retain(|document| !document.is_null());
    ensure!(documents.iter().all(Value::is_object), "the file must contain a YAML or JSON object");
    Ok(documents)
}

/// Returns the named context, cluster or user from the first file that has it, with that file's path.
fn find<'a>(kubeconfigs: &'a [Kubeconfig], kind: &str, name: &str) -> Option<(&'a Path, Value)> {
    kubeconfigs.iter().find_map(|(path, document)| {
        let entry = document[format!("{kind}s")].as_array()?.iter().find(|entry| entry["name"] == name)?;
        Some((path.as_path(), entry[kind].clone()))
    })
}

fn resolve_paths(file: &Path, entry: &mut Value) {
    let directory = file.parent().unwrap_or(file);
    for pointer in ["/certificate-authority", "/client-certificate", "/client-key", "/tokenFile", "/exec/command"] {
        let Some(Value::String(path)) = entry.pointer_mut(pointer) else { continue };
        // A command without a slash is looked up in PATH.
        if !path.is_empty() && (pointer != "/exec/command" || path.contains('/')) {
            *path = directory.join(&*path).to_string_lossy().into();
        }
    }
}

impl Selection {
    /// Selects `context`, or else the current context. Returns None if neither is set.
    pub fn of(kubeconfigs: &[Kubeconfig], context: Option<&str>) -> anyhow::Result<Option<Self>> {
        let field = if context.is_some() { "--context" } else { "current-context" };
        let current = kubeconfigs.iter().find_map(|(_, document)| text(document, "current-context"));
        let Some(name) = context.or(current) else { return Ok(None) };
        let (_, context) = find(kubeconfigs, "context", name).with_context(|| {
            format!("{field}: there is no context {name:?}; choose one from `kubectl config get-contexts`")
        })?;
        let [cluster_name, user_name] = ["cluster", "user"].map(|field| text(&context, field).unwrap_or_default());
        let (cluster_file, mut cluster) = find(kubeconfigs, "cluster", cluster_name).with_context(|| {
            format!("the context {name:?} refers to a missing cluster {cluster_name:?}; add it to the kubeconfig")
        })?;
        let (user_file, mut user) = find(kubeconfigs, "user", user_name).unwrap_or((Path::new(""), Value::Null));
        resolve_paths(cluster_file, &mut cluster);
        resolve_paths(user_file, &mut user);
        let namespace = text(&context, "namespace").map(String::from);
        let user_name = user_name.into();
        Ok(Some(Self { context: name.into(), namespace, cluster, user, user_name, user_file: user_file.into() }))
    }
}

/// Reads a user's current entry from the file.
pub fn read_user(file: &Path, name: &str) -> Option<Value> {
    let documents = parse(&fs::read(file).ok()?).ok()?;
    let kubeconfigs: Vec<Kubeconfig> = documents.into_iter().map(|document| (file.into(), document)).collect();
    find(&kubeconfigs, "user", name).map(|(_, user)| user)
}

/// Rewrites the file with a change to a user's entry, while holding the lock file that kubectl takes.
pub fn change_user(file: &Path, name: &str, change: impl FnOnce(&mut Value)) -> anyhow::Result<()> {
    let lock = file.with_added_extension("lock");
    let real_path = fs::canonicalize(file)?;
    fs::File::create_new(&lock).with_context(|| format!("couldn't create {}", lock.display()))?;
    let _lock = tempfile::TempPath::try_from_path(lock)?;
    let mut documents = parse(&fs::read(&real_path)?)?;
    let mut users = documents.iter_mut().filter_map(|document| document.get_mut("users")?.as_array_mut()).flatten();
    change(&mut users.find(|entry| entry["name"] == name).context("the kubeconfig no longer has this user")?["user"]);
    let mut replacement = tempfile::NamedTempFile::new_in(real_path.parent().unwrap_or(&real_path))?;
    replacement.as_file().set_permissions(fs::metadata(&real_path)?.permissions())?;
    replacement.write_all(documents.iter().map(to_yaml).collect::<Vec<_>>().join("---\n").as_bytes())?;
    replacement.persist(real_path)?;
    Ok(())
}
