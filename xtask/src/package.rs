//! Uses allfuse as a stranger would: from its packages, from a git URL, and through its docs.

use std::path::{Path, PathBuf};

use anyhow::Result;
use strum::VariantArray;
use xshell::{Shell, cmd};

use crate::outside::{Outside, Source, first_example, manifest};

/// What a build without a CUDA feature must say.
const NO_FEATURE: &str = r#"fn main() {
    assert!(allfuse::Device::cuda(0).unwrap_err().to_string().contains("`cuda-dynamic`"));
}"#;

pub fn run(shell: &Shell) -> Result<()> {
    cmd!(shell, "cargo doc --quiet --workspace --no-deps")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;

    let mut outside = Outside::new(shell)?;
    outside.unpack(shell, ".", &["allfuse-reference", "allfuse-cli", "allfuse-nccl"])?;
    let stranger = Stranger::new(shell, outside)?;
    // `check-examples` takes the library from the git URL, under the adapters.
    stranger.use_library()?;
    for &source in Source::VARIANTS {
        stranger.install_program(source)?;
        stranger.serve_nccl_client(source)?;
    }
    Ok(())
}

/// A user with stable Rust, and neither `rust-src` nor CUDA.
struct Stranger<'a> {
    checkout: &'a Shell,
    outside: Outside,
    /// Kept between runs, so that the dependencies are not built again.
    target: PathBuf,
    sysroot: PathBuf,
}

impl<'a> Stranger<'a> {
    fn new(checkout: &'a Shell, outside: Outside) -> Result<Self> {
        let kept = checkout.create_dir("target/package-check")?;
        let sysroot = kept.join("sysroot");
        link_standard_library(checkout, &sysroot)?;
        Ok(Self { checkout, outside, target: kept.join("build"), sysroot })
    }

    fn use_library(&self) -> Result<()> {
        let user = self.new_crate("allfuse", Source::Packages)?;
        let front_page = self.checkout.read_file("host/src/lib.rs")?;
        user.write_file("src/main.rs", first_example(&front_page)?)?;
        user.write_file("src/bin/no_feature.rs", NO_FEATURE)?;
        cmd!(user, "cargo run --quiet --bin newcomer").run()?;
        Ok(cmd!(user, "cargo run --quiet --bin no_feature").run()?)
    }

    fn install_program(&self, source: Source) -> Result<()> {
        let user = self.shell("allfuse-cli", source)?;
        // The repository's own profile would spend a minute on optimising the emulator.
        let quick = "--config=profile.dev.package.allfuse-emulator.opt-level=0";
        let install = cmd!(user, "cargo install --quiet --debug --locked --root .");
        match source {
            Source::Packages => {
                let package = self.outside.package("allfuse-cli");
                self.checkout.copy_file("Cargo.lock", package.join("Cargo.lock"))?;
                // Drops from the lock file what the package does not use.
                cmd!(user, "cargo update --quiet --workspace --manifest-path {package}/Cargo.toml")
                    .run()?;
                install.args(["--config", ".cargo/config.toml", "--path"]).arg(package).run()?
            }
            Source::Git => {
                install.args([quick, "--git", &self.outside.url(), "allfuse-cli"]).run()?
            }
        }
        let sample = self.checkout.current_dir().join("samples/smollm2-layer11.safetensors");
        let program = user.current_dir().join("bin/allfuse");
        Ok(cmd!(user, "{program} run {sample}").run()?)
    }

    fn serve_nccl_client(&self, source: Source) -> Result<()> {
        let user = self.new_crate("allfuse-nccl", source)?;
        user.write_file("src/lib.rs", "")?;
        cmd!(user, "cargo build --quiet --package allfuse-nccl").run()?;
        // The linker looks for the first name, and the loader for the soname.
        for name in ["libnccl.so", "libnccl.so.2"] {
            user.copy_file(self.target.join("debug/liballfuse_nccl.so"), name)?;
        }
        let source = self.checkout.current_dir().join("xtask/clients/nccl.rs");
        cmd!(user, "rustc --edition=2024 -L . {source} -o client").run()?;
        user.remove_path("libnccl.so")?;
        let (here, client) = (user.current_dir(), user.current_dir().join("client"));
        Ok(cmd!(user, "{client}")
            .env("LD_LIBRARY_PATH", here)
            .env("ALLFUSE_DEVICE", "cpu")
            .run()?)
    }

    /// A shell in a crate that depends on one of ours, and has no code yet.
    fn new_crate(&self, name: &str, source: Source) -> Result<Shell> {
        let user = self.shell(name, source)?;
        user.write_file("Cargo.toml", manifest(&self.outside.dependency(name, source)))?;
        user.write_file("Cargo.lock", self.checkout.read_file("Cargo.lock")?)?;
        Ok(user)
    }

    /// A new user's shell. All have the same profile, so that their builds share dependencies.
    fn shell(&self, name: &str, source: Source) -> Result<Shell> {
        println!("{name}, from {source}");
        let user = self.outside.home("newcomer", source)?;
        user.set_var("CARGO_TARGET_DIR", &self.target);
        user.set_var("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
        user.set_var("CARGO_PROFILE_DEV_DEBUG", "false");
        user.set_var("CARGO_INCREMENTAL", "0");
        user.set_var("CARGO_ENCODED_RUSTFLAGS", format!("--sysroot={}", self.sysroot.display()));
        user.set_var("CUDA_LIBRARY_PATH", "");
        // Makes even a nightly compiler refuse unstable features.
        user.set_var("RUSTC_BOOTSTRAP", "-1");
        Ok(user)
    }
}

/// Makes a sysroot that holds only the host's standard library.
fn link_standard_library(shell: &Shell, sysroot: &Path) -> Result<()> {
    let host = cmd!(shell, "rustc --print host-tuple").quiet().read()?;
    let toolchain = PathBuf::from(cmd!(shell, "rustc --print sysroot").quiet().read()?);
    shell.remove_path(sysroot)?;
    let libraries = shell.create_dir(sysroot.join("lib/rustlib"))?;
    let standard = toolchain.join("lib/rustlib").join(&host);
    Ok(std::os::unix::fs::symlink(standard, libraries.join(&host))?)
}
