//! The settings of an emulated GPU.

use super::cpu::Defect;
use super::sharing::Interconnect;

/// The properties of an emulated GPU.
#[derive(Clone, Debug)]
#[must_use]
pub struct CpuOptions {
    pub(crate) sm_count: u32,
    pub(crate) multicast: bool,
    pub(crate) interconnect: Interconnect,
    pub(crate) defect: Option<Defect>,
}

impl CpuOptions {
    /// Eight SMs, with NVLink and multicast.
    pub fn new() -> Self {
        Self { sm_count: 8, multicast: true, interconnect: Interconnect::NvLink, defect: None }
    }

    /// Sets the number of SMs, each of which holds one block. The widest rows need 8; with
    /// fewer, lower [`Config::max_hidden`](crate::Config::max_hidden).
    pub fn sm_count(self, sm_count: u32) -> Self {
        Self { sm_count, ..self }
    }

    /// Sets whether the device has multicast.
    pub fn multicast(self, multicast: bool) -> Self {
        Self { multicast, ..self }
    }

    /// Sets what the device reports between itself and every peer. With
    /// [`Interconnect::NoPeerAccess`] ranks fall back to host memory.
    pub fn interconnect(self, interconnect: Interconnect) -> Self {
        Self { interconnect, ..self }
    }

    /// Public only for this project's tests. Any release may change it.
    #[doc(hidden)]
    pub fn defect(self, defect: Defect) -> Self {
        Self { defect: Some(defect), ..self }
    }
}

impl Default for CpuOptions {
    fn default() -> Self {
        Self::new()
    }
}
