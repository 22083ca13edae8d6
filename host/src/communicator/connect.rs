//! The collective steps of a communicator's life.

use std::sync::atomic::AtomicU32;

use super::Communicator;
use super::engine::Engine;
use super::self_test::SelfTest;
use crate::bootstrap::Threads;
use crate::config::check_world_size;
use crate::setup::{Group, Policy, SharedMemory};
use crate::{Bootstrap, Config, Device, Error, Result};

impl Communicator {
    /// Joins the ranks of a bootstrap. Every one of them must call this.
    ///
    /// It compiles and loads the kernels, shares the workspaces and tests them. If that fails on
    /// one rank, all get an error that names it.
    pub fn connect(
        config: &Config,
        device: &Device,
        bootstrap: &mut dyn Bootstrap,
    ) -> Result<Self> {
        config.check(bootstrap.world_size())?;
        let group = &mut Group::new(bootstrap, config.setup_timeout)?;
        let dtypes = format!("{:?}", config.dtypes);
        group.agree(&[("the element types", &dtypes), ("max_hidden", &config.max_hidden)])?;

        let engine = Engine::load(config, device, group)?;
        let self_test = group.confirm("preparing its self-test", SelfTest::new(config, &engine))?;
        let memory = SharedMemory::establish(
            device.0.sharing(),
            group,
            engine.limits.workspace_bytes(),
            Policy::default(),
            &|window| engine.initialise(window),
            &|window| self_test.run(&engine, window),
        )?;
        Ok(Self { config: config.clone(), memory, self_test, engine, next_call: AtomicU32::new(0) })
    }

    /// Connects a rank on each device, all in this process, and returns them in rank order.
    pub fn connect_all(config: &Config, devices: &[Device]) -> Result<Vec<Self>> {
        check_world_size(devices.len())?;
        std::thread::scope(|scope| {
            let ranks =
                devices.iter().zip(Threads::group(devices.len())).map(|(device, mut rank)| {
                    let connect = move || Self::connect(config, device, &mut rank);
                    std::thread::Builder::new().spawn_scoped(scope, connect)
                });
            let ranks: Result<Vec<_>, _> = ranks.collect();
            let ranks = ranks.map_err(Error::system("starting a rank's thread"))?.into_iter();
            ranks
                .map(|rank| rank.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }

    /// Revives the communicator and its graphs after a [`Fault`](crate::Fault). Every rank must
    /// call this, and launch nothing meanwhile.
    ///
    /// Calls that are still queued are aborted.
    pub fn reset(&mut self, bootstrap: &mut dyn Bootstrap) -> Result<()> {
        let stopped = self.engine.stop();
        let group = &mut self.regroup(bootstrap)?;
        // Once this exchange is over, no rank has a kernel that could write to another.
        let numbers =
            group.exchange("stopping its kernels", stopped.map(|()| *self.next_call.get_mut()))?;
        *self.next_call.get_mut() = numbers.into_iter().max().unwrap_or(0);
        let cleared = self.engine.initialise(self.memory.window());
        // Some workspace may still hold old packs, so nothing may be launched.
        group
            .confirm("clearing its workspace", cleared)
            .inspect_err(|_| self.engine.monitor.abort())
    }

    /// Meets the same ranks again.
    fn regroup<'a>(&self, bootstrap: &'a mut dyn Bootstrap) -> Result<Group<'a>> {
        let (found, own) =
            ((bootstrap.rank(), bootstrap.world_size()), (self.rank(), self.world_size()));
        let mut group = Group::new(bootstrap, self.config.setup_timeout)?;
        let same = if found == own {
            Ok(())
        } else {
            let ((rank, of), (own_rank, own_of)) = (found, own);
            let reason =
                format!("the bootstrap is rank {rank} of {of}, not {own_rank} of {own_of}");
            Err(Error::InvalidConfig { reason })
        };
        group.confirm("checking its bootstrap", same)?;
        Ok(group)
    }
}
