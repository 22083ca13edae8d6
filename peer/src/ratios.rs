//! The report, in Markdown. A ratio is a peer's best time over ours, so above 1 allfuse is faster.

use std::fmt::{self, Display, Formatter};

use crate::markdown::{Table, number};
use crate::prefill;
use crate::times::{Cell, Entrant, Grid, Times, their_pattern};

const MAX_DECODE_TOKENS: usize = 16;

pub struct Contest {
    title: &'static str,
    theirs: Entrant,
    ours: Entrant,
}

pub const MAIN: Contest = Contest::new("FlashInfer", Entrant::FlashInfer, Entrant::Allfuse);
const CONTESTS: [Contest; 5] = [
    MAIN,
    Contest::new("FlashInfer, no PDL", Entrant::FlashInferWithoutPdl, Entrant::AllfuseWithoutPdl),
    Contest::new("FlashInfer, allfuse untuned", Entrant::FlashInfer, Entrant::Untuned),
    Contest::new("vLLM, registered", Entrant::Vllm, Entrant::Registered),
    Contest::new("vLLM, registered, no PDL", Entrant::Vllm, Entrant::RegisteredWithoutPdl),
];

impl Contest {
    const fn new(title: &'static str, theirs: Entrant, ours: Entrant) -> Self {
        Self { title, theirs, ours }
    }
}

pub struct Report<'a> {
    pub grid: &'a Grid,
    pub times: &'a Times,
}

impl Report<'_> {
    /// Whether both sides have a time in every cell.
    pub fn is_complete(&self) -> bool {
        self.contests().all(|(pattern, contest)| {
            self.grid.cells().all(|cell| self.pair(pattern, cell, contest).is_some())
        })
    }

    pub fn ratio(&self, pattern: &str, cell: Cell, contest: &Contest) -> Option<f64> {
        self.pair(pattern, cell, contest).map(|(theirs, ours)| theirs / ours)
    }

    /// vLLM's kernels have no fused form.
    fn contests(&self) -> impl Iterator<Item = (&str, &'static Contest)> {
        let of = |pattern: &str| if pattern == "plain" { &CONTESTS[..] } else { &CONTESTS[..3] };
        let patterns = self.grid.pattern.iter().map(String::as_str);
        patterns.flat_map(move |pattern| of(pattern).iter().map(move |contest| (pattern, contest)))
    }

    fn pair(&self, pattern: &str, cell: Cell, contest: &Contest) -> Option<(f64, f64)> {
        let theirs = self.times.get(their_pattern(pattern), cell, contest.theirs);
        theirs.zip(self.times.get(pattern, cell, contest.ours))
    }

    fn table(&self, pattern: &str, contest: &Contest) -> Table {
        let tokens = self.grid.tokens();
        let heading =
            |&count: &usize| format!("{count} token{}", if count == 1 { "" } else { "s" });
        let mut table = Table::new(
            ["Ranks".into(), "Hidden".into()].into_iter().chain(tokens.iter().map(heading)),
        );
        let micros = |time| {
            number(
                Some(time),
                if time < 10.0 {
                    2
                } else if time < 100.0 {
                    1
                } else {
                    0
                },
            )
        };
        let text = |&cell: &Cell| match self.pair(pattern, cell, contest) {
            Some((theirs, ours)) => {
                format!("{} / {} = **{:.2}**", micros(theirs), micros(ours), theirs / ours)
            }
            None => number(None, 0),
        };
        for row in Vec::from_iter(self.grid.cells()).chunks(tokens.len()) {
            let sizes = [row[0].ranks, row[0].hidden].map(|size| size.to_string());
            table.add(sizes.into_iter().chain(row.iter().map(text)));
        }
        table
    }

    fn summary(&self, f: &mut Formatter<'_>, pattern: &str, contest: &Contest) -> fmt::Result {
        for (name, most) in [("decode", MAX_DECODE_TOKENS), ("all", usize::MAX)] {
            let cells = self.grid.cells().filter(|cell| cell.tokens <= most);
            let ratios: Vec<_> = cells
                .filter_map(|cell| Some((cell, self.ratio(pattern, cell, contest)?)))
                .collect();
            let Some((cell, worst)) = ratios.iter().min_by(|a, b| a.1.total_cmp(&b.1)) else {
                continue;
            };
            let (count, Cell { ranks, hidden, tokens }) = (ratios.len(), cell);
            let mean = geometric_mean(ratios.iter().map(|&(_, ratio)| ratio));
            writeln!(
                f,
                "- {pattern}, {}, {name} ({count} cells): geometric mean {mean:.2}x, \
                 worst {worst:.2}x at {ranks} ranks, hidden {hidden}, {tokens} tokens",
                contest.title
            )?;
        }
        Ok(())
    }
}

pub fn geometric_mean(ratios: impl Iterator<Item = f64>) -> f64 {
    let (logs, count) =
        ratios.fold((0.0, 0.0), |(logs, count), ratio| (logs + ratio.ln(), count + 1.0));
    f64::exp(logs / count)
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (pattern, contest) in self.contests() {
            let table = self.table(pattern, contest);
            writeln!(f, "### {pattern}, {}: their µs / ours\n\n{table}", contest.title)?;
        }
        if self.grid.has_prefill() {
            prefill::report(f, self.grid, self.times)?;
        }
        writeln!(f, "### Summary\n")?;
        self.contests().try_for_each(|(pattern, contest)| self.summary(f, pattern, contest))?;
        let device = self.times.device();
        writeln!(
            f,
            "\nAll ranks shared one GPU ({device}), so these figures do not predict times over NVLink."
        )
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    const OURS: &str = "ranks,hidden,tokens,pattern,pdl,auto,untuned,registered,us,workspace_bytes
2,64,1,fused,early,true,false,false,2.0,
2,64,1,fused,late,true,false,false,2.5,
2,64,1,fused,early,false,false,false,0.1,
2,64,1,fused,early,false,true,false,3.2,
2,64,1,fused,off,true,false,false,1.0,
2,64,64,fused,late,true,true,false,1.0,
2,64,64,fused,off,true,true,false,4.0,
2,64,2048,fused,early,true,true,false,204.8,1048576
2,64,20480,fused,early,true,true,false,1024,2097152
2,64,1,plain,early,true,true,false,1.0,
2,64,1,plain,early,true,true,true,0.5,";
    const THEIRS: &str = "ranks,hidden,tokens,pattern,pdl,kernel,status,us
2,64,1,fused,late,oneshot,ok,4.0
2,64,1,fused,late,oneshot,hang,0.0
2,64,1,fused,early,oneshot,wrong,1.0
2,64,1,fused,off,oneshot,ok,5.0
2,64,64,fused,late,twoshot,ok,9.0
2,64,64,fused,off,twoshot,ok,8.0
2,64,1,plain,off,oneshot,ok,3.0
2,64,1,plain,off,vllm_1stage,ok,2.0";
    const FLOORS: &str = "ranks,hidden,tokens,pattern,pdl,kernel,status,us
2,0,0,all,early,ping,ok,0.9
2,64,2048,fused,off,memory,ok,150
2,64,2048,fused,early,memory,ok,128";

    fn report(pattern: &str, tokens: &str) -> (String, bool) {
        let flags = format!("compare --ranks 2 --hidden 64 --pattern {pattern} --tokens {tokens}");
        let grid = crate::Args::parse_from(flags.split(' ')).grid;
        let mut times = Times::default();
        times.add_allfuse(OURS).unwrap();
        times.add_peer(THEIRS).unwrap();
        times.add_floors(FLOORS).unwrap();
        let report = Report { grid: &grid, times: &times };
        (report.to_string(), report.is_complete())
    }

    #[test]
    fn the_peers_best_checked_variant_meets_our_automatic_plan() {
        let (text, complete) = report("fused", "1,64");
        assert!(complete);
        for line in [
            "FlashInfer, decode (1 cells): geometric mean 2.00x",
            "FlashInfer, all (2 cells): geometric mean 4.00x, worst 2.00x at 2 ranks, hidden 64, 1 ",
            "no PDL, decode (1 cells): geometric mean 5.00x",
            "untuned, decode (1 cells): geometric mean 1.25x",
        ] {
            assert!(text.contains(line), "{text}");
        }
    }

    #[test]
    fn only_vllm_meets_our_registered_inputs() {
        let (text, _) = report("plain", "1");
        for line in [
            "FlashInfer, all (1 cells): geometric mean 3.00x",
            "registered, all (1 cells): geometric mean 4.00x",
        ] {
            assert!(text.contains(line), "{text}");
        }
    }

    #[test]
    fn prefill_meets_the_floor_and_a_longer_input() {
        let text = report("fused", "2048").0.replace(' ', "");
        for row in ["|2|64|128.0|204.8|1.60|", "|2|100.0|50.0|1.0|2.0|", "|2|0.90|"] {
            assert!(text.contains(row), "{text}");
        }
    }

    #[test]
    fn a_cell_without_a_time_is_reported() {
        let (text, complete) = report("fused", "1,4");
        assert!(!complete && text.contains("missing"), "{text}");
    }
}
