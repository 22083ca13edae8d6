//! `cargo xtask check-ptx`: assembles the committed kernels as the driver would, to find spills.

use std::num::NonZeroUsize;
use std::path::Path;

use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::abi::{Constants, Generation};
use allfuse_kernels::collective::{ADMISSION, Family, GROUPED, KERNELS, Listing, TRANSFER, ptx_of};
use allfuse_kernels::hardware::ElementKind;
use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use regex::Regex;
use xshell::{Shell, cmd};

use super::build::committed;
use crate::commit::commit_number;

/// The GPU generations that the library runs on. Hopper gets every sampled case, and the
/// other generations take turns.
const GENERATIONS: [u32; 6] = [80, 86, 89, 90, 100, 120];
/// A kernel is compiled for one world size. These sizes cover the cases that compile differently:
/// within one batch of polls, an odd size, a full batch, and several batches and warps of lanes.
const WORLD_SIZES: [u32; 4] = [2, 3, 8, 72];
/// The largest world size to check before Hopper, since no machine joins more of those GPUs.
const MOST_OLDER_GPUS: u32 = 16;

/// The stack frame that a kernel with optional stages may have. Some are a few registers short, which
/// costs a few accesses to the L1 cache in a round. The plain and the fused call may not spill at all.
const STAGED_SPILL_BYTES: u32 = 64;
const OLDER_STAGED_SPILL_BYTES: u32 = 128;

/// Assembles every committed kernel with `ptxas`, and fails on spills or local memory.
#[derive(clap::Args)]
pub struct Args {
    /// The world sizes to compile for.
    #[arg(long, value_delimiter = ',', default_values_t = WORLD_SIZES)]
    ranks: Vec<u32>,
    /// The compute capabilities to compile for.
    #[arg(long, value_delimiter = ',', default_values_t = GENERATIONS)]
    generations: Vec<u32>,
    /// Only the kernels whose labels contain this, such as `gather_x4-compressed-sm_90`.
    #[arg(long, default_value = "")]
    only: String,
    /// Only one in this many of the cases, starting from one that the commit's hash chooses.
    #[arg(long, value_name = "N", default_value = "1")]
    one_in: NonZeroUsize,
    /// Keep each kernel's PTX and machine code in this folder.
    #[arg(long)]
    keep: Option<std::path::PathBuf>,
}

impl Args {
    pub fn run(self, shell: &Shell) -> Result<()> {
        let (modules, scratch) = (committed(shell)?, shell.create_temp_dir()?);
        let folder = shell.create_dir(self.keep.as_deref().unwrap_or(scratch.path()))?;
        let mut cases = Vec::new();
        for kernel in KERNELS {
            for (index, element) in kernel.elements.iter().enumerate() {
                let (module, all) = (element.name(), self.specializations(kernel).into_iter());
                let name = format!("{module}__{}", kernel.name);
                // The types differ only in their arithmetic, so they take turns at the sampled cases.
                let of_type = |constants: Constants| match element {
                    ElementKind::F32 => {
                        Constants { stages: constants.stages.in_f32(), ..constants }
                    }
                    _ => constants,
                };
                let own = all.skip(index).step_by(kernel.elements.len()).map(of_type);
                cases.extend(own.map(|constants| (module, name.clone(), constants)));
            }
        }
        for kernel in GROUPED {
            let elements = kernel.elements.iter().cycle();
            for (constants, element) in self.specializations(kernel).into_iter().zip(elements) {
                let name = format!("grouped__{}__{}", element.name(), kernel.name);
                cases.push(("grouped", name, constants));
            }
        }
        for (&generation, &ranks) in self.generations.iter().zip(self.ranks.iter().cycle()) {
            let constants = Constants::new(Generation(generation), ranks, Stages::NONE);
            cases.push(("admission", ADMISSION.into(), constants));
            cases.push(("messages", TRANSFER.into(), constants));
        }
        cases.retain(|(_, name, constants)| label(name, *constants).contains(&self.only));
        let (first, step) = (commit_number(shell)? % self.one_in, self.one_in.get());
        let cases = Vec::from_iter(cases.into_iter().skip(first).step_by(step));
        let failures = cases.par_iter().filter_map(|(module, name, constants)| {
            assemble(&modules[*module], name, *constants, &folder).err()
        });
        let failures: Vec<_> = failures.map(|failure| format!("{failure:#}")).collect();
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        println!("{} specialised kernels assemble, for {:?} ranks", cases.len(), self.ranks);
        Ok(())
    }

    /// The generations, world sizes and stages to assemble this kernel with.
    fn specializations(&self, listing: &Listing) -> Vec<Constants> {
        let on_all_ranks = |stages| self.ranks.iter().map(move |&ranks| (stages, ranks));
        let sets: Vec<_> = match listing.family {
            Family::Any if listing.kernel.has_spans => with_norm(self.sample(&[Stages::NORM])),
            Family::Any => self.sample(&[Stages::NONE, Stages::NORM]),
            Family::Staged => self.sample(&[Stages::NORM]),
            Family::Norm | Family::SplitNorm => {
                let every_form = self.ranks.last().map(|&ranks| (EVERY_FORM, ranks));
                on_all_ranks(Stages::NORM).chain(every_form).collect()
            }
            _ => on_all_ranks(Stages::NONE).collect(),
        };
        let generations = self.generations.iter().copied().map(Generation);
        let (hopper, others): (Vec<_>, Vec<_>) =
            generations.partition(|&gpu| gpu == Generation::HOPPER);
        // Each kernel starts at a different generation, so that over all kernels every set of stages
        // is assembled for every generation.
        let first = KERNELS.iter().position(|other| other == listing).unwrap_or(0);
        let dealt = others.iter().cycle().skip(first).zip(sets.iter().cycle());
        let whole = hopper.iter().flat_map(|gpu| sets.iter().map(move |set| (gpu, set)));
        let constants = |(&generation, &(stages, ranks)): (&Generation, &(Stages, u32))| {
            let most = if generation < Generation::HOPPER { MOST_OLDER_GPUS } else { ranks };
            let constants =
                Constants::new(generation, ranks.min(most), stages & listing.kernel.stages);
            Constants { compresses: listing.path.needs.compresses, ..constants }
        };
        whole.chain(dealt.take(sets.len().max(others.len()))).map(constants).collect()
    }

    /// The `basic` sets of stages on every world size, and each of [`sample_of_stages`] on one size.
    fn sample(&self, basic: &[Stages]) -> Vec<(Stages, u32)> {
        let basic = basic.iter().flat_map(|&set| self.ranks.iter().map(move |&ranks| (set, ranks)));
        basic
            .chain(sample_of_stages().into_iter().zip(self.ranks.iter().copied().cycle()))
            .collect()
    }
}

fn with_norm(mut sets: Vec<(Stages, u32)>) -> Vec<(Stages, u32)> {
    sets.retain(|(stages, _)| stages.contains(Stages::NORM));
    sets
}

/// The largest set of the norm's forms that one call can combine.
const EVERY_FORM: Stages = Stages::STRIDED
    .union(Stages::NORM)
    .union(Stages::NORM_FORMS)
    .union(Stages::NORM_GATE)
    .difference(Stages::ROUND_BEFORE_WEIGHT);

/// Sets in which every stage appears, beside others that compete with it for registers.
fn sample_of_stages() -> [Stages; 11] {
    let (finalize, reduction) = (Stages::MOE_FINALIZE, Stages::MOE_REDUCTION);
    let fused = Stages::BIAS | Stages::NORM;
    let gemma = Stages::NORM | Stages::PRE_NORM | Stages::ROUND_BEFORE_WEIGHT;
    [
        finalize | fused | Stages::FP8_GROUP,
        reduction | fused | Stages::FP8_STATIC,
        finalize | fused | Stages::FP8_PACKED,
        reduction | fused | Stages::FP8_TOKEN,
        finalize | fused | Stages::NVFP4,
        finalize | Stages::VALID_ROWS | Stages::SHARED_GATE | Stages::BIAS | Stages::STRIDED,
        gemma | Stages::RESIDUAL_SCALE | Stages::F32_WEIGHTS | Stages::MXFP8,
        Stages::NORM | Stages::MULTIPLIER | Stages::F32_RESIDUAL | Stages::MXFP4,
        fused | Stages::LAYER_NORM | Stages::INT8_TOKEN,
        Stages::NORM | Stages::INT8_WIRE,
        finalize | Stages::HYPER_CONNECTIONS | Stages::NORM | Stages::MXFP8,
    ]
}

fn label(kernel: &str, constants: Constants) -> String {
    let Constants { generation: Generation(generation), world_size, stages, .. } = constants;
    let wire = if constants.compresses { "-compressed" } else { "" };
    format!("{kernel}{wire}-sm_{generation}-{world_size}-ranks-stages-{stages:x}")
}

fn assemble(module: &str, kernel: &str, constants: Constants, folder: &Path) -> Result<()> {
    let (name, Constants { generation: Generation(generation), stages, .. }) =
        (label(kernel, constants), constants);
    let [ptx, cubin] = ["ptx", "cubin"].map(|kind| folder.join(format!("{name}.{kind}")));
    let shell = Shell::new()?;
    shell.write_file(&ptx, ptx_of(module, kernel, constants)?)?;
    let architecture = format!("sm_{generation}");
    let output =
        cmd!(shell, "ptxas --verbose --gpu-name {architecture} {ptx} --output-file {cubin}")
            .arg("--warning-as-error")
            .ignore_status()
            .output()
            .context("this check needs CUDA's `ptxas` on the PATH")?;
    let report = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{name}: {}", report.trim());

    let frame = Regex::new(r"(\d+) bytes stack frame")?.captures(&report);
    let bytes: u32 =
        frame.with_context(|| format!("{name}: no stack frame in {report}"))?[1].parse()?;
    let is_older = constants.generation < Generation::HOPPER;
    let may_spill = stages.has_more_than_norm();
    let allowed = if is_older { OLDER_STAGED_SPILL_BYTES } else { STAGED_SPILL_BYTES };
    ensure!(bytes <= if may_spill { allowed } else { 0 }, "{name} spills {bytes} bytes");
    Ok(())
}
