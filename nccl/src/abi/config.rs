//! `ncclConfig_t` and `ncclCollConfig_t`.

use allfuse::Config;

use crate::error::{Error, Result};
use crate::lifetime::Mode;
use crate::settings;

pub(super) const MAGIC: u32 = 0xcafe_beef;
const UNSET: i32 = i32::MIN;

/// The start of `ncclConfig_t`, which only ever grows. Its later fields tune NCCL's internals.
#[repr(C)]
pub(super) struct NcclConfig {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
    /// This field and the later ones came with NCCL 2.17.
    cga_cluster_size: i32,
    min_ctas: i32,
    max_ctas: i32,
}

/// Adds what `nccl` asks for to `config` and `mode`. As in NCCL, the environment has the last word.
///
/// # Safety
/// `nccl` is null, or points to an `ncclConfig_t` of any version.
pub(super) unsafe fn apply(
    nccl: *const NcclConfig,
    config: Config,
    mode: Mode,
) -> Result<(Config, Mode)> {
    let forced_mode = settings::mode()?;
    if nccl.is_null() {
        return Ok((config, forced_mode.unwrap_or(mode)));
    }
    // SAFETY: every version has these fields.
    let (size, magic, blocking) = unsafe { ((*nccl).size, (*nccl).magic, (*nccl).blocking) };
    if magic != MAGIC {
        return Err(Error::argument("`config` was not made by NCCL_CONFIG_INITIALIZER"));
    }
    let mode = match blocking {
        UNSET | 1 => Mode::Blocking,
        0 => Mode::NonBlocking,
        _ => return Err(Error::argument(format!("`blocking` is {blocking}; it must be 0 or 1"))),
    };
    // SAFETY: the struct's `size` says that it has the field.
    let config = match (size >= size_of::<NcclConfig>()).then(|| unsafe { (*nccl).max_ctas }) {
        None | Some(UNSET) => config,
        Some(blocks @ 1..) => config.max_sms(blocks as usize),
        Some(other) => {
            return Err(Error::argument(format!("`maxCTAs` is {other}; it must be above 0")));
        }
    };
    Ok((config, forced_mode.unwrap_or(mode)))
}

/// `ncclCollConfig_t`, which only ever grows.
#[repr(C)]
pub(super) struct CollectiveConfig {
    size: usize,
    magic: u32,
    version: u32,
    /// These tune NCCL's internals, or are for its profilers.
    hints: [u64; 6],
    /// This field came with NCCL 2.32.
    launch_completion_event: *const std::ffi::c_void,
}

/// Refuses a collective's config if it asks for more than hints.
///
/// # Safety
/// `nccl` is null, or points to an `ncclCollConfig_t` of any version.
pub(super) unsafe fn check_for_collective(nccl: *const CollectiveConfig) -> Result<()> {
    // SAFETY: every version has the first fields, and its `size` says whether it has the last.
    unsafe {
        if nccl.is_null() {
            Ok(())
        } else if (*nccl).magic != MAGIC {
            Err(Error::argument("`config` was not made by NCCL_COLLCONFIG_INITIALIZER"))
        } else if (*nccl).size >= size_of::<CollectiveConfig>()
            && !(*nccl).launch_completion_event.is_null()
        {
            Err(Error::usage("allfuse records no `launchCompletionEvent`"))
        } else {
            Ok(())
        }
    }
}
