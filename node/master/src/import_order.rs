//! Checks that the top-level modules of the master, and those of its core, import each other in no cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// For each top-level module, the names that follow `crate::` in its files.
type Imports = BTreeMap<String, BTreeSet<String>>;

/// Returns the first name of each path that starts with `crate::`. Comments and tests do not count.
fn imported_names(source: &str) -> BTreeSet<String> {
    let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code = Vec::from_iter(product.lines().filter(|line| !line.trim_start().starts_with("//")))
        .join(" ");
    let first_name = |path: &str| {
        String::from_iter(
            path.trim_start().chars().take_while(|&c| c.is_alphanumeric() || c == '_'),
        )
    };
    let mut names = BTreeSet::new();
    for path in code.split("crate::").skip(1) {
        let Some(group) = path.strip_prefix('{') else {
            names.insert(first_name(path));
            continue;
        };
        names.insert(first_name(group));
        let mut depth = 0;
        for (at, c) in group.char_indices() {
            match c {
                '{' => depth += 1,
                '}' if depth == 0 => break,
                '}' => depth -= 1,
                ',' if depth == 0 => _ = names.insert(first_name(&group[at + 1..])),
                _ => {}
            }
        }
    }
    names
}

fn imports_below(path: &Path) -> BTreeSet<String> {
    if path.file_stem().is_some_and(|name| name == "tests" || name == "testing") {
        BTreeSet::new()
    } else if path.is_dir() {
        fs::read_dir(path)
            .unwrap()
            .flat_map(|entry| imports_below(&entry.unwrap().path()))
            .collect()
    } else {
        imported_names(&fs::read_to_string(path).unwrap())
    }
}

fn read_imports(src: &Path) -> Imports {
    let mut imports = Imports::new();
    for entry in fs::read_dir(src).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_string_lossy().into_owned();
        imports.entry(module).or_default().extend(imports_below(&path));
    }
    imports
}

/// Takes away the modules that import no other, until none is left or each is in or above a cycle.
fn unordered_modules(mut imports: Imports) -> Imports {
    loop {
        let left = BTreeSet::from_iter(imports.keys().cloned());
        imports.retain(|module, names| {
            names.retain(|name| name != module && left.contains(name));
            !names.is_empty()
        });
        if imports.len() == left.len() {
            return imports;
        }
    }
}

#[test]
fn the_masters_modules_have_no_import_cycle() {
    for src in ["src", "../../control/master/src"] {
        let imports = read_imports(&Path::new(env!("CARGO_MANIFEST_DIR")).join(src));
        assert!(imports.values().any(|names| names.contains("store")), "found no imports in {src}");
        assert_eq!(unordered_modules(imports), Imports::new(), "{src} has a cycle among these");
    }
}

#[test]
fn a_cycle_is_found_through_grouped_and_inline_paths() {
    let unordered = |last: &str| {
        let sources = [("a", "use crate::{x::{y, z},\n b};"), ("b", "crate::c::f();"), ("c", last)];
        unordered_modules(sources.map(|(name, text)| (name.into(), imported_names(text))).into())
            .len()
    };
    assert_eq!(unordered("/// See [`crate::a`]."), 0);
    assert_eq!(unordered("use crate::a::A;"), 3);
}
