//! What to tune for.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::plan::Module;
use crate::{Collective, Communicator, DType, Pattern, Result};

/// The calls that [`Communicator::tune`] times. All ranks must give the same.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct TuneOptions {
    pub(super) hidden: BTreeSet<usize>,
    pub(super) tokens: BTreeSet<usize>,
    pub(super) vocabulary: usize,
    /// The all-reduce's, from which the other collectives' follow.
    pub(super) modules: BTreeSet<Module>,
    pub(super) collectives: BTreeSet<Collective>,
    pub(super) budget: Duration,
    pub(super) cache: Cache,
}

/// What the L2 cache holds when a timed call starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Cache {
    /// What the last call left there, as when calls run back to back.
    Hot,
    /// Other data, as after a layer's GEMMs. Before each call a kernel reads more than the cache
    /// holds, and the time is what the call adds to that kernel's.
    Cold,
}

impl TuneOptions {
    /// The budget of options that do not set one.
    pub const DEFAULT_BUDGET: Duration = Duration::from_secs(4);

    /// Rows of `hidden` elements, at each power of two up to `max_tokens` and at that count itself.
    pub fn new(hidden: usize, max_tokens: usize) -> Self {
        let powers = (0..usize::BITS).map(|log| 1 << log).take_while(|&power| power < max_tokens);
        Self {
            hidden: [hidden].into(),
            tokens: powers.chain([max_tokens]).collect(),
            vocabulary: 1 << 17,
            modules: BTreeSet::new(),
            collectives: BTreeSet::new(),
            budget: Self::DEFAULT_BUDGET,
            cache: Cache::Cold,
        }
    }

    /// Also tunes rows of this many elements.
    pub fn hidden(mut self, hidden: usize) -> Self {
        self.hidden.insert(hidden);
        self
    }

    /// Times these token counts instead, such as the batch sizes that have graphs. A call uses the
    /// plan of the smallest count that is not below its own.
    pub fn tokens(self, counts: impl IntoIterator<Item = usize>) -> Self {
        Self { tokens: counts.into_iter().collect(), ..self }
    }

    /// Tunes this pattern on this element type. If none is named, all that the communicator was
    /// configured for are tuned.
    pub fn pattern(mut self, dtype: DType, pattern: Pattern) -> Self {
        self.modules.insert(Module::all_reduce(dtype, pattern));
        self
    }

    /// Tunes this collective, for those of the patterns that it has. If none is named, all that the
    /// communicator was configured for are tuned.
    ///
    /// A shape is that of the gathered or unscattered tensor, so in a split norm each rank has its
    /// part of `hidden`.
    pub fn collective(mut self, collective: Collective) -> Self {
        self.collectives.insert(collective);
        self
    }

    /// Sets the columns, over all ranks, that an argmax is timed with: 131,072 by default.
    pub fn vocabulary(self, vocabulary: usize) -> Self {
        Self { vocabulary, ..self }
    }

    /// Sets the time that the shapes share. Any that it does not reach, the longest, stay untuned.
    /// A shape that has been begun is finished, so tuning can take a little longer.
    pub fn budget(self, budget: Duration) -> Self {
        Self { budget, ..self }
    }

    /// Sets the state of the cache that calls are timed in. The default is [`Cache::Cold`], which
    /// is what they meet in a model.
    pub fn cache(self, cache: Cache) -> Self {
        Self { cache, ..self }
    }

    /// The [`len`](crate::Tuning::len) of the communicator's tuning, if the budget is enough.
    pub fn shape_count(&self, communicator: &Communicator) -> Result<usize> {
        Ok(self.cells(communicator)?.len())
    }
}
