//! The loader's half of `ptx.rs`: from a module's text to that of one kernel with its constants.

use alloc::format;
use alloc::string::String;
use core::fmt;

use super::prune::prune;
use crate::abi::{Constants, Generation};

/// What each kernel of a module starts with.
pub const ENTRY: &str = ".visible .entry ";

/// The mark between a kernel's parameters and its body, which the launch bounds replace.
pub const BOUNDS: &str = "/*=bounds*/";

/// Why a module's text is not what `cargo xtask build-ptx` writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Malformed {
    /// The text that the module should hold exactly once.
    pub mark: String,
    /// How many times the module holds that text.
    pub count: usize,
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the PTX has `{}` {} times instead of once", self.mark.trim(), self.count)
    }
}

impl core::error::Error for Malformed {}

/// A kernel's launch bounds, for which Rust has no attribute.
#[derive(Clone, Copy, Debug)]
pub struct Launches {
    /// The most threads in a block. Unbounded, the assembler takes too many registers or spills.
    pub most_threads: u32,
    /// How many such blocks an SM must have registers for.
    pub blocks_per_sm: u32,
    /// Whether the kernel is only launched in clusters, which spares it a check.
    pub in_clusters: bool,
    /// The size of a block's shared memory.
    pub shared_bytes: u32,
}

/// Returns a module of one kernel, with its constants filled in and its unused stages cut out. The
/// driver can then unroll the loops over the ranks.
pub fn specialize(
    module: &str,
    kernel: &str,
    constants: Constants,
    launches: Launches,
) -> Result<String, Malformed> {
    let Constants { generation, world_size, per_rank, stages, compresses } = constants;
    let start = format!("{ENTRY}{kernel}(");
    let (_, rest) = split_at_only(module, &start)?;
    let [preamble, body] = [module, rest].map(|text| text.split(ENTRY).next().unwrap_or(text));

    let target = format!(".target sm_{}", generation.min(Generation::HOPPER).0);
    let preamble = replace_only(preamble, ".target sm_90", &target)?;
    let shared_bytes = format!("{}", launches.shared_bytes);
    let preamble = replace_only(&preamble, "/*=shared_bytes*/", &shared_bytes)?;
    let body = without_newer_instructions(body, generation);
    let mut body = body.replace("/*=parameter*/", &format!("{kernel}_param_0"));
    let values = [
        ("generation", generation.0),
        ("world_size", world_size),
        ("per_rank", per_rank.0),
        ("stages", stages.bits()),
        ("compresses", compresses.into()),
    ];
    for (name, value) in values {
        body = replace_only(&body, &format!("/*={name}*/"), &format!("{value}"))?;
    }
    let clusters = if launches.in_clusters { ".explicitcluster\n" } else { "" };
    let Launches { most_threads, blocks_per_sm, .. } = launches;
    let bounds = format!("{clusters}.maxntid {most_threads}\n.minnctapersm {blocks_per_sm}");
    let body = replace_only(&body, BOUNDS, &bounds)?;
    let (code, end) = body.split_at(body.rfind('}').unwrap_or(body.len()));
    Ok([&preamble, &start, &prune(code), end].concat())
}

/// The assembler refuses an instruction that the target lacks, even in a branch that is never taken.
fn without_newer_instructions(ptx: &str, generation: Generation) -> String {
    let needs = |line: &str| line.strip_prefix("/*sm_")?.split_once("*/")?.0.parse().ok();
    let is_supported =
        |line: &&str| needs(line).is_none_or(|least| generation >= Generation(least));
    ptx.split_inclusive('\n').filter(is_supported).collect()
}

fn replace_only(text: &str, mark: &str, with: &str) -> Result<String, Malformed> {
    let (before, after) = split_at_only(text, mark)?;
    Ok([before, with, after].concat())
}

fn split_at_only<'a>(text: &'a str, mark: &str) -> Result<(&'a str, &'a str), Malformed> {
    let count = text.matches(mark).count();
    let parts = text.split_once(mark).filter(|_| count == 1);
    parts.ok_or_else(|| Malformed { mark: mark.into(), count })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::stages::Stages;

    const BODY: &str = ")\n/*=bounds*/\n{\nmov r1,/*=generation*/;\nmov r2,/*=world_size*/;\n\
        mov r3,/*=per_rank*/;\nmov r4,/*=stages*/;\nmov r5,/*=compresses*/;\n/*sm_89*/ada;\n/*sm_90*/hopper;\n}\n";

    const ALONE: Launches =
        Launches { most_threads: 32, blocks_per_sm: 1, in_clusters: false, shared_bytes: 64 };

    fn module(body: &str) -> String {
        format!(
            ".target sm_90\ns[/*=shared_bytes*/];\n{ENTRY}a_x1({BODY}{ENTRY}a({body}{ENTRY}b({BODY}"
        )
    }

    fn load(module: &str, generation: u32) -> Result<String, Malformed> {
        specialize(
            module,
            "a",
            Constants::new(Generation(generation), 4, Stages::from_bits_retain(24)),
            ALONE,
        )
    }

    #[test]
    fn one_kernel_is_taken_and_its_constants_are_filled_in() {
        assert_eq!(
            load(&module(BODY), 100).unwrap(),
            ".target sm_90\ns[64];\n.visible .entry a()\n.maxntid 32\n.minnctapersm 1\n{\nmov r1,100;\nmov r2,4;\n\
             mov r3,536870912;\nmov r4,24;\nmov r5,0;\n/*sm_89*/ada;\n/*sm_90*/hopper;\n}\n"
        );
    }

    #[test]
    fn an_older_gpu_gets_its_target_and_no_newer_instruction() {
        for (generation, expected) in [(80, [false, false]), (89, [true, false]), (90, [true; 2])] {
            let ptx = load(&module(BODY), generation).unwrap();
            assert!(ptx.starts_with(&format!(".target sm_{generation}\n")), "{ptx}");
            assert_eq!(["ada;", "hopper;"].map(|op| ptx.contains(op)), expected, "{ptx}");
        }
    }

    #[test]
    fn a_kernel_for_clusters_says_so() {
        let constants = Constants::new(Generation::HOPPER, 2, Stages::NONE);
        let ptx =
            specialize(&module(BODY), "b", constants, Launches { in_clusters: true, ..ALONE })
                .unwrap();
        assert!(ptx.contains("b()\n.explicitcluster\n.maxntid 32\n"), "{ptx}");
    }

    #[test]
    fn a_mark_that_is_missing_or_doubled_is_refused_by_name() {
        for name in ["generation", "world_size", "per_rank", "stages", "compresses", "bounds"] {
            let mark = format!("/*={name}*/");
            for count in [0, 2] {
                let damaged = module(&BODY.replace(&mark, &mark.repeat(count)));
                assert_eq!(load(&damaged, 90), Err(Malformed { mark: mark.clone(), count }));
            }
        }
        for mark in [".target sm_90", "/*=shared_bytes*/", ".visible .entry a("] {
            for count in [0, 2] {
                let damaged = module(BODY).replace(mark, &mark.repeat(count));
                assert_eq!(load(&damaged, 90), Err(Malformed { mark: mark.into(), count }));
            }
        }
    }
}
