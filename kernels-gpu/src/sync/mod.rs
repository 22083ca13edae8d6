//! How threads, blocks and ranks wait for one another, and how they stop waiting.
//!
//! A block's data warps and its control warp run the same algorithm, each as a [`Warp`]. A step
//! that moves packs does nothing on the control warp, a handshake does nothing on a data warp, and
//! both attend every barrier. So a protocol's steps are written once.

pub(crate) mod admission;
mod channel;
mod control;
mod deadline;
mod give_up;
mod handshake;
mod inbox;
mod lock;
mod lone;
pub(crate) mod row_best;
pub(crate) mod row_max;
pub(crate) mod row_sum;
mod settings;
mod stop;
mod turn;

pub(crate) use channel::Channel;
pub(crate) use control::ControlWarp;
pub(crate) use give_up::{has_given_up, is_alarmed};
pub(crate) use lone::LoneWarp;

use self::turn::Turn;
use crate::block::{Context, Select, Tile};
use crate::hardware::{Element, Thread};

/// The steps that protocols are made of. All warps of a block must take the same steps.
pub(crate) trait Warp {
    type Thread: Thread;

    fn channel(&mut self) -> &mut Channel<Self::Thread>;

    /// On a data warp, runs `work`. On the control warp, returns `idle`.
    fn carry<R>(&mut self, idle: R, work: impl FnOnce(&mut Channel<Self::Thread>) -> R) -> R;

    /// Starts a round. Before the first, the block finds out whether the channel is its own.
    fn begin_round(&mut self, round: u32);

    /// Makes the next handshake publish to the peers all that the block stored before its last
    /// barrier. Between calls the end of the kernel does that.
    fn publish(&mut self);

    /// Exchanges headers with every peer, beside the data warps' work. Its outcome, and what the
    /// peers published, reach the data warps at the next barrier.
    fn handshake(&mut self);

    /// Starts finding out whether a rank has given up. The answer counts at the next barrier.
    fn look_at_alarm(&mut self);

    /// Waits for the block's other warps. If one has given up, all do.
    fn barrier(&mut self);

    /// A barrier at which the control warp does not wait for its load of the alarm. No data warp
    /// may be waiting for a peer here, since nothing would raise the alarm to end that wait.
    fn quick_barrier(&mut self) {
        self.channel().barrier();
    }

    /// Without clusters a sum over a row can time out. This barrier tells all warps if one did.
    fn await_row(&mut self) {
        if inbox::is_used(self.cx()) {
            self.barrier();
        }
    }

    fn cx(&mut self) -> Context<Self::Thread> {
        self.channel().cx
    }

    /// Works through the block's tiles, of which it has at least one.
    fn for_each_tile<E: Element, const K: usize>(
        &mut self,
        mut work: impl FnMut(&mut Self, Tile<Self::Thread, E, K>),
    ) {
        let (cx, mut round) = (self.cx(), 0);
        loop {
            work(self, Tile::new(cx, round).for_loop());
            round += 1;
            if cx.is_one_round() || !cx.has_tile(round) {
                return;
            }
        }
    }

    /// The barrier that ends a round. Returns `sums` if every peer was in the same call and all their
    /// packs arrived, and else NaN.
    fn verdict<S: Select, const K: usize>(&mut self, sums: [S; K]) -> [S; K] {
        let is_broken = !self.confirm();
        sums.map(|sum| S::select(is_broken, S::NAN, sum))
    }

    /// Like [`Self::verdict`], for results that are stored already. Returns whether they are valid.
    fn confirm(&mut self) -> bool {
        self.barrier();
        !self.channel().is_broken()
    }
}

/// A warp that carries packs.
pub(crate) struct DataWarp<T>(Channel<T>);

impl<T: Thread> DataWarp<T> {
    /// Waits for the previous kernel.
    pub(crate) fn start(cx: Context<T>) -> Self {
        Self(Channel::open(cx))
    }
}

impl<T: Thread> Warp for DataWarp<T> {
    type Thread = T;

    fn channel(&mut self) -> &mut Channel<T> {
        &mut self.0
    }

    fn carry<R>(&mut self, _: R, work: impl FnOnce(&mut Channel<T>) -> R) -> R {
        work(&mut self.0)
    }

    fn begin_round(&mut self, round: u32) {
        if round == 0 {
            self.0.take_turn();
        }
        // Dropping the turn words here frees two registers in every round.
        self.0.turn = Turn::default();
    }

    fn publish(&mut self) {}

    fn handshake(&mut self) {}

    fn look_at_alarm(&mut self) {}

    fn barrier(&mut self) {
        self.0.barrier();
    }
}
