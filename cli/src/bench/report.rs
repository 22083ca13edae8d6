//! Prints the figures as they come, as a table or as CSV.

use std::fmt::Display;

use allfuse::{Collective, Communicator, Plan};
use anyhow::{Error, Result, ensure};
use indicatif::ProgressBar;
use itertools::Itertools;

use super::cell::Cell;
use super::flags::{Args, Pdl};
use super::timing::Time;
use crate::console::{note, progress, say};

/// A table shows this many columns, unless it lists several plans for a case.
const MAIN_COLUMNS: usize = 9;
const PLAN_COLUMNS: usize = 20;
const MIN_WIDTH: usize = 8;

pub struct Row<'a> {
    pub communicator: &'a Communicator,
    pub cell: Cell,
    pub pdl: Pdl,
    /// Messages and groups have none.
    pub plan: Option<Plan>,
    /// Whether this is the plan of a call that leaves the choice to the library.
    pub auto: bool,
    /// Whether the library would choose this plan without tuning.
    pub untuned: bool,
    pub time: Time,
}

impl Row<'_> {
    /// Each column's name and value. Bandwidths are in GB/s, as nccl-tests defines them.
    fn columns(&self, args: &Args) -> [(&'static str, String); 34] {
        let (source, numbers) = (args.source, args.numbers());
        let given =
            |applies: bool, number: usize| if applies { number.to_string() } else { "".into() };
        let Self { communicator, cell, pdl, plan, auto, untuned, time } = *self;
        let Cell { ranks, kind, shape, pattern, offset, .. } = cell;
        let [op, root, along] =
            kind.options().map(|(name, value)| (name, value.unwrap_or_default()));
        let device = communicator.device().to_string();
        let of_plan = |value: fn(Plan) -> String| plan.map(value).unwrap_or_default();
        let algbw = (super::bytes(shape) * args.group.size.unwrap_or(1)) as f64 / time.micros / 1e3;
        let busbw = algbw * cell.bus_factor();
        [
            ("ranks", ranks.to_string()),
            ("hidden", shape.hidden.to_string()),
            ("tokens", shape.tokens.to_string()),
            ("pattern", pattern.to_string()),
            ("strategy", of_plan(|plan| plan.strategy().to_string())),
            ("pdl", pdl.to_string()),
            ("us", format!("{:.3}", time.micros)),
            ("algbw_GBps", format!("{algbw:.3}")),
            ("busbw_GBps", format!("{busbw:.3}")),
            ("auto", auto.to_string()),
            ("blocks", of_plan(|plan| plan.blocks().to_string())),
            ("cluster", of_plan(|plan| plan.cluster_size().to_string())),
            ("threads", of_plan(|plan| plan.threads_per_block().to_string())),
            ("packs", of_plan(|plan| plan.packs_per_thread().to_string())),
            ("replays", time.replays.to_string()),
            ("dtype", shape.dtype.to_string()),
            ("producer", source.producer.to_string()),
            ("registered", source.registered.to_string()),
            ("untuned", untuned.to_string()),
            ("plan", of_plan(|plan| plan.to_string())),
            ("workspace_bytes", communicator.workspace_bytes().to_string()),
            ("device", device.split(',').next().unwrap_or_default().into()),
            ("group_size", given(pattern.has_groups(), numbers.group_size)),
            ("top_k", given(pattern.has_experts(), numbers.top_k)),
            ("cache", args.cache.to_string()),
            ("collective", kind.collective.to_string()),
            op,
            root,
            along,
            ("max_sms", args.demands.max_sms.map(|sms| sms.to_string()).unwrap_or_default()),
            ("bands", args.bands.count.map(|count| count.to_string()).unwrap_or_default()),
            (
                "wire",
                if args.demands.has_int8_wire() {
                    "int8".into()
                } else {
                    of_plan(|plan| plan.wire().to_string())
                },
            ),
            ("group", args.group.size.map(|size| size.to_string()).unwrap_or_default()),
            ("offset", offset.to_string()),
        ]
    }
}

/// A plan, for an error's message.
pub fn in_words(plan: Option<Plan>) -> String {
    plan.map_or("no plan of its own".into(), |plan| plan.to_string())
}

pub struct Report<'a> {
    args: &'a Args,
    bar: ProgressBar,
    needs_header: bool,
    wrong: usize,
}

impl<'a> Report<'a> {
    pub fn new(args: &'a Args, cells: usize) -> Self {
        Self { args, bar: progress(cells as u64), needs_header: true, wrong: 0 }
    }

    /// Prints something that is not a figure. In a table, a new header follows.
    pub fn remark(&mut self, line: impl Display) -> Result<()> {
        if self.args.csv {
            self.bar.suspend(|| note(line));
            return Ok(());
        }
        self.needs_header = true;
        self.bar.suspend(|| say(line))
    }

    pub fn add(&mut self, row: &Row) -> Result<()> {
        let Args { csv, all_plans, untuned, .. } = *self.args;
        let columns = row.columns(self.args);
        let shown = if all_plans || untuned { PLAN_COLUMNS } else { MAIN_COLUMNS };
        let is_mixed = self.args.collective != [Collective::AllReduce];
        let is_sweep = self.args.sweep.is_some();
        let is_shown = |index, name| {
            csv || index < shown || is_mixed && name == "collective" || is_sweep && name == "offset"
        };
        let columns =
            columns.iter().enumerate().filter(|&(index, (name, _))| is_shown(index, *name));
        let columns: Vec<_> = columns.map(|(_, column)| column).collect();
        let longest =
            self.args.pattern.iter().map(|&pattern| pattern.to_string().len()).fold(0, usize::max);
        let print = |header| {
            let mut cells = columns.iter().map(|(name, value)| {
                let least = if *name == "pattern" { longest.max(MIN_WIDTH) } else { MIN_WIDTH };
                let width = if csv { 0 } else { name.len().max(least) };
                format!("{:>width$}", if header { name } else { value.as_str() })
            });
            self.bar.suspend(|| say(cells.join(if csv { "," } else { " " })))
        };
        if self.needs_header {
            print(true)?;
        }
        print(false)?;
        self.needs_header = false;
        Ok(())
    }

    /// A wrong result gets no figure. The other cases still run, and the command then fails.
    pub fn add_wrong(&mut self, row: &Row, error: &Error) {
        let case = format!("{}, {}, PDL {}", row.cell, in_words(row.plan), row.pdl);
        self.bar.suspend(|| note(format_args!("error: {case}: {error:#}")));
        self.wrong += 1;
    }

    pub fn cell_done(&self) {
        self.bar.inc(1);
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.wrong == 0, "{} cases gave wrong results", self.wrong);
        Ok(())
    }
}
