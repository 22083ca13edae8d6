//! What the INT8 wire makes of an addend.

use crate::Tensor;

impl Tensor {
    /// Rounds each 32 elements of every row to 90ths of their largest magnitude, cut to 9 bits.
    pub fn over_int8_wire(&self, hidden: usize) -> Self {
        let values = Vec::from_iter(self.values());
        let groups = values.chunks(hidden).flat_map(|row| row.chunks(32));
        let rounded = groups.flat_map(|group| {
            let is_finite = group.iter().all(|value| value.is_finite());
            let amax = group.iter().fold(0_f32, |amax, value| amax.max(value.abs()));
            let amax = f32::from_bits(amax.to_bits() & 0xFFFF_8000);
            group.iter().map(move |value| {
                let steps = if amax == 0.0 {
                    0
                } else {
                    (value / amax * 90.0).clamp(-90.0, 90.0).round_ties_even() as i8
                };
                if is_finite { f32::from(steps) * (1.0 / 90.0) * amax } else { f32::NAN }
            })
        });
        Self::from_values(self.format(), rounded)
    }
}
