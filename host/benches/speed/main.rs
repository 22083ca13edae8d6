//! Criterion benches: the device's time for a call, the host's, and set-up.
//!
//! `--features cuda` runs them all on a GPU, and `cuda-dynamic` all but the bare driver's launch.
//! `ALLFUSE_BENCH_QUICK=1` takes only a few samples.

#[cfg(feature = "cuda")]
mod bare_launch;
mod device;
mod host;
mod set_up;

use std::env;
use std::time::Duration;

use allfuse::{Backend, Config, CudaDriver, DType};
use criterion::Criterion;

const HIDDEN: usize = 8192;
const RANKS: usize = 2;

fn config() -> Config {
    Config::new(DType::Bf16).max_hidden(HIDDEN).timeout(Duration::from_secs(10))
}

fn main() {
    if env::var_os(set_up::CHILD).is_some() {
        return set_up::child();
    }
    let is_quick = env::var_os("ALLFUSE_BENCH_QUICK").is_some();
    let millis = |quick, full| Duration::from_millis(if is_quick { quick } else { full });
    let mut criterion = Criterion::default()
        .warm_up_time(millis(10, 500))
        .measurement_time(millis(60, 2000))
        .sample_size(if is_quick { 10 } else { 50 })
        .nresamples(if is_quick { 1001 } else { 20_000 })
        .configure_from_args();

    let backend = match CudaDriver::probe() {
        Ok(_) => Backend::Cuda,
        Err(reason) => {
            println!(
                "Left out: device time, the driver's launch and compiling the kernels ({reason}).\n\
                 The rest runs on emulated GPUs.\n"
            );
            Backend::Cpu
        }
    };
    host::planning(&mut criterion);
    host::grouping(&mut criterion);
    host::launching(&mut criterion, backend);
    if backend == Backend::Cuda {
        device::calls(&mut criterion);
        set_up::in_new_processes(&mut criterion, is_quick);
    }
    set_up::again(&mut criterion, backend);
    criterion.final_summary();
}

/// The time of `iterations`, from as many batches of `size` as cover them.
fn in_batches(iterations: u64, size: u64, mut batch: impl FnMut() -> Duration) -> Duration {
    let batches = iterations.div_ceil(size);
    let total: Duration = (0..batches).map(|_| batch()).sum();
    total.mul_f64(iterations as f64 / (batches * size) as f64)
}
