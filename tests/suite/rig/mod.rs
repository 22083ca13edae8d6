//! What the tests stand on. Everything here panics on failure.

mod buffers;
mod demands;
mod flights;
mod group;
mod job;
mod machine;
mod staged;
mod strategies;
mod turn;

use allfuse::{DType, Plan};
use allfuse_reference::Format;

pub use buffers::{Buffers, Download, GUARD_BYTES, Home, POISON};
pub use demands::Demands;
pub use group::{Group, Mode, Rank};
pub use job::{Job, Place, Role};
pub use machine::Machine;
pub use staged::Staged;
pub use strategies::STRATEGIES;
pub use turn::aside;

/// The way that a plan's data travels, such as `two-stage pull`. `Strategy::Pull` has several.
pub fn path(plan: Plan) -> String {
    plan.to_string().split(" on ").next().unwrap().to_owned()
}

pub fn dtype(format: Format) -> DType {
    match format {
        Format::F16 => DType::F16,
        Format::Bf16 => DType::Bf16,
        Format::F32 => DType::F32,
    }
}
pub use flights::{Scratch, on_both_transports};
