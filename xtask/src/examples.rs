//! Builds and runs what is under `examples/`, and holds the page that quotes it to the code.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

const PAGE: &str = "docs/embedding.md";

/// Run the candle example against the unsharded model, and build the cudarc one.
///
/// Downloads SmolLM2-135M-Instruct (270 MB), and needs libcuda or its stub to link against.
#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self, shell: &Shell) -> Result<()> {
        check_quotations(shell)?;
        let _inside = shell.push_dir("examples");
        cmd!(shell, "cargo fmt --check").run()?;
        // Clippy lints while it builds. `cargo clippy` would go through all of candle a second time.
        let _clippy = shell.push_env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver");
        let _strict = shell.push_env("RUSTFLAGS", "-D warnings");
        // By itself, or it would turn on `cuda` for candle too. It is only linked, not run.
        let unoptimised = "--config=profile.dev.package.allfuse.opt-level=0";
        cmd!(shell, "cargo build --quiet --locked {unoptimised} -p allfuse-cudarc --all-targets")
            .run()?;
        cmd!(shell, "cargo test --quiet -p allfuse-candle").run()?;
        for weights in [Some("--random-weights"), None] {
            let report = cmd!(shell, "cargo run --quiet -p allfuse-candle -- --check {weights...}")
                .read()?;
            println!("{report}");
            ensure!(report.matches("the same 16 tokens").count() == 3, "not 16 tokens on 3 ranks");
        }
        Ok(())
    }
}

/// Every paragraph of Rust on the page must be in an example, indentation aside.
fn check_quotations(shell: &Shell) -> Result<()> {
    let unindent = |text: &str| text.lines().map(str::trim).collect::<Vec<_>>().join("\n");
    let mut code = String::new();
    for folder in ["examples/candle/src", "examples/cudarc/src"] {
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
