//! The random delays, stalls and torn stores of a schedule. Each seed draws its own rate for each,
//! so that no kind always hides the others.

use fastrand::Rng;

use crate::model::memory::PendingStore;

/// The longest single delay. Far below any deadline, so that only a real fault reaches one.
const LONGEST_NS: u64 = 1 << 20;

/// `Some(n)` is one chance in `n`, and `None` is never.
#[derive(Clone, Copy)]
struct Probability(Option<u32>);

impl Probability {
    fn pick<const N: usize>(rng: &mut Rng, one_in: [u32; N]) -> Self {
        Self(one_in.get(rng.usize(..=N)).copied())
    }

    fn occurs(self, rng: &mut Rng) -> bool {
        self.0.is_some_and(|one_in| rng.u32(..one_in) == 0)
    }
}

/// Which threads a stall stops.
#[derive(Clone, Copy)]
pub enum Stall {
    Warp,
    Block,
    Rank,
}

pub struct Delays {
    pub rng: Rng,
    /// Each rank's usual time between two steps.
    step_ns: Vec<u64>,
    /// A store's usual time in flight: to its own GPU, to a peer, and by multicast.
    latency_ns: [u64; 3],
    stalls: [Probability; 3],
    preemption: Probability,
    straggling: Probability,
    tearing: Probability,
    withholding: Probability,
}

impl Delays {
    pub fn new(mut rng: Rng, ranks: usize) -> Self {
        Self {
            step_ns: (0..ranks).map(|_| log_uniform(&mut rng, 1 << 11)).collect(),
            latency_ns: [(); 3].map(|()| log_uniform(&mut rng, 1 << 15)),
            stalls: [(); 3].map(|()| Probability::pick(&mut rng, [20, 300])),
            preemption: Probability::pick(&mut rng, [4, 30, 300]),
            straggling: Probability::pick(&mut rng, [4, 30, 300]),
            tearing: Probability::pick(&mut rng, [2, 10, 100]),
            withholding: Probability::pick(&mut rng, [1, 1, 2]),
            rng,
        }
    }

    /// From now on no store overtakes another.
    pub fn land_stores_at_once(&mut self) {
        (self.latency_ns, self.straggling) = ([0; 3], Probability(None));
    }

    pub fn step_delay(&mut self, rank: usize) -> u64 {
        self.rng.u64(1..=self.step_ns[rank])
    }

    /// The length of a stall that begins now, or zero.
    pub fn stall(&mut self, of: Stall) -> u64 {
        let stalls = self.stalls[of as usize].occurs(&mut self.rng);
        if stalls { log_uniform(&mut self.rng, LONGEST_NS) } else { 0 }
    }

    /// Whether a lane falls behind its warp here.
    pub fn preempts(&mut self) -> bool {
        self.preemption.occurs(&mut self.rng)
    }

    /// Whether the words of a store land separately.
    pub fn tears(&mut self) -> bool {
        self.tearing.occurs(&mut self.rng)
    }

    /// Whether a weak store stays in flight until the memory model forces it to land.
    pub fn withholds(&mut self) -> bool {
        self.withholding.occurs(&mut self.rng)
    }

    pub fn latency(&mut self, store: &PendingStore, is_local: bool) -> u64 {
        self.delay(self.latency_ns[if store.is_multicast { 2 } else { usize::from(!is_local) }])
    }

    pub fn latency_in_cluster(&mut self) -> u64 {
        self.delay(self.latency_ns[0])
    }

    fn delay(&mut self, usual_ns: u64) -> u64 {
        let straggles = self.straggling.occurs(&mut self.rng);
        if straggles { log_uniform(&mut self.rng, LONGEST_NS) } else { self.rng.u64(..=usual_ns) }
    }
}

/// From 1 to `most`, with every power of two equally likely as its magnitude.
pub fn log_uniform(rng: &mut Rng, most: u64) -> u64 {
    let magnitude = 1 << rng.u32(..most.ilog2());
    rng.u64(magnitude..=2 * magnitude)
}
