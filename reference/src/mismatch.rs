//! The error of a wrong output, and the exact comparisons.

use crate::Tensor;

/// An output that breaks the contract, with the first element at which it does.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Mismatch(pub(crate) String);

/// Demands every bit of the tensor called `name`, but for the payloads of NaNs.
pub fn check_exact(name: &str, found: &Tensor, exact: &Tensor) -> Result<(), Mismatch> {
    let len = exact.len();
    if (found.len(), found.format()) != (len, exact.format()) {
        return Err(Mismatch(format!("{name} has {found:?}, not {len} {} values", exact.format())));
    }
    let describe =
        |index| (format!("{name}[{index}]"), found.describe(index), exact.describe(index));
    check_each(len, |index| found.same_element(exact, index), describe)
}

/// Demands every byte of the tensor called `name`.
pub fn check_bytes(name: &str, found: &[u8], exact: &[u8]) -> Result<(), Mismatch> {
    let len = exact.len();
    if found.len() != len {
        return Err(Mismatch(format!("{name} has {} bytes, not {len}", found.len())));
    }
    let hex = |byte: u8| format!("{byte:#04x}");
    let describe = |index| (format!("{name}[{index}]"), hex(found[index]), hex(exact[index]));
    check_each(len, |index| found[index] == exact[index], describe)
}

/// Fails unless all `len` elements are right. `describe` gives an element's name, what it is, and
/// what it must be.
pub(crate) fn check_each(
    len: usize,
    is_right: impl Fn(usize) -> bool,
    describe: impl Fn(usize) -> (String, String, String),
) -> Result<(), Mismatch> {
    let mut wrong = (0..len).filter(|&index| !is_right(index));
    let Some((element, found, exact)) = wrong.next().map(describe) else { return Ok(()) };
    let count = wrong.count() + 1;
    Err(Mismatch(format!("{element} is {found}, but must be {exact}; {count} of {len} are wrong")))
}
