//! `connect_all` for one element type, from contexts that exist already.
//!
//! | Case | Process | Kernels |
//! |---|---|---|
//! | cold | new, with `CUDA_CACHE_DISABLE=1` | compiled from PTX |
//! | warm | new | from the driver's cache on disk, where it can keep one |
//! | again | this one | from memory |

use std::env;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use allfuse::{Backend, Communicator, Device};
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode};

use crate::{RANKS, config};

/// Set in a process that is to connect once and print how many nanoseconds that took.
pub const CHILD: &str = "ALLFUSE_BENCH_CHILD";

pub fn child() {
    println!("{}", connect(&Device::for_ranks(Backend::Cuda, RANKS).unwrap()).as_nanos());
}

pub fn in_new_processes(criterion: &mut Criterion, is_quick: bool) {
    for (name, disables_cache) in [("cold", "1"), ("warm", "0")] {
        let once = || {
            let mut child = Command::new(env::current_exe().unwrap());
            child.env(CHILD, "1").env("CUDA_CACHE_DISABLE", disables_cache);
            let output = child.stderr(Stdio::inherit()).output().unwrap();
            Duration::from_nanos(String::from_utf8(output.stdout).unwrap().trim().parse().unwrap())
        };
        if is_quick {
            // Criterion would take at least ten samples.
            println!("set-up/{name}: {:.2?} in one sample\n", once());
        } else {
            bench(&mut criterion.benchmark_group("set-up"), name, once);
        }
    }
}

pub fn again(criterion: &mut Criterion, backend: Backend) {
    let devices = Device::for_ranks(backend, RANKS).unwrap();
    let name = format!("again on {backend}");
    bench(&mut criterion.benchmark_group("set-up"), &name, || connect(&devices));
}

fn bench(group: &mut BenchmarkGroup<WallTime>, name: &str, once: impl Fn() -> Duration) {
    group.sampling_mode(SamplingMode::Flat).sample_size(10).bench_function(name, |bencher| {
        bencher.iter_custom(|count| (0..count).map(|_| once()).sum());
    });
}

fn connect(devices: &[Device]) -> Duration {
    let start = Instant::now();
    let _ranks = Communicator::connect_all(&config(), devices).unwrap();
    start.elapsed()
}
