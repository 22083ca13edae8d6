//! Builds and runs the adapters and the examples, and checks the docs' quotations of them.

use anyhow::{Context, Result, ensure};
use regex::Regex;
use strum::VariantArray;
use xshell::{Shell, cmd};

use crate::outside::{Outside, Source, first_example, manifest};

const PAGE: &str = "docs/embedding.md";
const ADAPTERS: [&str; 2] = ["allfuse-candle", "allfuse-cudarc"];
/// The oldest release that the adapter's manifest allows.
const OLDEST_CUDARC: &str = "0.19.3";
/// Every build here uses the same flags, or Cargo would compile candle again.
const RUSTFLAGS: &str = "-D warnings";

pub fn run(shell: &Shell) -> Result<()> {
    check_quotations(shell)?;
    check_workspace(shell)?;
    let mut outside = Outside::new(shell)?;
    outside.unpack(shell, "examples", &ADAPTERS)?;
    Source::VARIANTS.iter().try_for_each(|&source| use_adapters(shell, &outside, source))
}

fn check_workspace(shell: &Shell) -> Result<()> {
    let _inside = shell.push_dir("examples");
    cmd!(shell, "cargo fmt --check").run()?;
    // Clippy lints while it builds. `cargo clippy` would go through all of candle a second time.
    let _clippy = shell.push_env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver");
    let _strict = shell.push_env("RUSTFLAGS", RUSTFLAGS);
    // Always the whole workspace: a part of it would have other features, and so another build.
    cmd!(shell, "cargo build --quiet --locked --workspace --target-dir target").run()?;
    cmd!(shell, "cargo test --quiet --workspace --target-dir target").run()?;
    let example = shell.current_dir().join("target/debug/example-candle");
    for weights in [Some("--random-weights"), None] {
        let report = cmd!(shell, "{example} --check {weights...}").read()?;
        println!("{report}");
        ensure!(report.matches("the same 16 tokens").count() == 3, "not 16 tokens on 3 ranks");
    }
    Ok(())
}

/// Builds each adapter's first example in a new crate, and runs candle's.
fn use_adapters(shell: &Shell, outside: &Outside, source: Source) -> Result<()> {
    println!("The adapters, from {source}");
    let user = outside.home("newcomer", source)?;
    // The new crate has the examples' dependencies and profile, to share their build of candle.
    let workspace = shell.read_file("examples/Cargo.toml")?;
    let (_, rest) =
        workspace.split_once("[workspace.dependencies]\n").context("no dependencies")?;
    let others = rest.split_inclusive('\n').filter(|line| !line.starts_with("allfuse"));
    let ours = ADAPTERS.map(|name| outside.dependency(name, source)).concat();
    let (mut dependencies, is_oldest) =
        (ours + &others.collect::<String>(), source == Source::Packages);
    if is_oldest {
        let pinned = format!("cudarc = {{ version = \"={OLDEST_CUDARC}\"");
        dependencies =
            Regex::new(r#"cudarc = \{ version = ".*?""#)?.replace(&dependencies, pinned).into();
        dependencies = dependencies
            .replace("allfuse-cudarc.", "allfuse-cudarc.features = ['nccl']\nallfuse-cudarc.");
    }
    user.write_file("Cargo.toml", manifest(&dependencies))?;
    user.write_file("Cargo.lock", shell.read_file("examples/Cargo.lock")?)?;
    for stack in ["candle", "cudarc"] {
        let front_page = shell.read_file(format!("adapters/{stack}/src/lib.rs"))?;
        user.write_file(format!("src/bin/on-{stack}.rs"), first_example(&front_page)?)?;
    }
    user.set_var("CARGO_TARGET_DIR", shell.current_dir().join("examples/target"));
    user.set_var("RUSTFLAGS", RUSTFLAGS);
    cmd!(user, "cargo build --quiet").run()?;
    let has_oldest = user
        .read_file("Cargo.lock")?
        .contains(&format!("\"cudarc\"\nversion = \"{OLDEST_CUDARC}\""));
    ensure!(
        has_oldest == is_oldest,
        "only the packages should be built with cudarc {OLDEST_CUDARC}"
    );
    Ok(cmd!(user, "cargo run --quiet --bin on-candle").run()?)
}

/// Every paragraph of Rust on the page must be in an example or a doctest, indentation aside.
fn check_quotations(shell: &Shell) -> Result<()> {
    let unindent = |text: &str| {
        let lines = text.lines().map(|line| line.trim().trim_start_matches("///").trim());
        lines.collect::<Vec<_>>().join("\n")
    };
    let mut code = String::new();
    for folder in ["adapters/cudarc/src", "examples/candle/src", "examples/cudarc/src"] {
        for file in shell.read_dir(folder)? {
            code += &unindent(&shell.read_file(file)?);
        }
    }
    let page = shell.read_file(PAGE)?;
    let blocks = page.split("```").filter_map(|block| block.strip_prefix("rust\n"));
    let quotations: Vec<_> = blocks.flat_map(|block| block.split("\n\n")).collect();
    ensure!(!quotations.is_empty(), "{PAGE} quotes no Rust");
    for quotation in quotations {
        ensure!(
            code.contains(&unindent(quotation)),
            "{PAGE} has code that no example has:\n{quotation}"
        );
    }
    Ok(())
}
