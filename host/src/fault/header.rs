//! The codec of the header in which ranks compare their calls.
//!
//! The kernels add the label and the refusals, and know the meaning of nothing but the number.

use allfuse_kernels::abi::Pack;
use allfuse_kernels::abi::fault::Header;
use allfuse_kernels::abi::grouped::MAX_MEMBERS;
use allfuse_kernels::abi::kernel::{MAX_CHANNELS, MAX_CLUSTER_SIZE, MAX_WORLD};
use bitfield_struct::bitfield;

use super::CallInfo;
use crate::call::Recipe;
use crate::plan::{MAX_MEMBER_BYTES, MAX_WARPS, Module, Variant};
use crate::{DType, Op, Plan, Shape};

/// All that follows the call's number. The collective, the element type and the stages are one index
/// into the modules that the ranks have agreed on, so there can be any number of each.
#[bitfield(u128)]
struct Fields {
    #[bits(31)]
    tokens: usize,
    #[bits(18)]
    hidden: usize,
    #[bits(11)]
    module: usize,
    #[bits(8)]
    kernel: usize,
    #[bits(4)]
    warps_less_one: u32,
    #[bits(3)]
    cluster_size_less_one: u32,
    #[bits(8)]
    clusters_less_one: u32,
    is_multicast: bool,
    /// 0 if the input is not registered. A module for any type has no registered input, and puts the
    /// element type here.
    #[bits(9)]
    page_plus_one: u32,
    // The rest is zero in an all-reduce of rows, whose kernels leave it out.
    #[bits(3)]
    op: usize,
    is_member: bool,
    /// A reduce-scatter has no root, and puts 1 here if it is along columns.
    #[bits(7)]
    root: usize,
    #[bits(3)]
    more_tokens: usize,
    /// A call that shares its launch is short, and puts its [`Membership`] here.
    #[bits(16)]
    more_hidden: usize,
    #[bits(5)]
    __: u8,
}

/// A call's place in a launch that it shares. Ranks that differ in any of it would pair the wrong blocks.
#[bitfield(u16)]
pub(crate) struct Membership {
    #[bits(4)]
    index: usize,
    #[bits(4)]
    count_less_one: usize,
    #[bits(8)]
    first_channel: u32,
}

impl Membership {
    pub(crate) fn of(index: usize, count: usize, first_channel: u32) -> Self {
        Self::new()
            .with_index(index)
            .with_count_less_one(count - 1)
            .with_first_channel(first_channel)
    }
}

/// A rank's refused calls, in the word that the kernels add to the header.
#[bitfield(u32)]
pub(crate) struct RefusalDigest {
    count: u16,
    /// A hash of where among the captured calls some were refused. Replays come after the whole
    /// capture, so the count alone would be equal on ranks that had refused different calls.
    #[bits(15)]
    positions: u32,
    /// The handshake's flag.
    __: bool,
}

impl RefusalDigest {
    /// `captured_calls` is how many calls the rank had captured in all, if this one was to be captured.
    pub(crate) fn add(self, captured_calls: Option<u32>) -> Self {
        let position = captured_calls.map_or(0, |calls| calls.wrapping_add(1));
        let hash = self.positions().wrapping_mul(1021).wrapping_add(position);
        self.with_count(self.count().wrapping_add(1))
            .with_positions(hash % (1 << Self::POSITIONS_BITS))
    }
}

/// The bits of the fields in each word. No word uses its top bit, which is the handshake's flag, and
/// the last two also hold the label.
const WORD_BITS: [usize; 5] = [31, 31, 31, 15, 15];

/// The kernel's index in the header of a transfer of messages, which is no row of the table.
const TRANSFER_KERNEL: usize = (1 << Fields::KERNEL_BITS) - 1;

/// The most modules of a communicator.
pub(crate) const MAX_MODULES: usize = 1 << Fields::MODULE_BITS;
/// The most pages of registered memory.
pub(crate) const MAX_PAGES: usize = (1 << Fields::PAGE_PLUS_ONE_BITS) - 1;

const _: () = {
    assert!(
        Fields::OP_OFFSET == 3 * 31 && Fields::MORE_HIDDEN_OFFSET + Fields::MORE_HIDDEN_BITS == 123
    );
    assert!(
        Shape::MAX_TOKENS < 1 << Fields::TOKENS_BITS
            && Shape::MAX_HIDDEN < 1 << Fields::HIDDEN_BITS
    );
    // A flat input has fewer than 2^34 bytes.
    assert!(Fields::TOKENS_BITS + Fields::MORE_TOKENS_BITS == 34);
    assert!(Fields::HIDDEN_BITS + Fields::MORE_HIDDEN_BITS == 34);
    assert!(
        MAX_MEMBERS <= 1 << Membership::INDEX_BITS && MAX_MEMBER_BYTES < 1 << Fields::HIDDEN_BITS
    );
    assert!(Variant::COUNT <= TRANSFER_KERNEL);
    assert!(MAX_WARPS <= 1 << Fields::WARPS_LESS_ONE_BITS);
    assert!(MAX_CLUSTER_SIZE <= 1 << Fields::CLUSTER_SIZE_LESS_ONE_BITS);
    assert!(MAX_CHANNELS <= 1 << Fields::CLUSTERS_LESS_ONE_BITS);
    assert!(Op::ALL.len() <= 1 << Fields::OP_BITS && MAX_WORLD <= 1 << Fields::ROOT_BITS);
};

/// Returns the header's first pack, and the two words that lie beside the label. `module` is the
/// index of the recipe's own.
pub(crate) fn encode(
    number: u32,
    recipe: &Recipe,
    module: usize,
    plan: Plan,
    page: Option<u32>,
) -> (Pack, [u32; 2]) {
    let Shape { tokens, hidden, dtype } = recipe.common_shape();
    let page = if recipe.needs_any_type() { Some(dtype as u32) } else { page };
    let fields = Fields::new()
        .with_tokens(tokens % (1 << Fields::TOKENS_BITS))
        .with_more_tokens(tokens >> Fields::TOKENS_BITS)
        .with_hidden(hidden % (1 << Fields::HIDDEN_BITS))
        .with_more_hidden(hidden >> Fields::HIDDEN_BITS)
        .with_module(module)
        .with_kernel(plan.variant.index())
        .with_warps_less_one(plan.warps - 1)
        .with_cluster_size_less_one(plan.cluster_size - 1)
        .with_clusters_less_one(plan.clusters - 1)
        .with_is_multicast(plan.is_multicast)
        .with_page_plus_one(page.map_or(0, |page| page + 1))
        .with_op(recipe.op as usize)
        .with_root(recipe.root | usize::from(recipe.is_along_columns));
    to_words(number, fields)
}

/// The two words beside the label, for the same call as a member.
pub(crate) fn of_member(call: Pack, more: [u32; 2], membership: Membership) -> [u32; 2] {
    let fields = from_words(call, more).with_is_member(true);
    to_words(0, fields.with_more_hidden(membership.into_bits().into())).1
}

/// What a transfer of messages leaves in a fault's record. No peer compares it.
pub(crate) fn of_transfer(number: u32) -> Pack {
    to_words(number, Fields::new().with_kernel(TRANSFER_KERNEL)).0
}

pub(super) fn is_of_transfer(header: Header) -> bool {
    header.call() == of_transfer(header.call().0[0])
}

fn to_words(number: u32, fields: Fields) -> (Pack, [u32; 2]) {
    let mut rest = fields.into_bits();
    let [a, b, c, d, e] = WORD_BITS.map(|bits| {
        let word = (rest % (1 << bits)) as u32;
        rest >>= bits;
        word
    });
    (Pack([number % (1 << 31), a, b, c]), [d, e])
}

fn from_words(Pack([_, a, b, c]): Pack, [d, e]: [u32; 2]) -> Fields {
    let words = [a, b, c, d, e].into_iter().zip(WORD_BITS);
    Fields::from_bits(words.rfold(0, |rest, (word, bits)| rest << bits | u128::from(word)))
}

/// `None` if the header is none that this communicator could have sent.
pub(super) fn decode(header: Header, modules: &[Module]) -> Option<CallInfo> {
    let call = decode_words(header.call(), header.spans(), modules)?;
    let refusals = RefusalDigest::from_bits(header.refusals()).count().into();
    Some(CallInfo { refusals, label: header.label(), ..call })
}

fn decode_words(call: Pack, more: [u32; 2], modules: &[Module]) -> Option<CallInfo> {
    let fields = from_words(call, more);
    let module @ Module { collective, mut dtype, pattern } = *modules.get(fields.module())?;
    let mut registered_page = fields.page_plus_one().checked_sub(1);
    if module.has_any_type() {
        dtype = *DType::REDUCIBLE.get(registered_page.take()? as usize)?;
    }
    let tokens = fields.more_tokens() << Fields::TOKENS_BITS | fields.tokens();
    let membership = fields.is_member().then(|| Membership::from_bits(fields.more_hidden() as u16));
    let more_hidden = if fields.is_member() { 0 } else { fields.more_hidden() };
    let hidden = more_hidden << Fields::HIDDEN_BITS | fields.hidden();
    Some(CallInfo {
        number: call.0[0],
        refusals: 0,
        label: 0,
        collective,
        shape: Shape::new(tokens, hidden, dtype),
        op: *Op::ALL.get(fields.op())?,
        root: collective.definition().has_root.then_some(fields.root()),
        is_along_columns: !collective.definition().has_root && fields.root() != 0,
        pattern,
        plan: Plan {
            variant: Variant::from_index(fields.kernel())?,
            warps: fields.warps_less_one() + 1,
            cluster_size: fields.cluster_size_less_one() + 1,
            clusters: fields.clusters_less_one() + 1,
            is_multicast: fields.is_multicast(),
        },
        registered_page,
        member: membership.map(|it| (it.index(), it.count_less_one() + 1)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Call, RmsNorm};

    #[test]
    fn the_largest_calls_come_back_from_a_header() {
        let (most, variant) = ((1 << 34) - 1, Variant::from_index(Variant::COUNT - 1).unwrap());
        let plan = Plan {
            variant,
            warps: MAX_WARPS,
            cluster_size: 8,
            clusters: MAX_CHANNELS,
            is_multicast: true,
        };
        let widest = Shape::new(Shape::MAX_TOKENS, Shape::MAX_HIDDEN, DType::F16);
        for (call, root) in [
            (Call::fused(widest, 0, RmsNorm::new(0, 0).pre_norm(0)), None),
            (Call::reduce(most, DType::F32, Op::Min, 71, 0, 0), Some(71)),
            (Call::reduce_scatter(Shape::new(5 << 31, 3, DType::F16), Op::Mean, 0, 0), None),
            (Call::broadcast(most, 64, 0, 0), Some(64)),
        ] {
            let (recipe, page) = (call.recipe(), Some(MAX_PAGES as u32 - 1));
            let (first, more) = encode(7, recipe, MAX_MODULES - 1, plan, page);
            assert!(
                first.0.iter().all(|&word| word < 1 << 31)
                    && more.iter().all(|&word| word < 1 << 15)
            );
            assert_eq!(more == [0; 2], recipe.collective == crate::Collective::AllReduce);
            let found = decode_words(first, more, &vec![Module::of(recipe); MAX_MODULES]).unwrap();
            assert_eq!(
                (found.number, found.shape, found.op, found.root),
                (7, recipe.extent.shape(), recipe.op, root)
            );
            assert_eq!(
                (found.pattern, found.plan, found.registered_page),
                (call.pattern(), plan, page)
            );
        }
    }
}
