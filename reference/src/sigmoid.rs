//! The sigmoid of a gate, as docs/patterns.md defines it.

pub(crate) fn sigmoid(gate: f32) -> f32 {
    let x = (-gate).clamp(-32.0, 89.0);
    let n = (f64::from(x) * f64::from(std::f32::consts::LOG2_E)).round_ties_even() as f32;
    let r = (-n).mul_add(-2.121_944_4e-4, (-n).mul_add(355.0 / 512.0, x));
    let factorials = [5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0_f32];
    let series = factorials.iter().fold(0.0_f32, |sum, factorial| sum.mul_add(r, 1.0 / factorial));
    1.0 / (1.0 + (f64::from(series) * f64::from(n).exp2()) as f32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Format;

    /// Below -88 the exponential overflows f32, as it does in PyTorch, and the result is 0.
    #[test]
    fn the_sigmoid_is_within_three_ulps_for_every_16_bit_gate() {
        for format in [Format::F16, Format::Bf16] {
            for gate in (0..1 << 16).map(|bits| format.decode(bits)).filter(|&gate| gate > -87.0) {
                let (found, exact) = (sigmoid(gate), 1.0 / (1.0 + (-f64::from(gate)).exp()));
                assert!(Format::F32.ulps_at(exact, found, exact) < 3.0, "{gate}");
            }
        }
        assert_eq!([-100.0, f32::NEG_INFINITY, f32::INFINITY].map(sigmoid), [0.0, 0.0, 1.0]);
        assert!(sigmoid(f32::NAN).is_nan());
    }
}
