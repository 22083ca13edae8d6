//! Setting a communicator up.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use super::copier::Copier;
use super::engine::Engine;
use super::estate::Estate;
use super::pending::Pending;
use super::registered::Registry;
use super::self_test::SelfTest;
use super::transfer::Messenger;
use super::{Communicator, quiet};
use crate::config::check_world_size;
use crate::fault::Watcher;
use crate::plan::Multicast;
use crate::platform::Order;
use crate::setup::{Attempt, Group, Lifelines, SharedMemory, first_that_works};
use crate::threads::together;
use crate::{Bootstrap, Broadcast, Config, Device, Result, TransportKind};

impl Communicator {
    /// Joins the ranks of a bootstrap. Every one of them must call this.
    ///
    /// It compiles and loads the kernels, shares the workspaces and tests them. If that fails on
    /// one rank, all get an error that names it. Ranks that cannot map one another's memory, or
    /// fail the test, fall back to host memory: see [`transport`](Self::transport).
    ///
    /// It waits for no other work on the GPU, unless the context has yet to load these kernels for
    /// this number of ranks: the driver loads none while others run. If that wait could not end,
    /// every rank gets [`Error::LoadBlocked`](crate::Error::LoadBlocked) and no call is lost.
    pub fn connect(
        config: &Config,
        device: &Device,
        bootstrap: &mut dyn Bootstrap,
    ) -> Result<Self> {
        check_world_size(bootstrap.world_size())?;
        let joined = Group::new(bootstrap, config.bootstrap_timeout()).and_then(|mut group| {
            group.confirm("checking its settings", config.check()).map(|()| group)
        });
        // The others have been told. This rank's own mistake is the better error for it.
        config.check()?;
        let group = &mut joined?;
        let dtypes = format!("{:?}", config.dtypes);
        let patterns: Vec<_> =
            config.staged.iter().map(|m| format!("{} {}", m.dtype, m.pattern)).collect();
        group.agree(&[
            ("the element types", &dtypes),
            ("the patterns", &format!("{patterns:?}")),
            ("the collectives", &format!("{:?}", config.collectives)),
            ("plain_only", &config.is_plain_only),
            ("issue_order", &(config.order == Order::OfIssue)),
            ("max_sms", &config.max_sms.map_or("no limit".into(), |sms| sms.to_string())),
            ("the wire", &config.wire),
            ("copy_engines", &config.has_copy_engines),
            ("messages", &config.has_messages),
            ("groups", &config.has_groups),
            ("max_hidden", &config.max_hidden),
            ("registered_bytes", &config.registered_bytes),
        ])?;

        let estate = Arc::new(Estate::default());
        let attempt = |group: &mut Group, attempt: &mut _| {
            Parts::new(config, device, &estate, group, attempt)
        };
        let Parts { memory, registry, self_test, mut engine, copier } =
            first_that_works(device.0.sharing(), group, config.policy, attempt)?;
        engine.limits.multicast = match (memory.window().multicast, config.policy.broadcast) {
            (None, _) => Multicast::Unavailable,
            (Some(_), Some(Broadcast::Multicast)) => Multicast::Demanded,
            (Some(_), _) => Multicast::Available,
        };
        let deadline = engine.private.await_first_call(config.first_timeout());
        group.confirm("setting its deadlines", deadline)?;
        let shortest = config.usual_timeout().min(config.first_timeout());
        let watcher = Watcher::start(&engine.monitor, shortest, Lifelines::exchange(group)?);
        let watcher = group.confirm("starting its watcher", watcher)?;
        engine.needed_by_replays().into_iter().for_each(|part| estate.keep(part));
        engine.limits.route.has_copy_engines = copier.is_ok();
        let pending = Pending::new(&engine, copier, config.order, estate.clone());
        let pending = Arc::new(group.confirm("making its events", pending)?);
        let messenger =
            Messenger::new(config, &*device.0, engine.world_size as usize, estate.clone());
        let messenger = group.confirm("ordering its messages", messenger)?;
        quiet::register(&pending);
        Ok(Self {
            config: config.clone(),
            watcher,
            pending,
            memory: ManuallyDrop::new(memory),
            estate,
            refusals: Default::default(),
            messenger,
            registry,
            self_test,
            engine,
            next_call: AtomicU32::new(0),
            awaits_first_call: true,
        })
    }

    /// Connects a rank on each device, all in this process, and returns them in rank order.
    pub fn connect_all(config: &Config, devices: &[Device]) -> Result<Vec<Self>> {
        together(devices.iter(), |device, mut own| Self::connect(config, device, &mut own))
    }
}

/// The parts of a communicator that depend on its transport.
struct Parts {
    memory: SharedMemory,
    registry: Registry,
    self_test: SelfTest,
    engine: Engine,
    copier: Result<Copier, String>,
}

impl Parts {
    /// `None`, on every rank, if this transport does not work.
    fn new(
        config: &Config,
        device: &Device,
        estate: &Arc<Estate>,
        group: &mut Group,
        attempt: &mut Attempt,
    ) -> Result<Option<Self>> {
        let engine = Engine::load(config, device, group, attempt.link())?;
        let mut registry = Registry::new(engine.limits.workspace_bytes(), config.registered_bytes);
        if attempt.kind == TransportKind::Host {
            let moved = registry.keep_on_device(device.0.sharing());
            group.confirm("allocating its registered memory", moved)?;
        }
        let self_test = SelfTest::new(config, &engine, &registry, &attempt.watchdogs);
        let self_test = group.confirm("preparing its self-test", self_test)?;
        let memory = SharedMemory::establish(
            attempt,
            group,
            registry.end(),
            engine.limits.arch,
            &|window| engine.initialise(window),
            &|window| self_test.run(&engine, window),
        )?;
        let Some(memory) = memory else { return Ok(None) };
        let longest = config.usual_timeout().max(config.first_timeout());
        if let Some(warning) = attempt.watchdogs.warning(group.rank(), longest) {
            tracing::warn!("{warning}");
        }
        let copier = Copier::connect(config, &engine, estate, group, attempt)?;
        Ok(Some(Self { memory, registry, self_test, engine, copier }))
    }
}
