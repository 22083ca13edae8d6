//! Arithmetic for machines that lack its instruction: older GPUs, and the CPU back end.

/// The nearest E4M3, ties to even, saturating at 448.
pub fn round_e4m3(value: f32) -> u8 {
    round_to_byte(value, 448.0, 3, -6)
}

/// The nearest E5M2, ties to even. A finite value saturates at 57,344.
pub fn round_e5m2(value: f32) -> u8 {
    // The code of infinity follows that of the largest number.
    round_to_byte(value, 57_344.0, 2, -14) + u8::from(value.is_infinite())
}

fn round_to_byte(value: f32, largest: f32, fraction_bits: u32, least_exponent: i32) -> u8 {
    const F32_FRACTION_BITS: u32 = 23;
    let (magnitude, first_binade) = (value.abs().min(largest), (127 + least_exponent) as u32);
    // Subnormals are spaced like the binade above them.
    let binade = (magnitude.to_bits() >> F32_FRACTION_BITS).max(first_binade);
    // One ulp of this sum is the format's spacing around the value, so the addition rounds to it.
    let rounder = f32::from_bits((binade + F32_FRACTION_BITS - fraction_bits) << F32_FRACTION_BITS);
    let steps = (magnitude + rounder).to_bits() % 32;
    let code = value.to_bits() >> 31 << 7 | (((binade - first_binade) << fraction_bits) + steps);
    if value.is_nan() { 0x7F } else { code as u8 }
}
