//! The layouts of the scales. The thread that holds a group's first pack writes its scale.
//!
//! A GEMM reads the padding too, where a stale NaN would spread. So all padding is zeroed.

use super::{BY_BLOCK, BY_TOKEN, block_log};
use crate::abi::stages::{ScaleLayout, Stages};
use crate::abi::{Address, PACK_BYTES, Pack};
use crate::block::Tile;
use crate::hardware::{Element, Target, Thread};

/// The group of one of a thread's packs.
#[derive(Clone, Copy)]
struct Group {
    index: u32,
    /// Whether the pack is the group's first.
    leads: bool,
    /// The number of groups in a row.
    count: u32,
}

/// Writes the scale of this thread's `k`th pack: an f32, or a byte.
pub(super) fn store<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    k: usize,
    scale: u32,
) {
    let (cx, group, layout) = (tile.cx, group_of(tile, k), tile.cx.args.staged.quant.layout);
    if cx.has(Stages::FP8_PACKED) {
        store_packed(tile, group, scale);
    } else if cx.has(Stages::FP8_GROUP) && layout == ScaleLayout::Columns {
        store_columns(tile, group, scale);
    } else if cx.has(BY_BLOCK) && layout != ScaleLayout::Rows {
        store_tiled(tile, k, scale);
    } else if !cx.has(Stages::FP8_STATIC) {
        store_rows(tile, group, scale);
    }
}

fn group_of<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, k: usize) -> Group {
    let (cx, quant, pack) = (tile.cx, &tile.cx.args.staged.quant, tile.index_in_row(k));
    let row_packs = cx.args.tiling.row_packs;
    let (index, first, count) = if cx.has(BY_TOKEN) {
        (0, 0, 1)
    } else if cx.has(BY_BLOCK) {
        let log = block_log(tile);
        (pack >> log, pack >> log << log, row_packs >> log)
    } else {
        let index = quant.per_group.divide(pack);
        (index, index * u32::from(quant.group_packs), quant.per_group.divide(row_packs))
    };
    Group { index, leads: tile.holds(k) & (pack == first), count }
}

/// Stores a scale in the layout `[tokens, groups]`.
fn store_rows<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    group: Group,
    scale: u32,
) {
    let index = u64::from(tile.row) * u64::from(group.count) + u64::from(group.index);
    let to = |bytes| Target::when(group.leads, tile.cx.args.staged.quant.scales + bytes * index);
    // SAFETY: the scales have one for each group of each token.
    unsafe {
        match tile.cx.has(BY_BLOCK) {
            true => tile.cx.thread.store_byte(to(1), scale),
            false => tile.cx.thread.store_word(to(4), scale),
        }
    }
}

/// Stores an f32 in the layout `[groups, tokens]`, with the tokens padded to a multiple of four.
fn store_columns<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    group: Group,
    scale: u32,
) {
    let (thread, address) = (tile.cx.thread, word_in_column(tile, group.index));
    // SAFETY: the group's scale, then the padding that follows the last token's.
    unsafe {
        thread.store_word(Target::when(group.leads, address), scale);
        for i in 1..4 {
            let to = Target::when(group.leads & pads_token(tile, i), address + u64::from(4 * i));
            thread.store_word(to, 0);
        }
    }
}

/// Stores an exponent in the layout `[groups / 4, tokens, 4]`. Groups and tokens are padded to
/// multiples of four, except that the tensor ends with the last token.
fn store_packed<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    group: Group,
    exponent: u32,
) {
    let (thread, Group { index, leads, count }) = (tile.cx.thread, group);
    let address = word_in_column(tile, index / 4) + u64::from(index % 4);
    // SAFETY: the group's byte, then the padding that follows it in the tensor.
    unsafe {
        thread.store_byte(Target::when(leads, address), exponent);
        for i in 1..4 {
            let after_group = leads & (index + 1 == count) & (index % 4 + i < 4);
            let after_token = leads & ((index | 3) + 1 < count) & pads_token(tile, i);
            thread.store_byte(Target::when(after_group, address + u64::from(i)), 0);
            thread.store_byte(Target::when(after_token, address + u64::from(4 * i)), 0);
        }
    }
}

/// The address of the token's word in a column that is padded to a multiple of four.
fn word_in_column<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, column: u32) -> u64 {
    let padded_tokens = tile.cx.args.tiling.rows.next_multiple_of(4);
    let word = u64::from(column) * u64::from(padded_tokens) + u64::from(tile.row);
    tile.cx.args.staged.quant.scales + 4 * word
}

/// Whether this is the last token, and the word `after` words past its own is padding.
fn pads_token<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, after: u32) -> bool {
    let tokens = tile.cx.args.tiling.rows;
    (tile.row + 1 == tokens) & (tile.row + after < tokens.next_multiple_of(4))
}

fn store_tiled<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, k: usize, code: u32) {
    let (word, log) = (TiledWord::new(tile, k), block_log(tile));
    let byte = word.of(tile.row) + u64::from(word.lane >> log);
    let byte = Target::when(word.exists & (word.lane >> log << log == word.lane), byte);
    // SAFETY: the word has a group of this token, so all of it lies in the scales.
    unsafe { tile.cx.thread.store_byte(byte, if tile.holds(k) { code } else { 0 }) };
}

/// Zeroes the padding tokens in the last row of scale tiles. The first tokens share the work.
pub(super) fn pad_tiles<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>) {
    let (cx, tokens) = (tile.cx, tile.cx.args.tiling.rows);
    if !cx.has(BY_BLOCK) || cx.args.staged.quant.layout == ScaleLayout::Rows {
        return;
    }
    let first = |row: u32| row.min(16) * (4 << block_log(tile));
    for k in 0..K {
        let word = TiledWord::new(tile, k);
        let (start, height) = (word.tile_of(tokens), 1 << word.height_log);
        let (used, mut pack) = (tokens & (height - 1), first(tile.row) + word.lane);
        while word.exists & (used != 0) & (pack < height / 4) {
            let address = start + u64::from(pack * PACK_BYTES);
            let is_padding = |i| word.token_at(pack, i) >= used;
            // Word 0 has the pack's lowest token, so if that is padding the whole pack is.
            let is_whole = is_padding(0) & address.is_multiple_of(PACK_BYTES.into());
            // SAFETY: the pack lies in the last row of tiles.
            unsafe {
                cx.thread.store(Target::when(is_whole, address), Pack::ZERO);
                for i in 0..4 {
                    let to = Target::when(is_padding(i) & !is_whole, address + u64::from(4 * i));
                    cx.thread.store_word(to, 0);
                }
            }
            pack += first(tokens);
        }
    }
}

/// Four groups' scale bytes, in `[tokens / height, groups / 4]` tiles with a word for each token. A
/// tile of height 8 has its tokens in order, and one of 128 as `[token % 32, token % 128 / 32]`.
#[derive(Clone, Copy)]
struct TiledWord {
    /// The address of the first tile in the word's column.
    column: Address,
    tiles_across: u32,
    height_log: u32,
    /// This thread's index among the lanes whose four groups make the word.
    lane: u32,
    exists: bool,
}

impl TiledWord {
    /// The word that holds the scale of this thread's `k`th pack.
    fn new<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, k: usize) -> Self {
        let (quant, group) = (&tile.cx.args.staged.quant, group_of(tile, k));
        let is_tall = quant.layout == ScaleLayout::Tiles128;
        let height_log = if is_tall { 128_u32.ilog2() } else { 8_u32.ilog2() };
        let lane = tile.lane & ((4 << block_log(tile)) - 1);
        Self {
            column: quant.scales + (u64::from(group.index / 4 * 4) << height_log),
            tiles_across: group.count.div_ceil(4),
            height_log,
            lane,
            exists: tile.position(k) - lane < tile.len,
        }
    }

    fn of(self, token: u32) -> Address {
        self.tile_of(token) + self.in_tile(token)
    }

    fn tile_of(self, token: u32) -> Address {
        let tiles_above = u64::from(token >> self.height_log) * u64::from(self.tiles_across);
        self.column + ((4 * tiles_above) << self.height_log)
    }

    fn in_tile(self, token: u32) -> u64 {
        (4 * if self.is_tall() { token % 32 * 4 + token % 128 / 32 } else { token % 8 }).into()
    }

    /// The token, within a tile, whose scales are word `i` of the tile's pack number `pack`.
    fn token_at(self, pack: u32, i: u32) -> u32 {
        if self.is_tall() { pack + 32 * i } else { 4 * pack + i }
    }

    fn is_tall(self) -> bool {
        self.height_log == 128_u32.ilog2()
    }
}
