//! Prepares the comparison with the peers, so that the GPU machine compiles and fetches nothing.

mod baseline;
mod fatbin;
mod harness;
mod packages;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::folder::Folder;

const SHIM: &str = "liballfuse_shim.so";

pub fn run(shell: &Shell, baseline: Option<&str>) -> Result<()> {
    let cache = Cache(shell.create_dir("target/peer-cache")?);
    let packages = packages::fetch(shell, &cache)?;
    let ggml = packages::fetch_ggml(shell, &cache)?;
    let harness = harness::build(shell, &cache, &packages, &ggml)?;
    let baseline = baseline.map(|at| baseline::build(shell, &cache, at)).transpose()?;
    let shim = build(shell)?;

    let folder = Folder::create(shell, "peer")?;
    folder.add_compressed(&harness, "harness")?;
    folder.add(&shim.with_file_name("compare"), "compare")?;
    folder.add_compressed(&shim, "allfuse.so")?;
    baseline.iter().try_for_each(|shim| folder.add_compressed(shim, "baseline.so"))?;
    shell.copy_file(packages.join(packages::NCCL), &folder.path)?;
    println!("On the GPU machine, run {}", folder.path.join("compare").display());
    Ok(())
}

/// Builds `compare` and the shim in the shell's checkout. Returns the shim, which lies beside `compare`.
fn build(shell: &Shell) -> Result<PathBuf> {
    let crates = ["-p", "allfuse-peer", "-p", "allfuse-shim", "--features=allfuse-shim/cuda"];
    cmd!(shell, "cargo build --profile compare --target-dir target {crates...}").run()?;
    Ok(Path::new("target/compare").join(SHIM))
}

/// Keeps what takes minutes to make, under a hash of all that it is made from.
struct Cache(PathBuf);

impl Cache {
    /// `make` writes a file or a folder at the path that it is given.
    fn get(
        &self,
        name: &str,
        inputs: impl Hash,
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        inputs.hash(&mut hasher);
        let kept = self.0.join(format!("{:016x}", hasher.finish())).join(name);
        if !kept.exists() {
            let scratch = tempfile::tempdir_in(&self.0)?;
            make(&scratch.path().join(name))?;
            std::fs::rename(scratch.keep(), kept.with_file_name(""))?;
        }
        Ok(kept)
    }

    /// An entry's key, for use among another entry's inputs. It survives moving the cache.
    fn key_of<'a>(&self, entry: &'a Path) -> &'a Path {
        entry.strip_prefix(&self.0).unwrap_or(entry)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use anyhow::bail;

    use super::*;

    #[test]
    fn the_cache_keeps_only_finished_work_on_the_same_inputs() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache(folder.path().into());
        let get = |inputs: u8, text: &str| {
            let file = cache.get("file", inputs, |path| Ok(fs::write(path, text)?));
            fs::read_to_string(file.unwrap()).unwrap()
        };
        let interrupted = cache.get("file", 1_u8, |path| {
            fs::write(path, "half")?;
            bail!("interrupted")
        });
        assert!(interrupted.is_err());
        assert_eq!(
            [get(1, "first"), get(1, "again"), get(2, "other")],
            ["first", "first", "other"]
        );
    }
}
