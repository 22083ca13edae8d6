//! The links between GPUs, in words.

use allfuse::Transport;
use itertools::Itertools;

/// Each kind of link with its pairs of GPUs. Rank `r` is on the GPU numbered `ordinals[r]`.
pub fn describe(transport: &Transport, ordinals: &[usize]) -> String {
    let pairs = || (0..ordinals.len()).tuple_combinations();
    let link = |(one, other)| transport.interconnect(one, other).expect("both are ranks");
    if let Ok(kind) = pairs().map(link).all_equal_value() {
        return format!("{kind}: every pair");
    }
    let name = |(one, other): (usize, usize)| format!("{}-{}", ordinals[one], ordinals[other]);
    let list = |kind| {
        format!("{kind}: {}", pairs().filter(|&pair| link(pair) == kind).map(name).join(" "))
    };
    pairs().map(link).unique().map(list).join("; ")
}
