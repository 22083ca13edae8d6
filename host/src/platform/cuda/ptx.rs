//! The PTX that `cargo xtask build-ptx` generates, and its compilation by the driver.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use allfuse_kernels::hardware::Constants;
use cust::link::Linker;
use parking_lot::Mutex;

use super::context::Context;
use super::driver::failed;
use crate::Result;

macro_rules! embed {
    ($($module:literal),* $(,)?) => {
        &[$(($module, include_str!(concat!("../../../ptx/", $module, ".ptx")))),*]
    };
}

const MODULES: &[(&str, &str)] = embed![
    "bf16_norm",
    "bf16_staged",
    "bf16_sum",
    "f16_norm",
    "f16_staged",
    "f16_sum",
    "f32_norm",
    "f32_staged",
    "f32_sum",
    "harness"
];

pub(super) static CHECKSUM: LazyLock<u32> = LazyLock::new(|| {
    let mut hasher = crc32fast::Hasher::new();
    MODULES.iter().for_each(|(_, ptx)| hasher.update(ptx.as_bytes()));
    hasher.finalize()
});

const ENTRY: &str = ".visible .entry ";

/// One kernel's machine code. Ranks of a process that ask for the same wait for the first.
///
/// Unlike its module loader, the driver's linker compiles on several threads at once.
pub(super) fn compile(context: &Context, kernel: &str, constants: Constants) -> Result<Arc<[u8]>> {
    type Key = (String, [(&'static str, u32); 2], (i32, i32));
    type Cubin = Arc<Mutex<Option<Arc<[u8]>>>>;
    static COMPILED: LazyLock<Mutex<HashMap<Key, Cubin>>> = LazyLock::new(Mutex::default);

    let key = (kernel.to_owned(), constants.marks(), context.compute_capability()?);
    let cubin = Arc::clone(COMPILED.lock().entry(key).or_default());
    let mut cubin = cubin.lock();
    if let Some(cubin) = &*cubin {
        return Ok(Arc::clone(cubin));
    }
    let compiled = context.whole().enter(|_| {
        let link = Linker::new().and_then(|mut linker| {
            linker.add_ptx(specialised(kernel, constants))?;
            linker.complete()
        });
        link.map_err(failed("compiling the PTX"))
    })?;
    Ok(Arc::clone(cubin.insert(compiled.into())))
}

/// A module of one kernel, with its constants filled in so that the driver unrolls the loops over
/// the ranks and drops the unused stages.
fn specialised(kernel: &str, constants: Constants) -> String {
    let (module, _) = kernel.split_once("__").expect("a kernel's name starts with its module");
    let (_, ptx) = MODULES.iter().find(|(name, _)| *name == module).expect("an embedded module");
    let mut parts = ptx.split(ENTRY);
    let preamble = parts.next().unwrap_or_default();
    let is_it = |entry: &&str| entry.split_once('(').is_some_and(|(name, _)| name == kernel);
    let entry = parts.find(is_it).expect("a kernel of the catalog");
    let fill = |ptx: String, (mark, value)| ptx.replace(mark, &format!("{value}; //"));
    // The linker reads up to a NUL.
    constants.marks().into_iter().fold([preamble, ENTRY, entry, "\0"].concat(), fill)
}
