//! Every interleaving of a few one-block launches on each rank.
//!
//! A transition is a successful poll or the end of a kernel. A store lands only when a poll chooses
//! to see it or the model forces it to. That covers every earlier landing too, as long as no two
//! stores to one word are ever in flight together, which is checked.

mod automaton;

use rustc_hash::{FxHashMap, FxHashSet};

use self::automaton::{Automaton, Poll, StateId, Step};
use crate::model::gpu::Gpu;
use crate::model::memory::{LaunchId, Memory, each_of};
use crate::model::stepper::Kernel;

#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics {
    pub states: usize,
    pub transitions: usize,
    /// The torn or incomplete readings that were offered to a poll, which it rejected.
    pub failed_polls: usize,
    /// The states in which every launch has ended.
    pub ends: usize,
}

#[derive(Clone)]
struct State {
    memory: Memory,
    /// Each rank's launch, and the state of its block.
    positions: Vec<(usize, StateId)>,
}

/// Calls `check` with the memory of every final state. Panics at a deadlock or a race between stores.
pub fn explore(gpus: &[Gpu], memory: Memory, check: impl Fn(&Memory)) -> Statistics {
    search(gpus, memory, &check)
}

/// Not generic, so that it is compiled in this crate, with optimisation.
fn search(gpus: &[Gpu], memory: Memory, check: &dyn Fn(&Memory)) -> Statistics {
    let launches = gpus.iter().map(|gpu| gpu.kernels().collect()).collect();
    let mut explorer = Explorer { launches, automata: FxHashMap::default() };
    let mut start = State { memory, positions: vec![(0, 0); gpus.len()] };
    (0..gpus.len()).for_each(|rank| explorer.begin(&mut start, rank, 0));

    let (mut statistics, mut seen, mut open) =
        (Statistics::default(), FxHashSet::default(), vec![start]);
    while let Some(state) = open.pop() {
        statistics.states += 1;
        let successors: Vec<_> =
            (0..gpus.len()).flat_map(|rank| explorer.successors(&state, rank)).collect();
        if successors.is_empty() {
            let mut ranks = state.positions.iter().zip(&explorer.launches);
            let has_ended = ranks.all(|(&(launch, _), launches)| launch == launches.len());
            assert!(has_ended, "a deadlock, with the ranks at {:?}", state.positions);
            check(&state.memory);
            statistics.ends += 1;
        }
        for next in successors {
            statistics.transitions += 1;
            if let Some(location) = next.memory.race {
                panic!("two stores race for {location:?}, with the ranks at {:?}", next.positions);
            }
            if seen.insert((next.positions.clone(), next.memory.fingerprint())) {
                open.push(next);
            }
        }
    }
    statistics.failed_polls = explorer.automata.values().map(|it| it.failed_polls).sum();
    statistics
}

struct Explorer<'a> {
    /// Each rank's launches, in order.
    launches: Vec<Vec<&'a Kernel>>,
    automata: FxHashMap<LaunchId, Automaton>,
}

impl Explorer<'_> {
    fn begin(&mut self, state: &mut State, rank: usize, launch: usize) {
        state.positions[rank] = (launch, 0);
        if let Some(kernel) = self.launches[rank].get(launch) {
            let id = launch_id(rank, launch);
            let world_size = self.launches.len() as u32;
            let automaton = || Automaton::new(kernel, id, world_size, &state.memory);
            let automaton = self.automata.entry(id).or_insert_with(automaton);
            state.follow(rank, automaton.start());
        }
    }

    fn successors(&mut self, state: &State, rank: usize) -> Vec<State> {
        let (launch, block) = state.positions[rank];
        let Some(automaton) = self.automata.get_mut(&launch_id(rank, launch)) else {
            return Vec::new();
        };
        let polls = automaton.polls(block);
        if polls.is_empty() {
            let mut next = state.clone();
            next.memory.retire(launch_id(rank, launch));
            self.begin(&mut next, rank, launch + 1);
            return vec![next];
        }
        let mut successors = Vec::new();
        for poll in polls.iter() {
            let spans = poll.reads.iter().filter_map(|read| read.reads());
            let old_and_new = spans.map(|span| state.memory.old_and_new(poll.issuer, span));
            let steps = automaton.steps(block, poll, old_and_new.collect());
            successors.extend(steps.iter().filter_map(|step| state.after(rank, poll, step)));
        }
        successors
    }
}

impl State {
    /// The state after a poll has read the step's answers. `None` if it cannot read them, because an
    /// acquiring read forces a store to land that a later read was meant to miss.
    fn after(&self, rank: usize, poll: &Poll, step: &Step) -> Option<Self> {
        let mut next = self.clone();
        let memory = &mut next.memory;
        for (&read, &wanted) in poll.reads.iter().zip(&step.answers) {
            let span = read.reads()?;
            let (location, words) = memory.locate(poll.issuer, span, false);
            let [old, _] = memory.old_and_new(poll.issuer, span);
            for word in each_of(words).filter(|&word| old.0[word] != wanted.0[word]) {
                memory.land(location, 1 << word, |_| true);
            }
            (memory.perform(poll.issuer, read) == wanted).then_some(())?;
        }
        next.follow(rank, step);
        Some(next)
    }

    fn follow(&mut self, rank: usize, step: &Step) {
        for &(issuer, request, answer) in &step.effects {
            let is_settled = |span| self.memory.old_and_new(issuer, span) == [answer; 2];
            assert!(request.reads().is_none_or(is_settled), "{request:?} depends on the schedule");
            self.memory.perform(issuer, request);
        }
        self.memory.issued.clear();
        self.memory.changed.clear();
        self.positions[rank].1 = step.to;
    }
}

fn launch_id(rank: usize, index: usize) -> LaunchId {
    LaunchId { rank: rank as u8, stream: 0, index: index as u16 }
}
