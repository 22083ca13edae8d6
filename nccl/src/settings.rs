//! Settings from the environment, which is read whenever a communicator or memory is made.

use std::ffi::OsString;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::time::Duration;

use allfuse::{Backend, Broadcast, Config, Interconnect, TransportKind};

use crate::error::{Error, Result};
use crate::lifetime::Mode;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// The back end. The emulator must be asked for, and never stands in for a missing GPU.
pub(crate) fn backend() -> Result<Backend> {
    match variable("ALLFUSE_DEVICE").as_deref() {
        None | Some("cuda") => Ok(Backend::Cuda),
        Some("cpu") => Ok(Backend::Cpu),
        Some(other) => {
            Err(Error::usage(format!("ALLFUSE_DEVICE is {other:?}; it must be cuda or cpu")))
        }
    }
}

/// How long a rank waits for another, in set-up and in calls.
pub(crate) fn timeout() -> Result<Duration> {
    let Some(text) = variable("ALLFUSE_TIMEOUT") else { return Ok(DEFAULT_TIMEOUT) };
    let timeout = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    timeout.filter(|timeout| !timeout.is_zero()).ok_or_else(|| {
        Error::usage(format!("ALLFUSE_TIMEOUT is {text:?}; it must be a number of seconds above 0"))
    })
}

/// The path of NVIDIA's library.
pub(crate) fn nvidias_library() -> Option<OsString> {
    std::env::var_os("ALLFUSE_NCCL").filter(|path| !path.is_empty())
}

/// Equal for the ranks that allfuse can join: those of one host, network namespace and user. As in NCCL,
/// `NCCL_HOSTID` makes one host count as several.
pub(crate) fn host() -> u64 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").ok();
    let network = std::fs::read_link("/proc/self/ns/net").ok();
    // SAFETY: the call has no arguments, and cannot fail.
    let user = unsafe { libc::geteuid() };
    let identity = (boot, network, user, nccl_variable("NCCL_HOSTID"));
    BuildHasherDefault::<DefaultHasher>::default().hash_one(identity)
}

/// Whether each new communicator says what it runs on, as NCCL's would.
pub(crate) fn is_verbose() -> bool {
    nccl_variable("NCCL_DEBUG").is_some_and(|level| !level.eq_ignore_ascii_case("none"))
}

/// The mode that overrides every config's.
pub(crate) fn mode() -> Result<Option<Mode>> {
    let mode = |blocking| if blocking == 0 { Mode::NonBlocking } else { Mode::Blocking };
    Ok(number("NCCL_COMM_BLOCKING")?.map(mode))
}

/// Keeps set-up from using, or even testing, the links that NCCL's variables forbid.
pub(crate) fn restrict_links(mut config: Config) -> Result<Config> {
    if number("NCCL_NVLS_ENABLE")? == Some(0) {
        config = config.broadcast(Broadcast::Unicast);
    }
    let level = match number("NCCL_P2P_DISABLE")? {
        Some(1..) => Some("LOC".into()),
        _ => nccl_variable("NCCL_P2P_LEVEL"),
    };
    let Some(level) = level else { return Ok(config) };
    // The numbers are those of old releases of NCCL, which it still takes.
    let farthest = match level.trim().to_ascii_uppercase().as_str() {
        "LOC" | "0" => return Ok(config.transport(TransportKind::Host)),
        "NVL" | "NVB" | "C2C" => Interconnect::NvLink,
        "PIX" | "1" => Interconnect::Pcie,
        "PXB" | "P2C" | "PXN" | "2" => Interconnect::PcieBridges,
        "PHB" | "3" => Interconnect::HostBridge,
        "SYS" | "4" | "5" => Interconnect::CpuLink,
        _ => {
            let levels = "LOC, NVL, PIX, PXB, PHB or SYS";
            return Err(Error::usage(format!("NCCL_P2P_LEVEL is {level:?}; it must be {levels}")));
        }
    };
    Ok(config.farthest_peer(farthest))
}

/// Refuses `NCCL_COMM_ID`. With it, ranks may have different ids, and ours would time out.
pub(crate) fn refuse_comm_id() -> Result<()> {
    let advice =
        "unset it, and give every rank the id from one ncclGetUniqueId, or set ALLFUSE_NCCL";
    match nccl_variable("NCCL_COMM_ID") {
        Some(_) => Err(Error::usage(format!("allfuse does not support NCCL_COMM_ID: {advice}"))),
        None => Ok(()),
    }
}

fn number(name: &str) -> Result<Option<u32>> {
    let refuse = |text| Error::usage(format!("{name} is {text:?}; it must be a whole number"));
    nccl_variable(name).map(|text| text.trim().parse().map_err(|_| refuse(text))).transpose()
}

/// Looks a variable up as NCCL does: in the environment, then the user's file, then the system's.
fn nccl_variable(name: &str) -> Option<String> {
    let in_home = || std::env::home_dir().map(|home| home.join(".nccl.conf"));
    let users = variable("NCCL_CONF_FILE").map(PathBuf::from).or_else(in_home);
    let in_file = |path| {
        let text = String::from_utf8_lossy(&std::fs::read(path).ok()?).into_owned();
        let mut pairs =
            text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split_once('='));
        pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().to_owned())
    };
    let mut files = users.into_iter().chain(["/etc/nccl.conf".into()]);
    variable(name).or_else(|| files.find_map(in_file)).filter(|value| !value.is_empty())
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}
