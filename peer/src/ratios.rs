//! The table of ratios: a peer's best time over ours, so that above 1 allfuse is faster.

use std::fmt::{self, Display, Formatter};

use crate::times::{Cell, Entrant, Grid, Times, their_pattern};

const MAX_DECODE_TOKENS: usize = 16;

struct Contest {
    title: &'static str,
    theirs: Entrant,
    ours: Entrant,
}

const CONTESTS: [Contest; 3] = [
    Contest { title: "FlashInfer", theirs: Entrant::FlashInfer, ours: Entrant::Allfuse },
    Contest {
        title: "FlashInfer, no PDL",
        theirs: Entrant::FlashInferWithoutPdl,
        ours: Entrant::AllfuseWithoutPdl,
    },
    Contest { title: "vLLM", theirs: Entrant::Vllm, ours: Entrant::Allfuse },
];

/// vLLM's kernels have no fused form.
fn contests(pattern: &str) -> &'static [Contest] {
    if pattern == "plain" { &CONTESTS } else { &CONTESTS[..2] }
}

pub struct Report<'a> {
    pub grid: &'a Grid,
    pub times: &'a Times,
}

impl Report<'_> {
    /// Whether both sides have a time in every cell.
    pub fn is_complete(&self) -> bool {
        self.grid.pattern.iter().all(|pattern| {
            let has =
                |cell| contests(pattern).iter().all(|c| self.pair(pattern, cell, c).is_some());
            self.grid.cells().all(has)
        })
    }

    fn pair(&self, pattern: &str, cell: Cell, contest: &Contest) -> Option<(f64, f64)> {
        let theirs = self.times.get(their_pattern(pattern), cell, contest.theirs);
        theirs.zip(self.times.get(pattern, cell, contest.ours))
    }

    fn table(&self, f: &mut Formatter<'_>, pattern: &str) -> fmt::Result {
        write!(f, "{:19}", format!("{pattern}, µs"))?;
        for contest in contests(pattern) {
            write!(f, " | {:>23}", contest.title)?;
        }
        let columns = " |   theirs     ours ratio".repeat(contests(pattern).len());
        writeln!(f, "\nranks hidden tokens{columns}")?;
        for cell in self.grid.cells() {
            write!(f, "{:5} {:6} {:6}", cell.ranks, cell.hidden, cell.tokens)?;
            for contest in contests(pattern) {
                match self.pair(pattern, cell, contest) {
                    Some((theirs, ours)) => {
                        write!(f, " | {theirs:8.2} {ours:8.2} {:5.2}", theirs / ours)?;
                    }
                    None => write!(f, " | {:>23}", "missing")?,
                }
            }
            writeln!(f)?;
        }
        writeln!(f)
    }

    fn summary(&self, f: &mut Formatter<'_>, pattern: &str, contest: &Contest) -> fmt::Result {
        for (name, most) in [("decode", MAX_DECODE_TOKENS), ("all", usize::MAX)] {
            let cells = self.grid.cells().filter(|cell| cell.tokens <= most);
            let pairs = cells.filter_map(|cell| Some((cell, self.pair(pattern, cell, contest)?)));
            let ratios: Vec<_> =
                pairs.map(|(cell, (theirs, ours))| (cell, theirs / ours)).collect();
            let Some((cell, worst)) = ratios.iter().min_by(|a, b| a.1.total_cmp(&b.1)) else {
                continue;
            };
            let (count, Cell { ranks, hidden, tokens }) = (ratios.len(), cell);
            let mean = (ratios.iter().map(|(_, r)| r.ln()).sum::<f64>() / count as f64).exp();
            writeln!(
                f,
                "{pattern}, {}, {name} ({count} cells): geometric mean {mean:.2}x, \
                 worst {worst:.2}x at {ranks} ranks, hidden {hidden}, {tokens} tokens",
                contest.title
            )?;
        }
        Ok(())
    }
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for pattern in &self.grid.pattern {
            self.table(f, pattern)?;
        }
        for pattern in &self.grid.pattern {
            contests(pattern).iter().try_for_each(|contest| self.summary(f, pattern, contest))?;
        }
        writeln!(f, "All ranks shared one GPU, so these figures do not predict times over NVLink.")
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    const OURS: &str = "ranks,hidden,tokens,pattern,pdl,auto,us
2,64,1,fused,early,true,2.0
2,64,1,fused,late,true,2.5
2,64,1,fused,early,false,0.1
2,64,1,fused,off,true,1.0
2,64,64,fused,late,true,1.0
2,64,64,fused,off,true,4.0";
    const THEIRS: &str = "ranks,hidden,tokens,pattern,pdl,kernel,status,us
2,64,1,fused,late,oneshot,ok,4.0
2,64,1,fused,late,oneshot,hang,0.0
2,64,1,fused,early,oneshot,wrong,1.0
2,64,1,fused,off,oneshot,ok,5.0
2,64,64,fused,late,twoshot,ok,9.0
2,64,64,fused,off,twoshot,ok,8.0";

    fn report(tokens: &str) -> (String, bool) {
        let flags = format!("compare --ranks 2 --hidden 64 --pattern fused --tokens {tokens}");
        let grid = crate::Args::parse_from(flags.split(' ')).grid;
        let mut times = Times::default();
        times.add_allfuse(OURS).unwrap();
        times.add_peer(THEIRS).unwrap();
        let report = Report { grid: &grid, times: &times };
        (report.to_string(), report.is_complete())
    }

    #[test]
    fn the_peers_best_checked_variant_meets_our_automatic_plan() {
        let (text, complete) = report("1,64");
        assert!(complete);
        for line in [
            "FlashInfer, decode (1 cells): geometric mean 2.00x",
            "FlashInfer, all (2 cells): geometric mean 4.00x, worst 2.00x at 2 ranks, hidden 64, 1 ",
            "no PDL, decode (1 cells): geometric mean 5.00x",
        ] {
            assert!(text.contains(line), "{text}");
        }
    }

    #[test]
    fn a_cell_without_a_time_is_reported() {
        let (text, complete) = report("1,4");
        assert!(!complete && text.contains("missing"), "{text}");
    }
}
