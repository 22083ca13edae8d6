//! From scales that lie token by token to the other layouts. All padding is zero.

/// Packs the exponents of each four groups into a column of words, one for each token.
pub(crate) fn pack(exponents: &[u8], groups: usize) -> Vec<u8> {
    let mut packed = Vec::new();
    for first in (0..groups).step_by(4) {
        packed.resize(packed.len().next_multiple_of(16), 0);
        for row in exponents.chunks(groups) {
            packed.extend((first..first + 4).map(|group| row.get(group).unwrap_or(&0)));
        }
    }
    packed
}

/// Lays the scales out in tiles of 128 tokens by 4 groups.
pub(crate) fn swizzle(codes: &[u8], groups: usize) -> Vec<u8> {
    let order = (0..32).flat_map(|row| [row, row + 32, row + 64, row + 96]);
    tile(codes, groups, &Vec::from_iter(order))
}

/// Lays the scales out in tiles of 8 tokens by 4 groups.
pub(crate) fn swizzle_8x4(codes: &[u8], groups: usize) -> Vec<u8> {
    tile(codes, groups, &[0, 1, 2, 3, 4, 5, 6, 7])
}

/// Each group's f32 scales become a column, padded to four tokens.
pub(crate) fn columns(bytes: &[u8], groups: usize) -> Vec<u8> {
    let mut columns = Vec::new();
    for group in 0..groups {
        columns.extend(bytes.chunks(4).skip(group).step_by(groups).flatten());
        columns.resize(columns.len().next_multiple_of(16), 0);
    }
    columns
}

/// Lays the scales out in tiles of 4 groups. `order` lists a tile's tokens as they lie in memory.
fn tile(codes: &[u8], groups: usize, order: &[usize]) -> Vec<u8> {
    let mut swizzled = Vec::new();
    for rows in codes.chunks(order.len() * groups) {
        let rows: Vec<_> = rows.chunks(groups).collect();
        for first in (0..groups).step_by(4) {
            for &row in order {
                let code = |group| rows.get(row).and_then(|row| row.get(group)).copied();
                swizzled.extend((first..first + 4).map(|group| code(group).unwrap_or(0)));
            }
        }
    }
    swizzled
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layouts_follow_their_formulas() {
        let (tokens, groups) = (131, 6);
        let codes: Vec<_> = (0..tokens * groups).map(|index| (index % 251) as u8).collect();
        let (packed, swizzled) = (pack(&codes, groups), swizzle(&codes, groups));
        assert_eq!((packed.len(), swizzled.len()), (4 * (132 + 131), 256 * 8));
        let (low, floats) = (swizzle_8x4(&codes, groups), codes.iter().flat_map(|&code| [code; 4]));
        let columns = columns(&Vec::from_iter(floats), groups);
        assert_eq!((low.len(), columns.len()), (136 * 8, 4 * 6 * 132));
        for (index, &code) in codes.iter().enumerate() {
            let (m, g) = (index / groups, index % groups);
            assert_eq!(packed[4 * (g / 4 * 132 + m) + g % 4], code);
            assert_eq!(low[32 * (m / 8 * 2 + g / 4) + 4 * (m % 8) + g % 4], code);
            assert_eq!(columns[4 * (g * 132 + m)], code);
            let tile = m / 128 * 2 + g / 4;
            assert_eq!(swizzled[512 * tile + 16 * (m % 32) + 4 * (m % 128 / 32) + g % 4], code);
        }
    }
}
