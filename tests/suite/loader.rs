//! The loader cuts the stages that a kernel was not loaded for out of its PTX.
//!
//! The cutting recognises only some of the instructions that the compiler may write. If a new
//! compiler wrote others, every result would still be right, but set-up would be several times slower.

use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::abi::{Constants, Generation};
use allfuse_kernels::collective::ptx_of;
use allfuse_kernels::hardware::specialize::ENTRY;

#[test]
fn most_of_a_kernel_with_every_stage_is_cut() {
    let modules = [
        include_str!("../../host/ptx/bf16.ptx"),
        include_str!("../../host/ptx/f16.ptx"),
        include_str!("../../host/ptx/f32.ptx"),
    ];
    for module in modules {
        let longest = module.split(ENTRY).skip(1).max_by_key(|kernel| kernel.len()).unwrap();
        let (name, _) = longest.split_once('(').unwrap();
        let constants = Constants::new(Generation::HOPPER, 4, Stages::NONE);
        let (before, after) = (longest.len(), ptx_of(module, name, constants).unwrap().len());
        // A third to two fifths are left today. The margin allows for changes to the kernels.
        assert!(after < before / 2, "{name}: {after} of {before} bytes are left");
    }
}
