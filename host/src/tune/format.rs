//! A tuning as text. Users keep these, so no name may change without a new version.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Hardware, Tuning};
use crate::plan::{Bucket, MAX_WARPS, Module, Table, Timed, Variant};
use crate::{Collective, DType, Error, Pattern, Result, Shape};

/// The version that is written. Version 1 lacks some of its keys and stages, and is otherwise the same.
const VERSION: u64 = 2;

/// What every version starts with.
#[derive(Deserialize)]
#[serde(expecting = "an object with the key `allfuse_tuning`")]
struct Label {
    allfuse_tuning: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    allfuse_tuning: u64,
    hardware: Hardware,
    entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    /// `None` for the all-reduce of rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    collective: Option<String>,
    dtype: String,
    stages: Vec<String>,
    hidden: u32,
    registered: bool,
    max_tokens: u32,
    plans: Vec<Choice>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Choice {
    path: String,
    packs: u32,
    warps: u32,
    ns: u64,
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.table.iter().map(|(bucket, plans)| Entry::new(bucket, plans));
        let hardware = self.hardware.clone();
        let document = Document { allfuse_tuning: VERSION, hardware, entries: entries.collect() };
        writeln!(f, "{}", serde_json::to_string_pretty(&document).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Tuning {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let Label { allfuse_tuning: found } = serde_json::from_str(text).map_err(invalid)?;
        if !(1..=VERSION).contains(&found) {
            return Err(Error::TuningVersion { found, newest: VERSION });
        }
        let Document { hardware, entries, .. } = serde_json::from_str(text).map_err(invalid)?;
        hardware.check().map_err(invalid)?;
        let mut table = Table::new();
        for (number, entry) in (1..).zip(entries) {
            let refuse = |reason: String| invalid(format_args!("entry {number} {reason}"));
            let (bucket, plans) = entry.decode().map_err(refuse)?;
            if table.insert(bucket, plans).is_some() {
                return Err(refuse("repeats an earlier one".into()));
            }
        }
        Ok(Self { hardware, table })
    }
}

impl Entry {
    fn new(bucket: &Bucket, plans: &[Timed]) -> Self {
        let Bucket { module, hidden, registered, tokens } = *bucket;
        let Module { collective, dtype, pattern } = module;
        let choice = |&Timed { path, packs, warps, nanoseconds }| Choice {
            path: path.name.into(),
            packs,
            warps,
            ns: nanoseconds,
        };
        Self {
            collective: (collective != Collective::AllReduce).then(|| collective.to_string()),
            dtype: dtype.to_string(),
            stages: pattern.keys().map(String::from).collect(),
            hidden,
            registered,
            max_tokens: tokens,
            plans: plans.iter().map(choice).collect(),
        }
    }

    fn decode(self) -> Result<(Bucket, Vec<Timed>), String> {
        let Self { collective, dtype, stages, hidden, registered, max_tokens, plans } = self;
        let collective = collective.map_or(Ok(Collective::AllReduce), |name| {
            let known = Collective::ALL.iter().copied().find(|known| known.to_string() == name);
            known.ok_or_else(|| format!("has the unknown collective {name:?}"))
        })?;
        let pattern = Pattern::from_keys(&stages);
        let known = DType::ALL.iter().find(|known| known.to_string() == dtype);
        let module = Module {
            collective,
            dtype: *known.ok_or_else(|| format!("has the unknown element type {dtype:?}"))?,
            pattern: pattern.ok_or_else(|| format!("has the unknown stages {stages:?}"))?,
        };
        if module.for_collective(collective) != Some(module) {
            return Err(format!("has no kernel: {collective} of {dtype} with stages {stages:?}"));
        }
        let (step, widest) = (module.dtype.per_pack(), Shape::MAX_HIDDEN);
        if !(1..=widest).contains(&(hidden as usize)) || !hidden.is_multiple_of(step as u32) {
            return Err(format!(
                "has `hidden` {hidden}; it must be a multiple of {step}, from {step} to {widest}"
            ));
        }
        if max_tokens == 0 {
            return Err("has `max_tokens` 0; it must be at least 1".into());
        }
        let plans = plans.into_iter().map(|plan| plan.decode(module)).collect::<Result<_, _>>()?;
        Ok((Bucket { module, hidden, registered, tokens: max_tokens }, plans))
    }
}

impl Choice {
    fn decode(self, module: Module) -> Result<Timed, String> {
        let Self { path, packs, warps, ns } = self;
        if !(1..=MAX_WARPS).contains(&warps) {
            return Err(format!("has {warps} warps; a block has 1 to {MAX_WARPS}"));
        }
        // Releases had this kernel. Half the warps at two packs make the same tile.
        let is_retired = (path.as_str(), packs) == ("two-shot", 1);
        let (packs, warps) = if is_retired { (2, warps.div_ceil(2)) } else { (packs, warps) };
        // A stored plan of a plain call may name any kernel of the fused one.
        let fused = Module { pattern: Pattern::fused(), ..module };
        let known = Variant::of(module).chain(Variant::of(fused));
        let mut known = known.map(|variant| (variant.path(), variant.packs()));
        let known = known.find(|&kernel| (kernel.0.name, kernel.1) == (path.as_str(), packs));
        let (path, _) = known.ok_or_else(|| format!("has no kernel: {path:?} at {packs} packs"))?;
        Ok(Timed { path, packs, warps, nanoseconds: ns })
    }
}

fn invalid(reason: impl fmt::Display) -> Error {
    Error::InvalidTuning { reason: reason.to_string() }
}
