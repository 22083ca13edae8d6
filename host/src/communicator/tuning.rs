//! Replacing the model's choice of plans with a measured one.

use std::time::Instant;

use super::Communicator;
use crate::plan::Limits;
use crate::threads::together;
use crate::tune::{self, Hardware};
use crate::{Bootstrap, Call, Plan, Result, TuneOptions, Tuning};

impl Communicator {
    /// Times the likely plans for some shapes, and from then on uses those that were fastest on the
    /// slowest rank. Every rank must call this with the same options, and launch nothing meanwhile.
    ///
    /// It waits for earlier calls, borrows up to 256 MiB of device memory, and replaces any earlier
    /// tuning. Other shapes keep their untuned plans, and so do graphs that were captured before.
    /// No result changes by a bit.
    ///
    /// ```
    /// # use allfuse::{Backend, Communicator, Config, DType, Device, TuneOptions, Tuning};
    /// # fn main() -> allfuse::Result<()> {
    /// # let devices = Device::for_ranks(Backend::Cpu, 2)?;
    /// let mut ranks = Communicator::connect_all(&Config::new(DType::Bf16), &devices)?;
    /// let text = Communicator::tune_all(&mut ranks, &TuneOptions::new(64, 2))?.to_string();
    /// // At the next start:
    /// Communicator::load_tuning_all(&mut ranks, &text.parse()?)?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn tune(&mut self, options: &TuneOptions, bootstrap: &mut dyn Bootstrap) -> Result<Tuning> {
        let group = &mut self.regroup(bootstrap)?;
        let start = Instant::now();
        group.agree(&[("the options for tuning", &digest(&format!("{options:?}")))])?;
        let cells = options.cells(self)?;
        let idle = self.check_awake().and_then(|()| self.wait_for_users_of_memory());
        let idle = idle.and_then(|()| self.note_first_call());
        group.confirm("waiting for its calls", idle.and_then(|()| self.status()))?;
        let hardware = Hardware::of(self, group)?;

        let next_call = *self.next_call.get_mut();
        let table = tune::measure(self, &self.engine.stream, group, &cells, options, start);
        // After a failure the ranks may have captured different numbers of calls.
        *self.next_call.get_mut() = next_call;
        let restored = self.restore_first_call();
        self.engine.limits.table = table?;
        group.confirm("setting its deadlines", restored)?;
        Ok(Tuning { hardware, table: self.engine.limits.table.clone() })
    }

    /// [`tune`](Self::tune) for all the ranks of [`connect_all`](Self::connect_all), in rank order.
    pub fn tune_all(ranks: &mut [Self], options: &TuneOptions) -> Result<Tuning> {
        Ok(together(ranks.iter_mut(), |rank, mut own| rank.tune(options, &mut own))?.swap_remove(0))
    }

    /// Uses the plans of an earlier [`tune`](Self::tune), in place of any others. Every rank must
    /// call this with the same tuning.
    ///
    /// # Errors
    /// [`Error::ForeignTuning`](crate::Error::ForeignTuning) names what differs from the hardware
    /// that it was made on. The communicator then keeps the plans that it had.
    pub fn load_tuning(&mut self, tuning: &Tuning, bootstrap: &mut dyn Bootstrap) -> Result<()> {
        let group = &mut self.regroup(bootstrap)?;
        group.agree(&[("the tuning", &digest(&tuning.to_string()))])?;
        Hardware::of(self, group)?.accept(&tuning.hardware)?;
        self.engine.limits.table = tuning.table.clone();
        Ok(())
    }

    /// [`load_tuning`](Self::load_tuning) for all the ranks of [`connect_all`](Self::connect_all),
    /// in rank order.
    pub fn load_tuning_all(ranks: &mut [Self], tuning: &Tuning) -> Result<()> {
        together(ranks.iter_mut(), |rank, mut own| rank.load_tuning(tuning, &mut own)).map(drop)
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.engine.limits
    }

    pub(crate) fn candidates(&self, call: &Call) -> Result<Vec<Plan>> {
        Ok(self.engine.limits.candidates(self.work(call)?))
    }
}

/// Stands for a text that may be too long to exchange.
fn digest(text: &str) -> String {
    format!("checksum {:08x}", crc32fast::hash(text.as_bytes()))
}
