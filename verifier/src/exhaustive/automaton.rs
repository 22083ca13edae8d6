//! A launch of one block as a state machine, learnt by running it.
//!
//! A coroutine cannot be copied, but a block is a function of what its threads have read. So a state
//! is those readings, and each step is found once, by running the block again from its start.

use std::collections::BTreeMap;
use std::rc::Rc;

use allfuse_emulator::Request;
use allfuse_kernels::abi::{PACK_BYTES, Pack, WARP_SIZE, workspace};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::memory::{ALL_WORDS, Issuer, LaunchId, Memory, each_of};
use crate::model::stepper::{Kernel, SteppedCluster};

pub(super) type StateId = usize;

/// Loads of shared packs or words that a thread makes with nothing between them.
pub(super) struct Poll {
    pub thread: usize,
    pub issuer: Issuer,
    pub reads: Vec<Request>,
}

/// What a poll read, and all that the block then did before every thread stood at a poll again.
pub(super) struct Step {
    pub answers: Vec<Pack>,
    pub effects: Vec<Effect>,
    pub to: StateId,
}

/// A request, and the answer that it was given.
type Effect = (Issuer, Request, Pack);
/// The polls that have succeeded so far, in order: each one's thread and the answers that it got.
type Path = Vec<(usize, Vec<Pack>)>;
/// What each read finds if none of its words in flight has landed, and if all have.
type OldAndNew = Vec<[Pack; 2]>;

pub(super) struct Automaton {
    kernel: Kernel,
    launch: LaunchId,
    world_size: u32,
    /// Memory as it was when the launch started.
    memory: Memory,
    start: Option<Step>,
    /// For each state, a path that leads to it and the polls that wait in it. The block has ended if
    /// no poll waits.
    states: Vec<(Path, Rc<[Poll]>)>,
    ids: FxHashMap<BTreeMap<usize, Vec<Pack>>, StateId>,
    steps: FxHashMap<(StateId, usize, OldAndNew), Rc<[Step]>>,
    /// How many answers the kernel has been seen to reject.
    pub failed_polls: usize,
}

impl Automaton {
    pub(super) fn new(kernel: &Kernel, launch: LaunchId, world_size: u32, memory: &Memory) -> Self {
        assert_eq!(kernel.launch.clusters * kernel.launch.cluster_size, 1, "one block");
        let (kernel, memory) = (kernel.clone(), memory.clone());
        let (states, ids, steps) = Default::default();
        Self {
            kernel,
            launch,
            world_size,
            memory,
            start: None,
            states,
            ids,
            steps,
            failed_polls: 0,
        }
    }

    /// What the block does before its first poll.
    pub(super) fn start(&mut self) -> &Step {
        let start = self.start.take().unwrap_or_else(|| self.learn(Vec::new()));
        self.start.insert(start)
    }

    pub(super) fn polls(&self, state: StateId) -> Rc<[Poll]> {
        Rc::clone(&self.states[state].1)
    }

    /// A step for each mix of old and new words that the thread accepts. One that it rejects is no
    /// step: the thread just polls again, and the words that it saw could as well land later.
    pub(super) fn steps(
        &mut self,
        from: StateId,
        poll: &Poll,
        old_and_new: OldAndNew,
    ) -> Rc<[Step]> {
        let key = (from, poll.thread, old_and_new);
        if let Some(steps) = self.steps.get(&key) {
            return Rc::clone(steps);
        }
        let path = self.states[from].0.clone();
        let (mut steps, mut at_poll) = (Vec::new(), None);
        for answers in mixes(&key.2) {
            let threads = at_poll.get_or_insert_with(|| self.replay(&path).0);
            if is_rejected(threads, poll, &answers) {
                self.failed_polls += 1;
            } else {
                at_poll = None;
                steps.push(self.learn([&path[..], &[(poll.thread, answers)]].concat()));
            }
        }
        Rc::clone(self.steps.entry(key).or_insert(steps.into()))
    }

    /// Runs a path, and returns its last step. Records the state that it ends in, if that is new.
    fn learn(&mut self, path: Path) -> Step {
        let (mut threads, effects) = self.replay(&path);
        let answers = path.last().map_or(Vec::new(), |(_, answers)| answers.clone());
        let mut readings = BTreeMap::<_, Vec<_>>::new();
        path.iter().for_each(|(thread, read)| readings.entry(*thread).or_default().extend(read));
        let to = *self.ids.entry(readings).or_insert(self.states.len());
        if to == self.states.len() {
            let has_ended = threads.has_ended();
            let mut waiting: Vec<_> =
                (0..threads.thread_count()).filter(|&it| threads.can_act(it)).collect();
            // Lanes that start with a single word take turns, the lowest first. They read a compressed run
            // without a retry, or each poll a link's words that no other lane's reading can change.
            let mut warps_with_word_reader = FxHashSet::default();
            waiting.retain(|&thread| {
                let span = threads.request(thread).and_then(|request| request.reads());
                span.is_none_or(|span| span.words > 1)
                    || warps_with_word_reader.insert(thread / WARP_SIZE as usize)
            });
            assert!(has_ended || !waiting.is_empty(), "every thread waits at a barrier");
            let polls = waiting.into_iter().map(|thread| self.probe(&path, thread)).collect();
            self.states.push((path, polls));
        }
        Step { answers, effects, to }
    }

    /// Finds out which reads a poll consists of.
    fn probe(&self, path: &Path, thread: usize) -> Poll {
        let (mut threads, _) = self.replay(path);
        let (issuer, mut reads) = (threads.issuer(thread), Vec::new());
        while let Some(read) = threads.request(thread)
            && threads.issuer(thread) == issuer
            && self.depends_on_schedule(issuer, read)
        {
            reads.push(read);
            threads.answer(thread, Pack::EMPTY);
        }
        Poll { thread, issuer, reads }
    }

    /// Returns the block at the end of a path, and the effects of the last step.
    fn replay(&self, path: &Path) -> (SteppedCluster, Vec<Effect>) {
        let mut threads = SteppedCluster::new(&self.kernel, self.launch, 0);
        let mut effects = self.run_to_polls(&mut threads);
        for (thread, answers) in path {
            answers.iter().for_each(|&answer| threads.answer(*thread, answer));
            effects = self.run_to_polls(&mut threads);
        }
        (threads, effects)
    }

    /// Runs every thread to its next poll. Doing that at once loses no behaviour, because a store
    /// that is issued early can still land late.
    fn run_to_polls(&self, threads: &mut SteppedCluster) -> Vec<Effect> {
        let (mut effects, mut has_moved) = (Vec::new(), true);
        while std::mem::take(&mut has_moved) {
            for thread in 0..threads.thread_count() {
                has_moved |= threads.can_leave_barrier(thread);
                while let Some(request) = threads.request(thread)
                    && let issuer = threads.issuer(thread)
                    && !self.depends_on_schedule(issuer, request)
                {
                    let read = |span| self.memory.old_and_new(issuer, span)[0];
                    let answer = request.reads().map_or(Pack::ZERO, read);
                    // Fences at GPU scope are left out, so stores stay in flight until the kernel
                    // ends. That only adds behaviours.
                    if request.reads().is_some() || request.writes() || request == Request::Fence {
                        effects.push((issuer, request, answer));
                    }
                    assert!(request != Request::Spin, "a wait for something other than packs");
                    threads.answer(thread, answer);
                    has_moved = true;
                }
            }
        }
        effects
    }

    /// Whether the answer can depend on the schedule. Without a fault no peer writes a rank's
    /// tensors or alarm words, so they are read as the launch found them; the explorer checks that.
    fn depends_on_schedule(&self, issuer: Issuer, request: Request) -> bool {
        let first_data_pack = workspace::spare(self.world_size, 0, 0, 0) / PACK_BYTES;
        request.reads().is_some_and(|span| {
            let (location, _) = self.memory.locate(issuer, span, false);
            self.memory.address_map.is_shared(location)
                && (span.words > 1 || location.pack >= first_data_pack)
        })
    }
}

/// Gives a poll its answers, and returns whether the thread spins. If so, it is run back to the start
/// of the poll, seeing a clock that stands still and no alarm.
fn is_rejected(threads: &mut SteppedCluster, poll: &Poll, answers: &[Pack]) -> bool {
    for (read, &answer) in poll.reads.iter().zip(answers) {
        assert_eq!(threads.request(poll.thread), Some(*read), "a poll always makes the same reads");
        threads.answer(poll.thread, answer);
    }
    let spins = threads.request(poll.thread) == Some(Request::Spin);
    while spins
        && let Some(request) = threads.request(poll.thread).filter(|it| *it != poll.reads[0])
    {
        threads
            .answer(poll.thread, if request == Request::Clock { Pack::ZERO } else { Pack::EMPTY });
    }
    spins
}

/// Every choice of the old or the new value for each word of each read.
fn mixes(old_and_new: &OldAndNew) -> Vec<Vec<Pack>> {
    old_and_new.iter().fold(vec![Vec::new()], |heads, &[old, new]| {
        let differ = |words: &u8| each_of(*words).all(|word| old.0[word] != new.0[word]);
        let mix = |words| {
            let mut pack = old;
            each_of(words).for_each(|word| pack.0[word] = new.0[word]);
            pack
        };
        let packs = || (0..=ALL_WORDS).filter(differ).map(mix);
        heads.iter().flat_map(|head| packs().map(|pack| [&head[..], &[pack]].concat())).collect()
    })
}
