//! Arithmetic for machines that lack its instruction: older GPUs, and the CPU back end.

/// The nearest E4M3, ties to even, saturating at 448.
pub fn round_e4m3(value: f32) -> u8 {
    const FRACTION_BITS: u32 = 23;
    let magnitude = value.abs().min(448.0);
    // Subnormals are spaced like the binade above them, whose exponent is -6.
    let binade = (magnitude.to_bits() >> FRACTION_BITS).max(127 - 6);
    // One ulp of this sum is the spacing of E4M3 around the value, so the addition rounds to E4M3.
    let steps = (magnitude + f32::from_bits((binade + 20) << FRACTION_BITS)).to_bits() % 32;
    let code = value.to_bits() >> 31 << 7 | (8 * (binade - (127 - 6)) + steps);
    if value.is_nan() { 0x7F } else { code as u8 }
}
