//! How scatters, gathers and summaries deal their rows to blocks.
//!
//! A block takes a *band* of rows in each round, so that one handshake serves a whole buffer. Where
//! ranks own shares, a band holds the same rows of several shares, whose owners then all add at the
//! same time. The next bands hold those rows of the other shares, which keeps every link busy.

/// The bands of a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Bands {
    /// The number of rows in a band. Some may lie past the end of their share or of the tensor.
    pub(crate) rows: u32,
    /// How many bands it takes to hold row `i` of every share.
    pub(crate) per_index: u32,
    /// The number of bands.
    pub count: u32,
    /// How many adjacent rows a band has of each of its shares. Over 1, it has every share.
    pub(crate) depth: u32,
}

/// A tensor's rows, in equal shares. Where no rank owns any, they are all one share.
#[derive(Clone, Copy, Debug)]
pub struct Shares {
    /// The number of shares that have a row.
    pub count: u32,
    /// The number of rows in a share.
    pub rows: u32,
}

impl Bands {
    /// The smallest bands that take the fewest rounds on `clusters`, with at most `most_rows` in each
    /// and `most_depth` of one share. There may be fewer than `clusters`, and that many clusters get
    /// the same bands.
    pub fn new(shares: Shares, clusters: u32, most_rows: u32, most_depth: u32) -> Self {
        let least_per_index = shares.count.div_ceil(most_rows);
        let most_depth = (most_rows / shares.count).clamp(1, most_depth);
        let fewest = least_per_index * shares.rows.div_ceil(most_depth);
        let most = fewest.next_multiple_of(clusters);

        let per_index = (most / shares.rows).clamp(least_per_index, shares.count);
        let (width, depth) = (shares.count.div_ceil(per_index), shares.rows.div_ceil(most));
        let per_index = shares.count.div_ceil(width);
        Self {
            rows: width * depth,
            per_index,
            count: per_index * shares.rows.div_ceil(depth),
            depth,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bands_cover_every_share_in_the_fewest_rounds() {
        for (count, rows) in (1..=9).flat_map(|count| (1..=70).map(move |rows| (count, rows))) {
            for (clusters, most_rows, most_depth) in
                [(1, 4, 4), (7, 2, 1), (16, 4, 1), (33, 16, 16)]
            {
                let on =
                    |clusters| Bands::new(Shares { count, rows }, clusters, most_rows, most_depth);
                let bands @ Bands { per_index, depth, .. } = on(clusters);
                assert!(bands.rows <= most_rows && depth <= most_depth, "{bands:?}");
                assert!(depth == 1 || per_index == 1, "{bands:?}");
                assert!(per_index * bands.rows / depth >= count, "{bands:?}");
                assert!(bands.count / per_index * depth >= rows, "{bands:?}");
                assert_eq!(bands.count.div_ceil(clusters), on(1).count.div_ceil(clusters));
                assert_eq!(on(clusters.min(bands.count)), bands);
            }
        }
    }
}
