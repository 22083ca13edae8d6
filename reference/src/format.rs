//! The element types, as number formats.

use half::{bf16, f16};

/// A binary floating-point format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Format {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// IEEE single precision.
    F32,
}

impl Format {
    /// Every format.
    pub const ALL: [Self; 3] = [Self::F16, Self::Bf16, Self::F32];

    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }

    /// The elements in 16 bytes, of which a row is a whole number.
    pub const fn per_pack(self) -> usize {
        16 / self.bytes()
    }

    /// How far, in ulps, `normed` may lie from its float64 evaluation.
    pub const fn tolerance(self) -> f64 {
        match self {
            Self::F16 | Self::Bf16 => 1.0,
            Self::F32 => 8.0,
        }
    }

    /// The bits of the nearest element, ties to even.
    pub(crate) fn encode(self, value: f32) -> u32 {
        match self {
            Self::F16 => f16::from_f32(value).to_bits().into(),
            Self::Bf16 => bf16::from_f32(value).to_bits().into(),
            Self::F32 => value.to_bits(),
        }
    }

    pub(crate) fn decode(self, bits: u32) -> f32 {
        match self {
            Self::F16 => f16::from_bits(bits as u16).to_f32(),
            Self::Bf16 => bf16::from_bits(bits as u16).to_f32(),
            Self::F32 => f32::from_bits(bits),
        }
    }

    /// The nearest element.
    pub(crate) fn round(self, value: f32) -> f32 {
        self.decode(self.encode(value))
    }

    /// The distance from `exact`, in units of this format's spacing at `unit`. A NaN is infinitely
    /// far from any number, and an infinity stands for every value too large to hold.
    pub(crate) fn ulps_at(self, unit: f64, found: f32, exact: f64) -> f64 {
        if found.is_nan() || exact.is_nan() {
            return if found.is_nan() && exact.is_nan() { 0.0 } else { f64::INFINITY };
        }
        let (fraction_bits, max_exponent) = match self {
            Self::F16 => (10, 15),
            Self::Bf16 => (7, 127),
            Self::F32 => (23, 127),
        };
        let overflow = power_of_two(max_exponent + 1);
        let [found, exact] = [found.into(), exact].map(|x: f64| x.clamp(-overflow, overflow));
        let exponent = (unit.abs().to_bits() >> 52) as i64 - 1023;
        let spacing = power_of_two(exponent.clamp(1 - max_exponent, max_exponent) - fraction_bits);
        (found - exact).abs() / spacing
    }
}

fn power_of_two(exponent: i64) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use super::Format::{self, Bf16, F16, F32};

    impl Format {
        fn ulps(self, found: f32, exact: f64) -> f64 {
            self.ulps_at(exact, found, exact)
        }
    }

    #[test]
    fn neighbours_are_one_ulp_apart() {
        for (format, bits) in [(F16, 0x3c00), (F16, 0), (Bf16, 0xc380), (Bf16, 1), (F32, 1 << 23)] {
            assert_eq!(format.ulps(format.decode(bits + 1), format.decode(bits).into()), 1.0);
        }
    }

    #[test]
    fn only_a_nan_is_near_a_nan_and_only_an_overflow_near_infinity() {
        assert_eq!(Bf16.ulps(f32::NAN, f64::NAN), 0.0);
        assert_eq!(Bf16.ulps(f32::NAN, 1.0), f64::INFINITY);
        assert_eq!(Bf16.ulps(1.0, f64::NAN), f64::INFINITY);
        assert_eq!(F16.ulps(f32::INFINITY, 1e9), 0.0);
        assert!(F16.ulps(f32::INFINITY, 65_000.0) > 1.0);
        assert!(F16.ulps(f32::NEG_INFINITY, 1e9) > 1.0);
    }
}
