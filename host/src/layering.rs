//! Checks the direction of imports between modules, which the compiler does not.

mod imports;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use imports::Import;

/// The kernels' modules, lowest first. Each may use only those before it.
const KERNEL_LAYERS: [&str; 7] =
    ["abi", "hardware", "block", "sync", "exchange", "fusion", "collective"];

#[test]
fn no_two_files_of_a_crate_import_each_other() {
    let is_root = |file: &PathBuf| file.ends_with("lib.rs") || file.ends_with("main.rs");
    let roots = Vec::from_iter(files(repository()).into_iter().filter(is_root));
    assert!(roots.contains(&repository().join("nccl/src/lib.rs")), "{roots:?}");
    let circles = Vec::from_iter(roots.iter().flat_map(|root| circles(root)));
    assert!(circles.is_empty(), "{} circles:\n{}", circles.len(), circles.join("\n"));
}

#[test]
fn a_circle_is_found_through_re_exports_and_written_out_paths() {
    let folder = tempfile::tempdir().unwrap();
    for (file, text) in [
        ("lib.rs", "mod a; mod b; mod c; pub use a::A; pub use c::*; struct Root;"),
        ("a.rs", "use crate::{Root, b}; pub struct A(crate::C);"),
        ("b.rs", "#[cfg(test)] mod tests { use crate::A; }"),
        ("c.rs", "use crate::A as Other; pub struct C;"),
    ] {
        fs::write(folder.path().join(file), text).unwrap();
    }
    let circles = circles(&folder.path().join("lib.rs"));
    assert!(
        matches!(&circles[..], [one] if one.ends_with("a uses C, and c uses A")),
        "{circles:?}"
    );
}

#[test]
fn platform_imports_nothing_from_setup() {
    let imports = imports::of_crate(&repository().join("host/src/lib.rs"));
    let uses = |from: &str, to: &str| {
        imports.iter().find(|import| layer(&import.from) == from && layer(&import.to) == to)
    };
    assert!(uses("setup", "platform").is_some());
    assert_eq!(uses("platform", "setup"), None);
}

#[test]
fn a_kernel_layer_uses_only_those_below_it() {
    let height = |name: &str| KERNEL_LAYERS.iter().position(|&layer| layer == name);
    assert_kernels_lack(|Import { from, to, .. }| match (layer(from), layer(to)) {
        // The next test checks `abi`.
        ("abi", _) => false,
        // A fusion may combine values across its row, and knows no other protocol.
        ("fusion", "sync") => !to.get(1).is_some_and(|part| part.starts_with("row_")),
        ("fusion", "exchange") => true,
        (from, to) => height(from).zip(height(to)).is_some_and(|(from, to)| from < to),
    });
}

#[test]
fn abi_imports_nothing_from_the_rest_of_its_crate() {
    assert_kernels_lack(|Import { from, to, .. }| layer(from) == "abi" && layer(to) != "abi");
}

/// An algorithm states what it needs, so that a new one changes no code in the layers below.
#[test]
fn no_code_below_collective_asks_which_path_it_is_on() {
    let layers = KERNEL_LAYERS.iter().filter(|&&layer| layer != "collective");
    let folders = layers.map(|layer| repository().join("kernels-gpu/src").join(layer));
    let mut asking =
        Vec::from_iter(folders.filter(|folder| folder.exists()).flat_map(|folder| files(&folder)));
    asking.retain(|file| {
        let code = code(file);
        let mut words = code.split(|c: char| !c.is_alphanumeric() && c != '_');
        let asks = words.any(|word| word == "Path") || code.contains("kernel.path");
        asks && !code.contains("enum Path ")
    });
    assert!(asking.is_empty(), "{asking:#?}");
}

/// Describes each pair of files that import each other. A module and its submodules may.
fn circles(root: &Path) -> Vec<String> {
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for Import { from, to, name } in imports::of_crate(root) {
        if !from.starts_with(&to) && !to.starts_with(&from) {
            names.entry((from.join("::"), to.join("::"))).or_default().push(name);
        }
    }
    let describe = |((first, second), used): (&(String, String), &Vec<String>)| {
        let used_back = names.get(&(second.clone(), first.clone())).filter(|_| first < second)?;
        let (root, used, used_back) = (root.display(), used.join(" "), used_back.join(" "));
        Some(format!("{root}: {first} uses {used}, and {second} uses {used_back}"))
    };
    names.iter().filter_map(describe).collect()
}

fn assert_kernels_lack(is_forbidden: impl Fn(&Import) -> bool) {
    let imports = imports::of_crate(&repository().join("kernels-gpu/src/lib.rs"));
    assert!(imports.iter().any(|import| layer(&import.to) == "abi"), "no import was found");
    let forbidden = Vec::from_iter(imports.into_iter().filter(is_forbidden));
    assert!(forbidden.is_empty(), "{forbidden:?}");
}

/// The top-level module that holds `module`.
fn layer(module: &[String]) -> &str {
    module.first().map_or("", String::as_str)
}

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// A file's text without its comment lines.
fn code(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect()
}

/// The Rust files below `folder`, except in hidden folders and in what Cargo builds.
fn files(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.ends_with(".rs") {
            found.push(entry.path());
        } else if entry.file_type().unwrap().is_dir() && name != "target" && !name.starts_with('.')
        {
            found.extend(files(&entry.path()));
        }
    }
    found
}
