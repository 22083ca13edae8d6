//! The PTX that `cargo xtask build-ptx` generates.

use allfuse_kernels::hardware::WORLD_SIZE_MARK;

macro_rules! embed {
    ($($module:literal),* $(,)?) => {
        &[$(($module, include_str!(concat!("../../../ptx/", $module, ".ptx")))),*]
    };
}

const MODULES: &[(&str, &str)] =
    embed!["bf16_norm", "bf16_sum", "f16_norm", "f16_sum", "f32_norm", "f32_sum", "harness"];

/// A module's text with the world size as a constant, so that the driver unrolls the loops over
/// the ranks. One committed kernel thus serves every size as if written for it.
pub(super) fn specialised(module: &str, world_size: u32) -> String {
    let (_, ptx) = MODULES.iter().find(|(name, _)| *name == module).expect("an embedded module");
    ptx.replace(WORLD_SIZE_MARK, &format!("{world_size}; //"))
}
