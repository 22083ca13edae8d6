//! A collective with its options, and the flags that set them.
//!
//! What a collective takes follows from the library's definition of it, so no list of collectives
//! is kept here.

use std::fmt::{self, Display};

use allfuse::fixture::{Flow, Operand, Part, Stages};
use allfuse::{Collective, DType, Op, Shape};
use allfuse_reference::Format;
use anyhow::{Result, ensure};
use clap::ValueEnum;
use itertools::Itertools;

use super::{Name, format_of};
use crate::options::one_of;

/// How an all-gather joins the ranks' inputs, or a reduce-scatter cuts the sum.
#[derive(Clone, Copy, Default, PartialEq, ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Along {
    /// One after another
    #[default]
    Ranks,
    /// Side by side in each row
    Columns,
}

#[derive(Clone, Copy, Default, clap::Args)]
#[group(skip)]
pub struct Flags {
    /// How a reduction without a norm combines the ranks' values [default: sum; in `check`, any]
    #[arg(long, value_parser = one_of(Op::ALL))]
    pub op: Option<Op>,
    /// The rank that sends a broadcast or a scatter, or gets a reduce or a gather [default: 0; in `check`, any]
    #[arg(long, value_name = "R")]
    pub root: Option<usize>,
    /// How an all-gather joins the inputs, or a reduce-scatter without a norm cuts the sum [default: ranks; in `check`, either]
    #[arg(long, value_enum)]
    pub along: Option<Along>,
}

impl Flags {
    /// Refuses a flag that none of these collectives would use.
    pub fn check(self, collectives: &[Name]) -> Result<()> {
        check_flag("--op", self.op.is_some(), collectives, |kind| kind.op.is_some())?;
        check_flag("--root", self.root.is_some(), collectives, |kind| kind.root.is_some())?;
        check_flag("--along", self.along.is_some(), collectives, Kind::takes_along)
    }

    pub fn check_root(self, ranks: usize) -> Result<()> {
        let root = self.root.unwrap_or(0);
        ensure!(root < ranks, "--root is {root}, but the ranks are 0 to {}", ranks - 1);
        Ok(())
    }

    /// The collective with each option that it has, as given or by default.
    pub fn kind(self, collective: Name) -> Kind {
        let traits = collective.definition();
        let reduces = !traits.moves_bytes && traits.flow != Flow::Summarized;
        let along = match traits.flow {
            Flow::Gathered => Some(self.along.unwrap_or_default()),
            Flow::Scattered if traits.without_norm.is_some() => {
                self.along.filter(|&it| it == Along::Columns)
            }
            _ => None,
        };
        Kind {
            collective,
            op: (reduces && traits.without_norm.is_some()).then(|| self.op.unwrap_or_default()),
            root: traits.has_root.then(|| self.root.unwrap_or(0)),
            along,
        }
    }
}

/// Refuses a flag that was given if none of `collectives` uses it, and names those that do.
pub fn check_flag(
    flag: &str,
    is_given: bool,
    collectives: &[Name],
    uses_flag: impl Fn(Kind) -> bool,
) -> Result<()> {
    let uses_flag = |collective: &Name| uses_flag(Kind::from(*collective));
    let is_used = collectives.iter().any(uses_flag);
    let users = either(Name::all().into_iter().filter(uses_flag));
    ensure!(is_used || !is_given, "{flag} is for --collective {users}");
    Ok(())
}

/// Lists alternatives for a message: "a, b or c".
pub fn either(choices: impl Iterator<Item = impl Display>) -> String {
    let list = choices.format(", ").to_string();
    list.rsplit_once(", ").map_or(list.clone(), |(others, last)| format!("{others} or {last}"))
}

/// A collective and its options. An option that the collective lacks is `None`.
#[derive(Clone, Copy)]
pub struct Kind {
    pub collective: Name,
    pub op: Option<Op>,
    pub root: Option<usize>,
    pub along: Option<Along>,
}

impl<N: Into<Name>> From<N> for Kind {
    fn from(collective: N) -> Self {
        Flags::default().kind(collective.into())
    }
}

impl Kind {
    /// Each option's name, and its value if the collective has it.
    pub fn options(self) -> [(&'static str, Option<String>); 3] {
        [
            ("op", self.op.map(|op| op.to_string())),
            ("root", self.root.map(|root| root.to_string())),
            ("along", self.along.map(|along| along.to_string())),
        ]
    }

    /// Whether this is the all-reduce of rows, which alone reads registered memory.
    pub fn is_all_reduce(self) -> bool {
        self.collective == Collective::AllReduce
    }

    pub fn takes_along(self) -> bool {
        Flags { along: Some(Along::Columns), ..Flags::default() }
            .kind(self.collective)
            .along
            .is_some()
    }

    /// Whether each rank gets its columns of the sum.
    pub fn scatters_columns(self) -> bool {
        self.flow() == Flow::Scattered && self.along.is_some()
    }

    /// False if `--op` asks for another operation than the sum, or `--along` for columns. A norm or a
    /// bias takes neither.
    pub fn allows_stages(self) -> bool {
        self.op.is_none_or(|op| op == Op::Sum) && !self.scatters_columns()
    }

    /// Whether it takes [every type](DType::REDUCIBLE), if it has no norm.
    pub fn takes_any_type(self) -> bool {
        self.op.is_some() || self.moves_bytes()
    }

    /// Whether the collective has these stages. Without `NORM` they are those of a plain call.
    pub fn takes(self, stages: Stages) -> bool {
        self.collective.definition().allowed(stages).is_some_and(|all| all.contains(stages))
    }

    /// Whether the collective takes bytes of any type, which it only moves.
    pub fn moves_bytes(self) -> bool {
        self.collective.definition().moves_bytes
    }

    pub fn flow(self) -> Flow {
        self.collective.definition().flow
    }

    /// The part of an operand that each rank holds.
    pub fn part(self, operand: Operand) -> Part {
        (self.collective.definition().part)(operand)
    }

    /// Whether the result is one element of each row, as in an argmax. The ranks may then have any
    /// number of columns each, even none.
    pub fn picks_column(self) -> bool {
        self.part(Operand::Output) == Part::OnePerRow
    }

    /// Turns a plain all-reduce into a flat one where the all-reduce of rows cannot do it.
    pub fn flat_if_needed(self, dtype: DType, width: usize) -> Self {
        let fits = format_of(dtype).is_some_and(|format| fits_rows(format, width));
        match self.is_all_reduce() && !(self.allows_stages() && fits) {
            true => Self { collective: Collective::FlatAllReduce.into(), ..self },
            false => self,
        }
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.collective)?;
        let mut given = self.options().into_iter().filter_map(|(name, value)| Some((name, value?)));
        given.try_for_each(|(name, value)| write!(f, " --{name} {value}"))
    }
}

/// Whether a norm, or the all-reduce of rows, can take this width.
pub fn fits_rows(format: Format, width: usize) -> bool {
    (1..=Shape::MAX_HIDDEN).contains(&width) && width.is_multiple_of(format.per_pack())
}
