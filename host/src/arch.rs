//! The GPU generations that the kernels have code for.

use allfuse_kernels::abi::Generation;

/// A generation of GPU, by its compute capability. Results are the same bits on all of them.
///
/// It is displayed as a PTX target, such as `sm_80`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
#[non_exhaustive]
pub enum Arch {
    /// Ampere: A100 and A30.
    #[strum(to_string = "sm_80")]
    Sm80,
    /// Ampere: RTX 30, A10, A40 and RTX A6000.
    #[strum(to_string = "sm_86")]
    Sm86,
    /// Ada: RTX 40, L4 and L40. It adds conversions to FP8.
    #[strum(to_string = "sm_89")]
    Sm89,
    /// Hopper, whose code Blackwell runs too. It adds clusters, multicast and dependent launch.
    #[strum(to_string = "sm_90")]
    Sm90,
}

impl Arch {
    /// Every generation, the oldest first.
    pub const ALL: &[Self] = &[Self::Sm80, Self::Sm86, Self::Sm89, Self::Sm90];

    /// The newest generation whose code `gpu` runs. GPUs before Ampere are refused elsewhere.
    pub(crate) fn of(gpu: Generation) -> Self {
        Self::ALL.iter().copied().rfind(|arch| arch.generation() <= gpu).unwrap_or(Self::Sm80)
    }

    /// The generation to compile for, on a GPU of generation `gpu`. GPUs after Hopper get their
    /// own, because launch bounds that suit Hopper's registers would make them spill.
    pub(crate) fn code_on(self, gpu: Generation) -> Generation {
        if self == Self::Sm90 { gpu } else { self.generation() }
    }

    pub(crate) fn generation(self) -> Generation {
        match self {
            Self::Sm80 => Generation::AMPERE,
            Self::Sm86 => Generation(86),
            Self::Sm89 => Generation::ADA,
            Self::Sm90 => Generation::HOPPER,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_runs_the_newest_code_that_is_not_newer_than_itself() {
        let archs = [80, 86, 87, 89, 90, 100, 120].map(|gpu| Arch::of(Generation(gpu)).to_string());
        assert_eq!(archs, ["sm_80", "sm_86", "sm_86", "sm_89", "sm_90", "sm_90", "sm_90"]);
    }

    #[test]
    fn blackwell_gets_the_code_that_is_assembled_for_it() {
        let code = [(Arch::Sm90, 90), (Arch::Sm90, 100), (Arch::Sm90, 120), (Arch::Sm86, 120)];
        assert_eq!(code.map(|(arch, gpu)| arch.code_on(Generation(gpu)).0), [90, 100, 120, 86]);
    }
}
