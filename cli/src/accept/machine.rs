//! The hardware and its topology, for the report.

use std::process::Command;
use std::{env, fs};

use allfuse::{Backend, CudaDriver};
use serde::{Deserialize, Serialize};

const IMEX_CHANNELS: &str = "/dev/nvidia-caps-imex-channels";
const INVENTORY: &str = "--query-gpu=index,name,pci.bus_id,compute_cap,memory.total,\
    driver_version,compute_mode,mig.mode.current";

#[derive(Serialize, Deserialize)]
pub struct Machine {
    system: String,
    device: String,
    /// The GPUs that ranks can use: none on the emulator.
    pub gpus: usize,
    nvidia: Option<Nvidia>,
}

#[derive(Serialize, Deserialize)]
struct Nvidia {
    driver: String,
    cuda_visible_devices: Option<String>,
    imex_channels: usize,
    inventory: Vec<String>,
    topology: Vec<String>,
    peer_reads: Vec<String>,
    peer_writes: Vec<String>,
}

impl Machine {
    /// Never fails: where a fact cannot be found out, the report has the reason instead.
    pub fn survey(backend: Backend) -> Self {
        let names = rustix::system::uname();
        let system = [names.sysname(), names.release(), names.machine()];
        let system = system.map(|name| name.to_string_lossy()).join(" ");
        let driver = (backend != Backend::Cpu).then(CudaDriver::probe);
        let gpus = driver.iter().flatten().map(|driver| driver.gpus).sum();
        Self { system, device: backend.to_string(), gpus, nvidia: driver.map(Nvidia::survey) }
    }
}

impl Nvidia {
    fn survey(driver: allfuse::Result<CudaDriver>) -> Self {
        Self {
            driver: match driver {
                Ok(CudaDriver { version: (major, minor), .. }) => format!("CUDA {major}.{minor}"),
                Err(error) => error.to_string(),
            },
            cuda_visible_devices: env::var("CUDA_VISIBLE_DEVICES").ok(),
            imex_channels: fs::read_dir(IMEX_CHANNELS).map_or(0, Iterator::count),
            inventory: nvidia_smi(&[INVENTORY, "--format=csv"]),
            topology: nvidia_smi(&["topo", "-m"]),
            peer_reads: nvidia_smi(&["topo", "-p2p", "r"]),
            peer_writes: nvidia_smi(&["topo", "-p2p", "w"]),
        }
    }
}

/// The lines that `nvidia-smi` prints with these arguments.
fn nvidia_smi(arguments: &[&str]) -> Vec<String> {
    let text = match Command::new("nvidia-smi").args(arguments).output() {
        Ok(output) => String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
        Err(error) => format!("cannot run nvidia-smi: {error}"),
    };
    // `nvidia-smi` underlines its headings even when it prints to a pipe.
    let text = text.replace("\x1b[4m", "").replace("\x1b[0m", "");
    text.lines().filter(|line| !line.trim().is_empty()).map(String::from).collect()
}
