//! What lies between two GPUs. The driver knows only the GPUs that this process may use, and no PCIe
//! tree. NVML knows every GPU of the container, by its PCI address.

use std::sync::LazyLock;

use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel};
use nvml_wrapper::error::NvmlError;

use super::context::Context;
use super::driver::*;
use super::gpu::Gpu;
use crate::Result;
use crate::platform::sharing::{Identity, Interconnect};

/// NVML is slow to start, so it starts only for a peer that is hidden or has no NVLink.
static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| answer(Nvml::init()));

/// The link from a context's GPU to another GPU of its host.
pub(super) fn interconnect(context: &Context, peer: &Identity) -> Result<Interconnect> {
    let by_driver = peer.gpu.map_or(Ok(Interconnect::Unknown), |uuid| ask_driver(context, uuid))?;
    let own = context.gpu.pci_address()?;
    Ok(refine(by_driver, || answer(Survey::of(NVML.as_ref()?, &own, peer.pci_address.as_ref()?))))
}

pub(super) fn has_amd_cpu() -> bool {
    std::fs::read_to_string("/proc/cpuinfo").is_ok_and(|info| info.contains("AuthenticAMD"))
}

/// The driver names no kind of link, but only NVLink carries all of CUDA's atomics between GPUs.
fn ask_driver(context: &Context, peer: [u8; 16]) -> Result<Interconnect> {
    let (driver, own) = (context.driver, context.gpu.raw);
    let Some(peer) = find_gpu(peer)? else { return Ok(Interconnect::Unknown) };
    // SAFETY: writes one integer.
    if output(|out| unsafe { driver.cuDeviceCanAccessPeer(out, own, peer) })? == 0 {
        return Ok(Interconnect::NoPeerAccess);
    }
    let which = CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
    // SAFETY: writes one integer.
    let atomics = output(|out| unsafe { driver.cuDeviceGetP2PAttribute(out, which, own, peer) })?;
    Ok(if atomics == 0 { Interconnect::Pcie } else { Interconnect::NvLink })
}

/// Finds a GPU by its UUID, because each process numbers the GPUs differently.
fn find_gpu(uuid: [u8; 16]) -> Result<Option<CUdevice>> {
    for ordinal in 0..Gpu::count()? {
        let gpu = Gpu::get(ordinal)?;
        if gpu.uuid()? == uuid {
            return Ok(Some(gpu.raw));
        }
    }
    Ok(None)
}

/// What NVML says of two GPUs.
struct Survey {
    has_nvlink: bool,
    has_peer_access: bool,
    common_ancestor: TopologyLevel,
}

impl Survey {
    fn of(nvml: &Nvml, own: &str, peer: &str) -> Result<Self, NvmlError> {
        use P2pCapabilitiesIndex::{NvLink, Read, Write};
        let (own, peer) = (nvml.device_by_pci_bus_id(own)?, nvml.device_by_pci_bus_id(peer)?);
        let has = |what| own.p2p_status(&peer, what).map(|status| status == P2pStatus::Ok);
        Ok(Self {
            has_nvlink: has(NvLink).unwrap_or(false),
            has_peer_access: has(Read)? && has(Write)?,
            common_ancestor: own.topology_common_ancestor(peer)?,
        })
    }
}

/// Asks NVML where the driver's answer leaves something open.
fn refine(by_driver: Interconnect, survey: impl FnOnce() -> Option<Survey>) -> Interconnect {
    let is_open = matches!(by_driver, Interconnect::Pcie | Interconnect::Unknown);
    match is_open.then(survey).flatten() {
        None => by_driver,
        Some(Survey { has_peer_access: false, .. }) => Interconnect::NoPeerAccess,
        Some(Survey { has_nvlink: true, .. }) => Interconnect::NvLink,
        Some(Survey { common_ancestor, .. }) => match common_ancestor {
            TopologyLevel::Internal | TopologyLevel::Single => Interconnect::Pcie,
            TopologyLevel::Multiple => Interconnect::PcieBridges,
            TopologyLevel::HostBridge | TopologyLevel::Node => Interconnect::HostBridge,
            TopologyLevel::System => Interconnect::CpuLink,
        },
    }
}

/// Only logs NVML's failure, since the self-test tries even a link that stays unknown.
fn answer<T>(query: Result<T, NvmlError>) -> Option<T> {
    query.inspect_err(|error| tracing::debug!(%error, "NVML does not tell a link")).ok()
}

#[cfg(test)]
mod tests {
    use Interconnect::*;

    use super::*;

    #[test]
    fn nvml_tells_the_link_to_a_hidden_gpu_and_the_route_through_pcie() {
        let survey = |has_nvlink, has_peer_access, common_ancestor| {
            move || Some(Survey { has_nvlink, has_peer_access, common_ancestor })
        };
        assert_eq!(refine(Unknown, survey(true, true, TopologyLevel::System)), NvLink);
        assert_eq!(refine(Unknown, survey(false, false, TopologyLevel::Single)), NoPeerAccess);
        assert_eq!(refine(Unknown, survey(false, true, TopologyLevel::Single)), Pcie);
        assert_eq!(refine(Pcie, survey(false, true, TopologyLevel::Multiple)), PcieBridges);
        assert_eq!(refine(Pcie, survey(false, true, TopologyLevel::Node)), HostBridge);
        assert_eq!(refine(Pcie, survey(false, true, TopologyLevel::System)), CpuLink);
        assert_eq!([Pcie, Unknown].map(|link| refine(link, || None)), [Pcie, Unknown]);
        for settled in [NvLink, NoPeerAccess] {
            assert_eq!(refine(settled, || panic!("NVML is slow to start")), settled);
        }
    }

    #[cfg(any(feature = "cuda", feature = "cuda-dynamic"))]
    #[gpu_test::gpu_test]
    fn gpu_nvml_finds_a_gpu_by_the_drivers_pci_address() {
        let gpu = Gpu::get(0).unwrap();
        let found =
            NVML.as_ref().unwrap().device_by_pci_bus_id(gpu.pci_address().unwrap()).unwrap();
        let uuid = format!("GPU{:032x}", u128::from_be_bytes(gpu.uuid().unwrap()));
        assert_eq!(found.uuid().unwrap().replace('-', ""), uuid);
    }
}
