//! `allfuse doctor`: what works on this machine, found by trying it.

use std::fmt::{self, Display};
use std::time::Duration;

use allfuse::{
    Backend, Broadcast, Communicator, Config, CudaDriver, DType, Device, HandleKind, Transport,
    TransportKind,
};
use anyhow::Result;
use itertools::Itertools;

use crate::console::say;
use crate::topology;

// What to do about each failure.
const BUILD: &str =
    "build with the default feature `cuda-dynamic`; until then only `--device cpu` works";
const DRIVER: &str = "install an NVIDIA driver for CUDA 12.4 or newer (R550), check that \
    `nvidia-smi` lists the GPUs and that CUDA_VISIBLE_DEVICES does not hide them, and start \
    containers with `--gpus all`";
const GPU: &str = "use GPUs of compute capability 8.0 (Ampere) or more, and hide the others with CUDA_VISIBLE_DEVICES";
const KERNELS: &str =
    "free some memory on the GPU, and check that its compute mode admits this process";
const PEERS: &str = "optional, as host memory gives the same results more slowly: group only GPUs \
    that `nvidia-smi topo -p2p w` shows as OK; over PCIe, ACS or the IOMMU may be dropping their \
    stores";
const HOST: &str = "needed only without peer access: allow this process memfd_create and a few MiB \
    of pinned memory a rank, on native Linux";
const DESCRIPTORS: &str = "allow this process Unix sockets, and raise `ulimit -n` if it is low; \
    without descriptors, processes need fabric handles";
const FABRIC: &str = "needed only across hosts: run nvidia-imex, and give this user and container \
    a channel in /dev/nvidia-caps-imex-channels";
const MULTICAST: &str = "optional, as unicast gives the same results: it needs several GPUs on an \
    NVSwitch, with nvidia-fabricmanager running";
const CPU: &str = "allow this process memfd_create, threads and Unix sockets";

pub fn run() -> Result<()> {
    let with = |built| if built { "with" } else { "without" };
    let has_cuda = cfg!(any(feature = "cuda", feature = "cuda-dynamic"));
    let (cuda, mpi) = (with(has_cuda), with(cfg!(feature = "mpi")));
    let version = env!("CARGO_PKG_VERSION");
    say(format_args!("allfuse {version}, built {cuda} cuda and {mpi} mpi"))?;

    let driver = CudaDriver::probe();
    let summary = driver.as_ref().map(|CudaDriver { version: (major, minor), gpus, .. }| {
        format!("CUDA {major}.{minor}; GPUs visible: {gpus}")
    });
    report("driver", summary, if has_cuda { DRIVER } else { BUILD })?;
    let gpus = usable_gpus(driver.map_or(0, |driver| driver.gpus))?;
    if gpus.is_empty() {
        for subject in
            ["peer access", "host memory", "file descriptors", "fabric handles", "multicast"]
        {
            line(subject, "--", "not tried: there is no usable GPU")?;
        }
    } else {
        links(&gpus)?;
        peer_access(&gpus)?;
        transports(&gpus)?;
    }
    let emulated = Device::for_ranks(Backend::Cpu, 2)?;
    report("CPU back end", all_reduce(&emulated, config().handles(HandleKind::Descriptor)), CPU)
}

/// The GPUs that can run the kernels, with their ordinals.
fn usable_gpus(count: usize) -> Result<Vec<(usize, Device)>> {
    let mut usable = Vec::new();
    for ordinal in 0..count {
        let subject = &format!("GPU {ordinal}");
        match Device::cuda(ordinal) {
            Ok(device) => {
                let ran = all_reduce(std::slice::from_ref(&device), config());
                report(subject, ran.as_ref().map(|_| &device), KERNELS)?;
                usable.extend(ran.is_ok().then_some((ordinal, device)));
            }
            Err(error) => report(subject, Err::<&str, _>(error), GPU)?,
        }
    }
    Ok(usable)
}

/// Prints the topology. Every transport knows it, so any that works will do.
fn links(gpus: &[(usize, Device)]) -> Result<()> {
    if gpus.len() == 1 {
        return line("topology", "--", "there is one GPU");
    }
    let ordinals: Vec<_> = gpus.iter().map(|&(ordinal, _)| ordinal).collect();
    match all_reduce(&devices(gpus), config()) {
        Ok(ran) => line("topology", "ok", topology::describe(&ran.transport, &ordinals)),
        Err(_) => line("topology", "--", "not known: no transport joins the GPUs"),
    }
}

/// Tries all GPUs together, and pair by pair only if that fails.
fn peer_access(gpus: &[(usize, Device)]) -> Result<()> {
    if gpus.len() == 1 {
        return line("peer access", "--", "not tried: there is one GPU, which ranks can share");
    }
    let unicast = || config().transport(TransportKind::Peer).broadcast(Broadcast::Unicast);
    let together = all_reduce(&devices(gpus), unicast());
    report("peer access", together.as_ref(), PEERS)?;
    if together.is_err() && gpus.len() > 2 {
        for ((first, one), (second, other)) in gpus.iter().tuple_combinations() {
            let works = all_reduce(&[one.clone(), other.clone()], unicast()).is_ok();
            line(&format!("  GPUs {first} and {second}"), if works { "ok" } else { "no" }, "")?;
        }
    }
    Ok(())
}

fn transports(gpus: &[(usize, Device)]) -> Result<()> {
    let all = devices(gpus);
    // Handing memory over takes two ranks, so a lone GPU is split if it can be.
    let halves = (all.len() == 1).then(|| Device::for_ranks(Backend::Cuda, 2).ok()).flatten();
    let ranks = halves.as_ref().unwrap_or(&all);
    report("host memory", all_reduce(ranks, config().transport(TransportKind::Host)), HOST)?;
    for (kind, remedy) in [(HandleKind::Descriptor, DESCRIPTORS), (HandleKind::Fabric, FABRIC)] {
        let config = config().handles(kind).broadcast(Broadcast::Unicast);
        report(&kind.to_string(), all_reduce(ranks, config), remedy)?;
    }
    report("multicast", all_reduce(&all, config().broadcast(Broadcast::Multicast)), MULTICAST)
}

fn devices(gpus: &[(usize, Device)]) -> Vec<Device> {
    gpus.iter().map(|(_, device)| device.clone()).collect()
}

fn config() -> Config {
    Config::new(DType::Bf16).max_hidden(1024).setup_timeout(Duration::from_secs(20))
}

/// Tries an all-reduce on these devices. Connecting is enough, since set-up ends with a checked one.
fn all_reduce(devices: &[Device], config: Config) -> allfuse::Result<Ran> {
    let ranks = Communicator::connect_all(&config, devices)?;
    Ok(Ran { ranks: ranks.len(), transport: ranks[0].transport().clone() })
}

struct Ran {
    ranks: usize,
    transport: Transport,
}

impl Display for Ran {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a {}-rank all-reduce was right, by {}", self.ranks, self.transport)
    }
}

fn report(subject: &str, outcome: Result<impl Display, impl Display>, remedy: &str) -> Result<()> {
    match outcome {
        Ok(detail) => line(subject, "ok", detail),
        Err(reason) => line(subject, "no", reason)
            .and_then(|()| line("", "", format_args!("remedy: {remedy}"))),
    }
}

fn line(subject: &str, verdict: &str, detail: impl Display) -> Result<()> {
    say(format!("{subject:<17} {verdict:<3} {detail}").trim_end())
}
