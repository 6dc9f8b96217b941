//! Checks the direction of the imports in src/, and that the pure modules stay pure.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// A module may import only those before it.
const LAYERS: &str = "util api pki etcd net backup lifecycle render hosts runtime controllers client cli";
const CONTROLLERS: &str =
    "backup certificate cluster component control_plane etcd etcdadm kubeconfig machine operation pool routes sites";

/// Returns each file's module path, and its code without comments and tests.
fn sources() -> Vec<(Vec<String>, String)> {
    fn files(directory: &Path) -> Vec<PathBuf> {
        let entries = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
        entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
    }
    let is_product =
        |path: &PathBuf| path.extension().is_some_and(|it| it == "rs") && !path.to_str().unwrap().contains("test");
    let read = |path: PathBuf| {
        let module = path
            .with_extension("")
            .iter()
            .skip(1)
            .map(|part| part.to_str().unwrap().to_string())
            .filter(|part| part != "mod")
            .collect();
        let text = fs::read_to_string(path).unwrap();
        let code = text
            .split("#[cfg(test)]\nmod tests {")
            .next()
            .unwrap()
            .lines()
            .filter(|line| !line.trim().starts_with("//"));
        (module, code.collect::<Vec<_>>().join("\n"))
    };
    files(Path::new("src")).into_iter().filter(is_product).map(read).collect()
}

/// Returns every path in the code that starts with `crate` or `super`, from the crate's root, with braces expanded.
fn paths(module: &[String], code: &str) -> Vec<Vec<String>> {
    let (mut found, mut prefixes, mut path) = (Vec::new(), Vec::<Vec<String>>::new(), Vec::<String>::new());
    let spaced = code.replace("::", " :: ").replace('{', " { ").replace('}', " } ").replace(',', " , ");
    let mut tokens = spaced
        .split(|c: char| c.is_whitespace() || "()<>[];&!".contains(c))
        .filter(|token| !token.is_empty())
        .peekable();
    while let Some(token) = tokens.next() {
        let is_inside = !path.is_empty() || !prefixes.is_empty();
        match token {
            "crate" | "super" if tokens.peek() == Some(&"::") => {
                let base = if path.is_empty() { [&["crate".to_string()], module].concat() } else { path };
                path = if token == "crate" { vec!["crate".into()] } else { base[..base.len() - 1].to_vec() };
            }
            "{" if !path.is_empty() => prefixes.push(std::mem::take(&mut path)),
            "}" if is_inside => drop(prefixes.pop()),
            "::" | "," => {}
            name if is_inside => {
                if path.is_empty() {
                    path.clone_from(prefixes.last().unwrap());
                }
                path.push(name.into());
                if tokens.peek() != Some(&"::") {
                    found.push(std::mem::take(&mut path).split_off(1));
                }
            }
            _ => {}
        }
    }
    found
}

#[test]
fn paths_are_found_in_every_form() {
    let code = "use crate::{a::{self, B}, c}; fn f() { super::super::d::e(x, super::g); }";
    let found = paths(&["m".into(), "n".into()], code).iter().map(|path| path.join("::")).collect::<Vec<_>>();
    assert_eq!(found, ["a::self", "a::B", "c", "d::e", "m::g"]);
}

#[test]
fn imports_point_one_way() {
    let layer = |name: &String| {
        LAYERS.split(' ').position(|layer| layer == name).unwrap_or_else(|| panic!("{name} has no layer"))
    };
    let controller = |path: &[String]| {
        path.get(1).filter(|name| path[0] == "controllers" && CONTROLLERS.split(' ').any(|it| it == *name)).cloned()
    };
    for (module, code) in
        sources().into_iter().filter(|(module, _)| !["lib", "main", "bin"].contains(&module[0].as_str()))
    {
        for path in paths(&module, &code) {
            assert!(layer(&path[0]) <= layer(&module[0]), "{module:?} imports {path:?}, which comes after it");
            assert!(
                module[0] != "client" || !["runtime", "controllers"].contains(&path[0].as_str()),
                "{module:?} imports {path:?}"
            );
            let is_foreign =
                controller(&path).is_some() && controller(&path) != controller(&module) && module.len() > 1;
            assert!(module[0] != "controllers" || !is_foreign, "{module:?} imports another controller: {path:?}");
        }
    }
}

#[test]
fn the_state_machine_and_the_renderers_do_no_io_and_read_no_clock() {
    for (module, code) in
        sources().into_iter().filter(|(module, _)| ["lifecycle", "render"].contains(&module[0].as_str()))
    {
        for word in ["::now", "async ", "tokio", "std::fs", "env::", "Instant"] {
            assert!(!code.contains(word), "{module:?} uses {word}");
        }
    }
}
