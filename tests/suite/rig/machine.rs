//! The back end under test, and the communicators that have been set up on it.

use std::collections::BTreeMap;
use std::env;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use allfuse::{Backend, Broadcast, Config, CpuOptions, DType, Device};

use super::turn::{self, Turn};
use super::{Demands, Group};

/// The world sizes that most tests cover. Their groups are kept, because set-up is slow on a GPU.
const WORLDS: [usize; 5] = [1, 2, 3, 4, 8];

pub struct Machine {
    /// None for the GPU.
    emulated: Option<CpuOptions>,
    /// Left to itself, a plan multicasts only inputs that are too long for the emulator.
    demands_multicast: bool,
    demands: Demands,
    groups: Groups,
    /// The last field, so that the groups are dropped while the test still has its turn on the GPU.
    _turn: Option<Turn>,
}

/// The groups that are kept for later tests, by world size.
type Groups = Arc<Mutex<BTreeMap<usize, Group>>>;

impl Machine {
    fn new(emulated: Option<CpuOptions>) -> Self {
        Self {
            emulated,
            demands_multicast: false,
            demands: Demands::NONE,
            groups: Groups::default(),
            _turn: None,
        }
    }

    pub fn cpu(multicast: bool) -> Self {
        let options = CpuOptions::new().multicast(multicast);
        Self { demands_multicast: multicast, ..Self::new(Some(options)) }
    }

    /// The test waits for its turn when it first asks for devices or a group.
    pub fn gpu() -> Self {
        let queues = "CUDA_DEVICE_MAX_CONNECTIONS";
        assert!(env::var_os(queues).is_some(), "ranks that share a GPU need {queues}=32");
        // One device is kept for good. Otherwise the context would end with each test's devices, and
        // take seconds to start again.
        static KEPT: OnceLock<(Device, Groups)> = OnceLock::new();
        let (_, groups) = KEPT.get_or_init(|| (Device::cuda(0).unwrap(), Groups::default()));
        Self { groups: Arc::clone(groups), _turn: Some(Turn), ..Self::new(None) }
    }

    /// The same back end, with groups of its own.
    pub fn demanding(&self, demands: Demands) -> Self {
        Self {
            demands,
            demands_multicast: self.demands_multicast,
            ..Self::new(self.emulated.clone())
        }
    }

    /// Chooses between a size that the emulator can afford and one that keeps a GPU busy.
    pub fn size<T>(&self, cpu: T, gpu: T) -> T {
        if self.emulated.is_some() { cpu } else { gpu }
    }

    pub fn devices(&self, world_size: usize) -> Vec<Device> {
        match &self.emulated {
            Some(options) => (0..world_size).map(|_| Device::cpu(options.clone())).collect(),
            None => {
                turn::take();
                Device::for_ranks(Backend::Cuda, world_size).unwrap()
            }
        }
    }

    /// Ranks that all run in the first GPU's primary context, and compete for its SMs.
    pub fn devices_in_one_context(&self, world_size: usize) -> Vec<Device> {
        turn::take();
        vec![Device::cuda(0).unwrap(); world_size]
    }

    /// A new group. `ALLFUSE_TEST_TIMEOUT` sets its timeout in seconds. The default allows for a
    /// thread that other tests keep from the CPU between two ranks' launches.
    pub fn connect(&self, world_size: usize, config: Config) -> Group {
        let chosen = env::var("ALLFUSE_TEST_TIMEOUT").ok().map(|text| text.parse().unwrap());
        let timeout = Duration::from_secs(chosen.unwrap_or(self.size(60, 15)));
        let demands = self.demands.or_from_environment();
        let config = match self.demands_multicast && demands.allow_multicast() && world_size > 1 {
            true => config.broadcast(Broadcast::Multicast),
            false => config,
        };
        let group =
            Group::connect(&self.devices(world_size), &demands.apply(config).timeout(timeout));
        // The fallback to host memory would hide a broken kernel from every test.
        let declined = &group.communicator().transport().declined;
        assert!(!declined.iter().any(|reason| reason.contains("self-test")), "{declined:?}");
        group
    }

    /// For a test that connects by itself: adds the generation and the transport that are under test.
    pub fn configure(&self, config: Config) -> Config {
        self.demands.or_from_environment().apply(config)
    }

    /// Lends a group for every element type and hidden size, which earlier tests may have used.
    pub fn with_group<T>(&self, world_size: usize, test: impl FnOnce(&Group) -> T) -> T {
        if self.emulated.is_none() {
            turn::take();
        }
        let kept = self.groups.lock().unwrap().remove(&world_size);
        let group = kept.unwrap_or_else(|| {
            let config = DType::ALL.iter().copied().fold(Config::new(DType::Bf16), Config::dtype);
            self.connect(world_size, config)
        });
        let result = test(&group);
        if WORLDS.contains(&world_size) {
            self.groups.lock().unwrap().insert(world_size, group);
        }
        result
    }

    pub fn for_each_world(&self, test: impl Fn(&Group)) {
        // One rank has no multicast, so the test's `cpu_unicast` twin covers that world.
        let worlds = WORLDS.into_iter().filter(|&size| size > 1 || !self.demands_multicast);
        worlds.for_each(|world_size| self.with_group(world_size, &test));
    }
}
