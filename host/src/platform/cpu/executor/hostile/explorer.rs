//! Every interleaving of a few one-block launches on each rank.
//!
//! A transition is a successful poll or the end of a kernel. A store lands only when a poll chooses
//! to see it or the model forces it to. That covers every earlier landing too, as long as no two
//! stores to one word are ever in flight together, which is checked.

use rustc_hash::{FxHashMap, FxHashSet};

use super::automaton::{Automaton, Poll, StateId, Step};
use super::gpu::Gpu;
use super::memory::{LaunchId, Memory, each_of};
use super::puppet::Kernel;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Census {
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
    places: Vec<(usize, StateId)>,
}

/// Calls `judge` with the memory of every end. Panics at a deadlock or a race between stores.
pub(super) fn explore(gpus: &[Gpu], memory: Memory, judge: impl Fn(&Memory)) -> Census {
    let launches = gpus.iter().map(|gpu| gpu.kernels().collect()).collect();
    let mut explorer = Explorer { launches, automata: FxHashMap::default() };
    let mut start = State { memory, places: vec![(0, 0); gpus.len()] };
    (0..gpus.len()).for_each(|rank| explorer.begin(&mut start, rank, 0));

    let (mut census, mut seen, mut open) = (Census::default(), FxHashSet::default(), vec![start]);
    while let Some(state) = open.pop() {
        census.states += 1;
        let successors: Vec<_> =
            (0..gpus.len()).flat_map(|rank| explorer.successors(&state, rank)).collect();
        if successors.is_empty() {
            let mut ranks = state.places.iter().zip(&explorer.launches);
            let has_ended = ranks.all(|(&(launch, _), launches)| launch == launches.len());
            assert!(has_ended, "a deadlock, with the ranks at {:?}", state.places);
            judge(&state.memory);
            census.ends += 1;
        }
        for next in successors {
            census.transitions += 1;
            if let Some(line) = next.memory.race {
                panic!("two stores race for {line:?}, with the ranks at {:?}", next.places);
            }
            if seen.insert((next.places.clone(), next.memory.fingerprint())) {
                open.push(next);
            }
        }
    }
    census.failed_polls = explorer.automata.values().map(|it| it.failed_polls).sum();
    census
}

struct Explorer<'a> {
    /// For each rank.
    launches: Vec<Vec<&'a Kernel>>,
    automata: FxHashMap<LaunchId, Automaton>,
}

impl Explorer<'_> {
    fn begin(&mut self, state: &mut State, rank: usize, launch: usize) {
        state.places[rank] = (launch, 0);
        if let Some(kernel) = self.launches[rank].get(launch) {
            let id = launch_id(rank, launch);
            let automaton = || Automaton::new(kernel, id, &state.memory);
            let automaton = self.automata.entry(id).or_insert_with(automaton);
            state.follow(rank, automaton.start());
        }
    }

    fn successors(&mut self, state: &State, rank: usize) -> Vec<State> {
        let (launch, block) = state.places[rank];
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
            let extremes = spans.map(|span| state.memory.extremes(poll.author, span));
            let steps = automaton.steps(block, poll, extremes.collect());
            successors.extend(steps.iter().filter_map(|step| state.after(rank, poll, step)));
        }
        successors
    }
}

impl State {
    /// `None` if one of the poll's reads acquires a store that a later one was to miss.
    fn after(&self, rank: usize, poll: &Poll, step: &Step) -> Option<Self> {
        let mut next = self.clone();
        let memory = &mut next.memory;
        for (&read, &wanted) in poll.reads.iter().zip(&step.answers) {
            let span = read.reads()?;
            let (line, words) = memory.locate(poll.author, span, false);
            let [old, _] = memory.extremes(poll.author, span);
            for word in each_of(words).filter(|&word| old.0[word] != wanted.0[word]) {
                memory.land(line, 1 << word, |_| true);
            }
            (memory.perform(poll.author, read) == wanted).then_some(())?;
        }
        next.follow(rank, step);
        Some(next)
    }

    fn follow(&mut self, rank: usize, step: &Step) {
        for &(author, request, answer) in &step.effects {
            let is_settled = |span| self.memory.extremes(author, span) == [answer; 2];
            assert!(request.reads().is_none_or(is_settled), "{request:?} depends on the schedule");
            self.memory.perform(author, request);
        }
        self.memory.issued.clear();
        self.memory.changed.clear();
        self.places[rank].1 = step.to;
    }
}

fn launch_id(rank: usize, index: usize) -> LaunchId {
    LaunchId { rank: rank as u8, stream: 0, index: index as u16 }
}
