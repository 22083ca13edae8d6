//! The PTX that `cargo xtask build-ptx` generates, and its compilation by the driver.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use allfuse_kernels::abi::Constants;
use allfuse_kernels::collective::ptx_of;
use parking_lot::Mutex;

use super::context::Context;
use super::linker;
use crate::platform::Entry;
use crate::threads::each_on_a_thread;
use crate::{Error, Result};

macro_rules! embed {
    ($($module:literal),* $(,)?) => {
        &[$(($module, include_str!(concat!("../../../ptx/", $module, ".ptx")))),*]
    };
}

/// The PTX of each module. A build without a CUDA feature leaves these megabytes out.
const MODULES: &[(&str, &str)] = match cfg!(any(feature = "cuda", feature = "cuda-dynamic")) {
    true => embed!["admission", "bf16", "f16", "f32", "grouped", "harness", "messages"],
    false => &[],
};

pub(super) static CHECKSUM: LazyLock<u32> = LazyLock::new(|| {
    let mut hasher = crc32fast::Hasher::new();
    MODULES.iter().for_each(|(_, ptx)| hasher.update(ptx.as_bytes()));
    hasher.finalize()
});

/// Each kernel's machine code. The driver's linker works in parallel, and its module loader does not.
pub(super) fn compile_all(context: &Arc<Context>, entries: &[Entry]) -> Result<Vec<Arc<[u8]>>> {
    each_on_a_thread(entries, |entry| compile(context, entry))
}

/// A process compiles a kernel once, and other ranks wait for the result.
fn compile(context: &Arc<Context>, entry: &Entry) -> Result<Arc<[u8]>> {
    /// The key has the compute capability, since ranks may load the same PTX on different GPUs.
    type Key = (Entry, (i32, i32));
    type Cubin = Arc<Mutex<Option<Arc<[u8]>>>>;
    static COMPILED: LazyLock<Mutex<HashMap<Key, Cubin>>> = LazyLock::new(Mutex::default);

    let key = (entry.clone(), context.gpu.compute_capability()?);
    let cubin = Arc::clone(COMPILED.lock().entry(key).or_default());
    let mut cubin = cubin.lock();
    if let Some(cubin) = &*cubin {
        return Ok(Arc::clone(cubin));
    }
    let ptx = specialized(&entry.name, entry.constants)?;
    let compiled = context.whole().enter(|driver| linker::compile(driver, &entry.name, &ptx))?;
    Ok(Arc::clone(cubin.insert(compiled.into())))
}

fn specialized(kernel: &str, constants: Constants) -> Result<String> {
    let (module, _) = kernel.split_once("__").expect("a kernel's name starts with its module");
    let (_, ptx) = MODULES.iter().find(|(name, _)| *name == module).expect("an embedded module");
    let ptx = ptx_of(ptx, kernel, constants);
    let refuse = |cause| Error::UnsupportedDevice { reason: format!("{kernel}: {cause}") };
    // The linker reads up to a NUL.
    Ok(ptx.map_err(refuse)? + "\0")
}
