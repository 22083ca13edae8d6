//! How nasty a simulated machine is. Each seed has its own mix, so that no one kind of delay always
//! hides the others.

use fastrand::Rng;

use super::memory::Flight;

/// The longest single delay. Far below any deadline, so that only a real fault reaches one.
const LONGEST_NS: u64 = 1 << 20;

/// One chance in so many, or never.
#[derive(Clone, Copy)]
struct Odds(Option<u32>);

impl Odds {
    fn pick<const N: usize>(rng: &mut Rng, one_in: [u32; N]) -> Self {
        Self(one_in.get(rng.usize(..=N)).copied())
    }

    fn strike(self, rng: &mut Rng) -> bool {
        self.0.is_some_and(|one_in| rng.u32(..one_in) == 0)
    }
}

/// What a stall holds up.
#[derive(Clone, Copy)]
pub(super) enum Stall {
    Warp,
    Block,
    Rank,
}

pub(super) struct Temper {
    pub rng: Rng,
    /// Each rank's usual time between two steps.
    pace_ns: Vec<u64>,
    /// The usual time in flight: to the own GPU, to a peer, by multicast.
    latency_ns: [u64; 3],
    stalls: [Odds; 3],
    preemption: Odds,
    straggling: Odds,
    tearing: Odds,
    withholding: Odds,
}

impl Temper {
    pub(super) fn new(mut rng: Rng, ranks: usize) -> Self {
        Self {
            pace_ns: (0..ranks).map(|_| any_magnitude(&mut rng, 1 << 11)).collect(),
            latency_ns: [(); 3].map(|()| any_magnitude(&mut rng, 1 << 15)),
            stalls: [(); 3].map(|()| Odds::pick(&mut rng, [20, 300])),
            preemption: Odds::pick(&mut rng, [4, 30, 300]),
            straggling: Odds::pick(&mut rng, [4, 30, 300]),
            tearing: Odds::pick(&mut rng, [2, 10, 100]),
            withholding: Odds::pick(&mut rng, [1, 1, 2]),
            rng,
        }
    }

    /// From now on no store overtakes another.
    pub(super) fn land_stores_at_once(&mut self) {
        (self.latency_ns, self.straggling) = ([0; 3], Odds(None));
    }

    pub(super) fn pause(&mut self, rank: usize) -> u64 {
        self.rng.u64(1..=self.pace_ns[rank])
    }

    /// The length of a stall that begins now, or zero.
    pub(super) fn stall(&mut self, of: Stall) -> u64 {
        let strikes = self.stalls[of as usize].strike(&mut self.rng);
        if strikes { any_magnitude(&mut self.rng, LONGEST_NS) } else { 0 }
    }

    /// Whether a lane falls behind its warp here.
    pub(super) fn preempts(&mut self) -> bool {
        self.preemption.strike(&mut self.rng)
    }

    pub(super) fn tears(&mut self) -> bool {
        self.tearing.strike(&mut self.rng)
    }

    pub(super) fn withholds(&mut self) -> bool {
        self.withholding.strike(&mut self.rng)
    }

    pub(super) fn latency(&mut self, flight: &Flight, is_local: bool) -> u64 {
        self.delay(self.latency_ns[if flight.is_multicast { 2 } else { usize::from(!is_local) }])
    }

    pub(super) fn latency_in_cluster(&mut self) -> u64 {
        self.delay(self.latency_ns[0])
    }

    fn delay(&mut self, usual_ns: u64) -> u64 {
        let straggles = self.straggling.strike(&mut self.rng);
        if straggles { any_magnitude(&mut self.rng, LONGEST_NS) } else { self.rng.u64(..=usual_ns) }
    }
}

/// From 1 to `most`, as likely in one octave as in another.
pub(super) fn any_magnitude(rng: &mut Rng, most: u64) -> u64 {
    let octave = 1 << rng.u32(..most.ilog2());
    rng.u64(octave..=2 * octave)
}
