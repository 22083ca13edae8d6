//! Our crates as a user outside the checkout gets them: as packages, or from a git URL.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, TempDir, cmd};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The most that a user should have to download for one package, PTX included.
const MAX_PACKAGE_BYTES: u64 = 6_000_000;

/// A folder outside the checkout, with unpacked packages and a repository of the working tree.
pub struct Outside {
    folder: TempDir,
    packages: Vec<&'static str>,
}

#[derive(Clone, Copy, PartialEq, strum::Display, strum::VariantArray)]
pub enum Source {
    #[strum(to_string = "the packages")]
    Packages,
    #[strum(to_string = "a git URL")]
    Git,
}

impl Outside {
    /// Makes the repository, and unpacks the packages of the library, its kernels and its emulator.
    pub fn new(shell: &Shell) -> Result<Self> {
        let mut outside = Self { folder: shell.create_temp_dir()?, packages: Vec::new() };
        outside.snapshot(shell)?;
        outside.unpack(shell, ".", &["allfuse-kernels", "allfuse-emulator", "allfuse"])?;
        Ok(outside)
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Packages and unpacks these crates of a workspace. The later builds on them verify them.
    pub fn unpack(&mut self, shell: &Shell, workspace: &str, names: &[&'static str]) -> Result<()> {
        let (to, selected) = (self.path(), names.iter().map(|name| format!("--package={name}")));
        // A lock file would need the packages that they depend on to be published.
        let flags = ["--quiet", "--allow-dirty", "--no-verify", "--exclude-lockfile"];
        cmd!(shell, "cargo package {flags...} --manifest-path {workspace}/Cargo.toml --target-dir {to} {selected...}").run()?;
        for name in names {
            let archive = to.join(format!("package/{name}-{VERSION}.crate"));
            let bytes = archive.metadata()?.len();
            println!("{name}: {} KiB", bytes >> 10);
            ensure!(bytes <= MAX_PACKAGE_BYTES, "{name} exceeds {MAX_PACKAGE_BYTES} bytes");
            cmd!(shell, "tar -xzmf {archive} -C {to}").quiet().run()?;
            for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
                ensure!(self.package(name).join(file).is_file(), "{name} lacks {file}");
            }
        }
        self.packages.extend(names);
        Ok(())
    }

    pub fn package(&self, name: &str) -> PathBuf {
        self.path().join(format!("{name}-{VERSION}"))
    }

    pub fn url(&self) -> String {
        format!("file://{}/repository", self.path().display())
    }

    /// A manifest's line for one of our crates.
    pub fn dependency(&self, name: &str, source: Source) -> String {
        match source {
            Source::Packages => format!("{name}.path = {:?}\n", self.package(name)),
            Source::Git => format!("{name}.git = {:?}\n", self.url()),
        }
    }

    /// A shell in a new folder. With `Source::Packages`, our packages replace the registry's there.
    pub fn home(&self, name: &str, source: Source) -> Result<Shell> {
        let user = Shell::new()?;
        user.remove_path(self.path().join(name))?;
        user.change_dir(user.create_dir(self.path().join(name))?);
        if source == Source::Packages {
            let libraries = ["allfuse-kernels", "allfuse-emulator", "allfuse", "allfuse-reference"];
            let patched = self.packages.iter().filter(|name| libraries.contains(name));
            let lines: String = patched.map(|name| self.dependency(name, source)).collect();
            user.write_file(".cargo/config.toml", format!("[patch.crates-io]\n{lines}"))?;
        }
        Ok(user)
    }

    /// Commits the working tree to a new repository.
    fn snapshot(&self, shell: &Shell) -> Result<()> {
        let repository = self.path().join("repository");
        cmd!(shell, "git init --quiet --bare {repository}").quiet().run()?;
        let author = "-c user.name=xtask -c user.email= -c commit.gpgsign=false";
        for step in ["add --all".into(), format!("{author} commit --quiet --no-verify -m snapshot")]
        {
            let step = step.split(' ');
            cmd!(shell, "git --git-dir {repository} --work-tree . {step...}").quiet().run()?;
        }
        Ok(())
    }
}

/// The manifest of a new crate. `rest` begins with its dependencies.
pub fn manifest(rest: &str) -> String {
    format!("[package]\nname = 'newcomer'\nedition = '2024'\n[dependencies]\n{rest}")
}

/// The first example on a crate's front page, as a program.
pub fn first_example(library: &str) -> Result<String> {
    let example = library.split("```").nth(1).context("the front page has no example")?;
    let lines = example.lines().skip(1);
    let lines = lines.map(|line| line.trim_start_matches("//!").trim_start_matches(" # "));
    Ok(lines.collect::<Vec<_>>().join("\n"))
}
