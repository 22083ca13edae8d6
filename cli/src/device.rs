//! `--device`, and what `auto` comes to on this machine.

use std::fmt::{self, Display};
use std::sync::OnceLock;
use std::time::Duration;

use allfuse::{Backend, CudaDriver, Error};
use anyhow::Result;
use clap::ValueEnum;

use crate::processes;

/// Why `auto` is not the GPU, if it is not.
static OBSTACLE: OnceLock<Option<String>> = OnceLock::new();

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum DeviceChoice {
    /// The GPU where there is one, otherwise the CPU. With the `cuda` feature, always the GPU
    #[default]
    Auto,
    /// NVIDIA GPUs, which ranks share if there are too few
    Cuda,
    /// The same kernels on an emulated GPU
    Cpu,
}

impl DeviceChoice {
    /// The first use may start the driver, unless [`Self::choose_apart`] came before.
    pub fn backend(self) -> Backend {
        self.chosen().0
    }

    /// Looks for the GPU in a child process, since a process that has started the driver cannot fork.
    ///
    /// # Safety
    /// As for [`processes::run`].
    pub unsafe fn choose_apart(self, limit: Duration) -> Result<()> {
        if self == Self::Auto && !cfg!(feature = "cuda") {
            // SAFETY: the caller's promise.
            let mut found = unsafe { processes::run(1, limit, false, |_, _| Ok(obstacle())) }?;
            OBSTACLE.get_or_init(|| found.swap_remove(0));
        }
        Ok(())
    }

    fn chosen(self) -> (Backend, &'static str) {
        match self {
            Self::Cuda => (Backend::Cuda, "chosen with --device"),
            Self::Cpu => (Backend::Cpu, "chosen with --device"),
            Self::Auto if cfg!(feature = "cuda") => (Backend::Cuda, "built with `--features cuda`"),
            Self::Auto => match OBSTACLE.get_or_init(obstacle) {
                Some(obstacle) => (Backend::Cpu, obstacle),
                None => (Backend::Cuda, "a GPU was found"),
            },
        }
    }
}

/// Names the back end, and why it was chosen.
impl Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (backend, reason) = self.chosen();
        write!(f, "device: {backend} ({reason})")
    }
}

/// Why no GPU can be used. One that is there but fails is no obstacle: the command must then fail, and
/// not succeed slowly on the emulator.
fn obstacle() -> Option<String> {
    match CudaDriver::probe().and_then(|driver| driver.check_gpu(0)) {
        Err(error @ Error::UnsupportedDevice { .. }) => Some(error.to_string()),
        _ => None,
    }
}
