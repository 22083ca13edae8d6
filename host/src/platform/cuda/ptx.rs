//! The PTX that `cargo xtask build-ptx` generates.

use allfuse_kernels::hardware::Constants;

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

/// A module's text with its constants filled in, so that the driver unrolls the loops over the ranks
/// and drops the unused stages.
pub(super) fn specialised(module: &str, constants: Constants) -> String {
    let (_, ptx) = MODULES.iter().find(|(name, _)| *name == module).expect("an embedded module");
    let fill = |ptx: String, (mark, value)| ptx.replace(mark, &format!("{value}; //"));
    constants.marks().into_iter().fold(ptx.to_string(), fill)
}
