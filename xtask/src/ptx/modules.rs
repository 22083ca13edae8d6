//! Cuts rustc's one file of PTX into modules whose bytes depend on the source alone.

use std::collections::BTreeMap;

use allfuse_kernels::hardware::specialize::{BOUNDS, ENTRY};
use anyhow::{Context, Result, ensure};
use regex::Regex;

const NOTICE: &str = "// @generated from kernels-gpu by `cargo xtask build-ptx`. Do not edit.\n";
/// What no kernel may contain, and what it means.
const FORBIDDEN: [(&str, &str); 5] = [
    (".func", "a call"),
    ("trap;", "a panic"),
    (".local", "local memory"),
    ("brx.idx", "a jump table"),
    ("switch_$_table", "a table of constants"),
];

/// Each module's text, by name.
pub(super) fn split(ptx: &str) -> Result<BTreeMap<String, String>> {
    let ptx = normalise(ptx)?;
    for (text, meaning) in FORBIDDEN {
        let parts = ptx.split(ENTRY).filter(|part| part.contains(text));
        let names = Vec::from_iter(parts.filter_map(|part| part.split(['(', '\n']).next()));
        ensure!(names.is_empty(), "the kernels contain {meaning} (`{text}`): {names:?}");
    }
    let is_predicated = |line: &str| line.contains('@') && line.contains("multimem");
    ensure!(!ptx.lines().any(is_predicated), "ptxas drops the predicate of a multicast store");
    let mut parts = ptx.split(ENTRY);
    let preamble = parts.next().unwrap_or_default();
    let mut kernels: Vec<_> = parts.collect();
    kernels.sort_unstable();

    let mut modules = BTreeMap::new();
    for kernel in kernels {
        let (module, _) = kernel.split_once("__").context("a kernel's name has no module")?;
        let bounded = kernel.replacen("\n{\n", &format!("\n{BOUNDS}\n{{\n"), 1);
        let text = modules.entry(module.to_owned()).or_insert_with(|| [NOTICE, preamble].concat());
        text.extend(["\n", ENTRY, &bounded]);
    }
    Ok(modules)
}

/// Drops comments, blank lines and padding. Also drops the function number from each label, since
/// that number depends on the order of compilation.
fn normalise(ptx: &str) -> Result<String> {
    let ptx = Regex::new(r"\$L__BB\d+_")?.replace_all(ptx, "$$L");
    // PTX needs no `%` before a register's name, and dropping it saves half a million bytes.
    let ptx = Regex::new(r"%((?:r|rd|rs|p)[\d<])")?.replace_all(&ptx, "$1");
    let ptx = ptx.replace(" \t", " ").replace(", ", ",");
    let code = ptx.lines().filter_map(|line| line.split("//").next()).map(str::trim);
    Ok(code.filter(|line| !line.is_empty()).flat_map(|line| [line, "\n"]).collect())
}

#[cfg(test)]
mod tests {
    use super::split;

    fn ptx(kernels: [&str; 3]) -> String {
        let entries = kernels.iter().enumerate().map(|(index, name)| {
            format!("\t// .globl {name}\n.visible .entry {name}()\n{{\n$L__BB{index}_1:\n}}\n")
        });
        format!(".version 8.3\n\n{}", entries.collect::<String>())
    }

    #[test]
    fn modules_do_not_depend_on_the_order_of_compilation() {
        let modules = split(&ptx(["a__x", "b__x", "a__y"])).unwrap();
        assert_eq!(modules, split(&ptx(["a__y", "a__x", "b__x"])).unwrap());
        assert_eq!(modules["a"].matches(super::BOUNDS).count(), 2);
        assert!(modules["b"].contains(".version 8.3") && !modules["b"].contains("a__"));
    }

    #[test]
    fn a_predicated_multicast_is_refused() {
        let kernels = ptx(["a__x", "a__y", "a__z"]);
        assert!(split(&kernels.replace("}", "multimem.st;\n}")).is_ok());
        let error = split(&kernels.replace("}", "@p multimem.st;\n}")).unwrap_err();
        assert!(error.to_string().contains("predicate"), "{error}");
    }

    #[test]
    fn a_jump_table_is_refused() {
        let kernels = ptx(["a__x", "a__y", "a__z"]).replace("}", "brx.idx r1,$L_brx_0;\n}");
        assert!(split(&kernels).unwrap_err().to_string().contains("a jump table"));
    }

    #[test]
    fn a_kernel_that_can_panic_is_refused() {
        let error = split(&ptx(["a__x", "a__y", "a__z"]).replace("}", "trap;\n}")).unwrap_err();
        assert!(error.to_string().contains("a panic"), "{error}");
    }
}
