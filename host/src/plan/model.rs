//! What each path should cost on the link between the ranks, for shapes that have not been tuned.

use allfuse_kernels::abi::PACK_BYTES;
use allfuse_kernels::abi::kernel::MAX_LOADS;
use allfuse_kernels::abi::needs::{Adder, Buffers, MAX_DATA_THREADS, Needs};

use super::Link;

/// What one GPU's L2 cache takes in and gives out, beside the tensors that every path moves. These
/// are fitted to the times of every plan on an H100.
const STORED_BYTES_PER_NS: u64 = 4250;
const LOADED_BYTES_PER_NS: u64 = 14_000;
/// A flagged round has nothing else to do while it adds each rank's tile. Fitted on an H200.
const FLAGGED_ADDEND_NS: u64 = 500;
/// With stages a thread holds half the packs, and a pipeline of two stages takes this many more hops to
/// fill. Fitted on an H100.
const FILLING_HOPS: u64 = 3;
/// Starting the copy engines, and their first piece's way out and in, take as long as this many hops.
const COPY_HOPS: u64 = 40;

/// The ranks, as far as the model knows them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fabric {
    pub link: Link,
    pub ranks: u64,
    pub sm_count: u64,
}

/// What a call gives a path to exchange.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    /// A rank's bytes. Where shares take one hop, those of a share.
    pub bytes: u64,
    pub is_registered: bool,
    /// Whether it has stages, which give each row to one cluster.
    pub has_rows: bool,
    /// The rounds of its grid, if that is known. Rows that fill no block take more than their bytes need.
    pub rounds: u64,
}

/// What a path asks of one rank.
struct Demand {
    /// The handshakes that the data waits for.
    handshakes: u64,
    hops: u64,
    stored_bytes: u64,
    loaded_bytes: u64,
}

impl Fabric {
    /// The time of an exchange. What all paths share, such as the launch, is left out.
    pub(super) fn nanoseconds(self, needs: Needs, load: Load) -> u64 {
        let (Self { link, ranks, .. }, bytes) = (self, load.bytes);
        let Demand { handshakes, hops, stored_bytes, loaded_bytes } = self.demand(needs, load);
        let in_cache = stored_bytes / STORED_BYTES_PER_NS + loaded_bytes / LOADED_BYTES_PER_NS;
        let from_peers = (ranks - 1) * if needs.has_second_hop { 2 * bytes / ranks } else { bytes };
        let moving = match link {
            Link::OneGpu => ranks * in_cache,
            _ => in_cache + from_peers / link.bytes_per_ns(needs.buffers),
        };
        // Flagged one-shot has a handshake a round. Through host memory the bus hides the adding.
        let adds_in_turn = (needs.buffers, needs.adder) == (Buffers::Flagged, Adder::EveryRank)
            && link != Link::HostMemory;
        let adding = if adds_in_turn { handshakes * ranks * FLAGGED_ADDEND_NS } else { 0 };
        handshakes * link.handshake_ns() + hops * link.hop_ns() + moving + adding
    }

    fn demand(self, needs: Needs, load: Load) -> Demand {
        let (Self { ranks, sm_count, .. }, bytes) = (self, load.bytes);
        let (peers, slice, copies) = (ranks - 1, bytes / ranks, u64::from(!load.is_registered));
        // In a round an SM moves this many packs for each of 512 threads.
        let bytes_a_round = |packs| sm_count * u64::from(MAX_DATA_THREADS * PACK_BYTES) * packs;
        let rounds = |packs| bytes.div_ceil(bytes_a_round(packs)).max(load.rounds);
        // Outside a pipeline, the fence between two rounds counts as one more hop.
        let in_turn = |hops: u64, packs| ((hops + 1) * rounds(packs)).saturating_sub(1);
        // Through host memory, later rounds wait while other blocks' packs are on their way.
        let flagged = |packs| if self.link == Link::HostMemory { 1 } else { rounds(packs).max(1) };
        let trips = |loads: u64| loads.div_ceil(MAX_LOADS as u64);
        // On many ranks a flagged scatter loads four rows of its band in turn, and adds four runs in turn.
        let scatter_trips = if trips(4 * ranks) > 1 { 4 + 4 } else { 1 };

        // A slot or a staging buffer is stored to twice: to fill it and to clear it.
        let (handshakes, hops, stored_bytes, loaded_bytes) = match (needs.buffers, needs.adder) {
            (Buffers::Lamport, Adder::RunOwner) => {
                // On one GPU a plain sum's next loads hide the fence.
                let hides_fence = !load.has_rows && self.link == Link::OneGpu;
                let hops = if hides_fence { 2 * rounds(2) } else { in_turn(2, 2) };
                (0, hops, 4 * peers * slice, 2 * peers * slice)
            }
            // Between the hops, a row's owner loads its residual and takes its norm.
            (Buffers::Lamport, Adder::RowOwner) if needs.has_second_hop => {
                (0, in_turn(4, 2), 4 * peers * slice, 2 * peers * slice)
            }
            (Buffers::Lamport, Adder::EveryRank | Adder::RowOwner) => {
                (0, in_turn(1, 2), 2 * peers * bytes, peers * bytes)
            }
            (Buffers::Lamport, _) => (0, 1, 2 * peers * bytes, peers * bytes),
            (Buffers::Staging, Adder::EveryRank) => {
                (0, 1 + in_turn(1 + trips(2 * ranks), 2), 2 * bytes, peers * bytes)
            }
            (Buffers::Staging, _) => {
                let hops = in_turn(3 + trips(ranks) * 4u64.div_ceil(ranks), 4);
                (0, hops, 2 * bytes, 2 * peers * slice)
            }
            (Buffers::Ring, Adder::EveryRank) => {
                (2, trips(4 * ranks) * rounds(4), copies * bytes, ranks * bytes)
            }
            (Buffers::Ring, Adder::Nobody) => {
                (3, trips(4 * peers) * rounds(4), bytes, peers * bytes)
            }
            (Buffers::Ring, _) => {
                let is_slow = load.has_rows && self.link == Link::OneGpu;
                let filling = if is_slow { FILLING_HOPS } else { 0 };
                let hops = filling + (trips(ranks) + 1) * rounds(4);
                (2 + copies, hops, copies * bytes + slice, 2 * bytes)
            }
            (Buffers::Flagged, Adder::EveryRank) => (flagged(2), flagged(2), bytes, peers * bytes),
            (Buffers::Flagged, Adder::RunOwner) => {
                (flagged(2) + 1, 2 * flagged(2), bytes, 2 * peers * slice)
            }
            (Buffers::Flagged, _) if needs.has_second_hop => {
                (2 * flagged(8), (scatter_trips + 1) * flagged(8), bytes, 2 * peers * slice)
            }
            // Two blocks share an SM, and each fills a buffer with a band.
            (Buffers::Flagged, Adder::RowOwner | Adder::Nobody)
                if self.link != Link::HostMemory =>
            {
                let trips = if needs.moves_bytes() { trips(4 * peers) } else { scatter_trips };
                (flagged(8), trips * flagged(4), bytes, peers * bytes)
            }
            (Buffers::Flagged, _) => (1, 1, bytes, peers * bytes),
            (Buffers::Copied, _) => (1, COPY_HOPS, 2 * ranks * bytes, 2 * ranks * bytes),
        };
        Demand { handshakes, hops, stored_bytes, loaded_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{Module, Path, Route, Variant, Wire};
    use crate::{DType, Pattern};

    /// The paths that win in turn for 1 to 8192 tokens of 16 KiB, each with its first token count.
    fn winners(fabric: Fabric, is_registered: bool) -> Vec<(u64, &'static str)> {
        let winner = |tokens: u64| {
            let load = Load { bytes: tokens << 14, is_registered, ..Load::default() };
            let cost = |path: &Path| fabric.nanoseconds(path.needs, load);
            let variants = Route { link: fabric.link, wire: Wire::Raw, has_copy_engines: true }
                .variants(Module::all_reduce(DType::Bf16, Pattern::fused()));
            (tokens, variants.map(Variant::path).min_by_key(cost).unwrap().name)
        };
        let mut winners: Vec<_> = (0..=13).map(|log| winner(1 << log)).collect();
        winners.dedup_by_key(|(_, path)| *path);
        winners
    }

    #[test]
    fn over_nvlink_latency_decides_short_inputs_and_traffic_long_ones() {
        let fabric = |ranks| Fabric { link: Link::NvLink, ranks, sm_count: 132 };
        assert_eq!(winners(fabric(2), false), [(1, "one-shot"), (512, "one-stage pull")]);
        let eight = [
            (1, "one-shot"),
            (8, "two-shot"),
            (256, "two-stage posted pull"),
            (512, "two-stage pull"),
        ];
        assert_eq!(winners(fabric(8), false), eight);
        assert_eq!(winners(fabric(8), true).last().unwrap().1, "two-stage pull");
    }

    #[test]
    fn over_pcie_two_hops_win_as_soon_as_they_save_bytes() {
        let winners = |link: Link, ranks| {
            winners(Fabric { link, ranks, sm_count: link.most_blocks().into() }, false)
        };
        assert_eq!(winners(Link::Pcie, 2), [(1, "one-shot")]);
        assert_eq!(winners(Link::Pcie, 4), [(1, "one-shot"), (2, "two-shot")]);
        assert_eq!(winners(Link::HostMemory, 2), [(1, "flagged one-shot")]);
        assert_eq!(
            winners(Link::HostMemory, 4),
            [(1, "flagged one-shot"), (8, "flagged two-shot")]
        );
    }

    #[test]
    fn on_one_gpu_the_posted_paths_take_the_middle() {
        let fabric = |ranks| Fabric { link: Link::OneGpu, ranks, sm_count: 128 / ranks };
        assert_eq!(winners(fabric(2), false), [(1, "one-shot"), (256, "one-stage pull")]);
        let eight = [
            (1, "one-shot"),
            (2, "two-shot"),
            (32, "two-stage posted pull"),
            (128, "two-stage pull"),
        ];
        assert_eq!(winners(fabric(8), false), eight);
    }
}
