//! Reports faults and long waits even if the user never asks. The watcher never calls the driver,
//! so it does not slow a call down.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use parking_lot::Mutex;

use super::departures::Departures;
use super::late_ranks::LateRanks;
use super::{FaultReport, Monitor};
use crate::Result;
use crate::setup::Lifelines;
use crate::threads::{Ticker, spawn, ticker};

/// A thread that watches one rank. Dropping the watcher reports any losses not reported yet.
pub(crate) struct Watcher {
    watch: Arc<Mutex<Watch>>,
    ticker: Option<Ticker>,
}

struct Watch {
    monitor: Monitor,
    late_ranks: LateRanks,
    departures: Departures,
    /// The fault that has been reported, with the total of its lost calls that have been reported.
    reported: Option<FaultReport>,
    callbacks: Vec<Sender<FaultReport>>,
}

impl Watcher {
    /// Call this once set-up's own calls have ended. `timeout` is any call's shortest.
    pub(crate) fn start(
        monitor: &Monitor,
        timeout: Duration,
        lifelines: Lifelines,
    ) -> Result<Self> {
        monitor.start_counting();
        let (monitor, late_ranks) = (monitor.clone(), LateRanks::new(timeout));
        let departures = Departures::new(lifelines);
        let watch =
            Watch { monitor, late_ranks, departures, reported: None, callbacks: Vec::new() };
        let watch = Arc::new(Mutex::new(watch));
        let shared = Arc::clone(&watch);
        let ticker = Some(ticker("watcher", move || shared.lock().look())?);
        Ok(Self { watch, ticker })
    }

    /// Gives the callback a thread of its own, which nothing waits for. So the callback may block,
    /// panic or drop the communicator.
    pub(crate) fn add_callback(
        &self,
        mut callback: impl FnMut(&FaultReport) + Send + 'static,
    ) -> Result<()> {
        let (sender, reports) = channel();
        spawn("callback", move || {
            for report in reports {
                if catch_unwind(AssertUnwindSafe(|| callback(&report))).is_err() {
                    tracing::warn!(rank = report.rank, "the callback for faults panicked");
                }
            }
        })?;
        let mut watch = self.watch.lock();
        watch.reported.iter().for_each(|report| _ = sender.send(report.clone()));
        watch.callbacks.push(sender);
        Ok(())
    }

    /// Ends the thread, which would only take time from the verifier's many idle communicators.
    #[cfg(test)]
    pub(crate) fn stop(&mut self) {
        self.ticker = None;
    }

    /// Reports any new losses, then ignores the monitor's page of host memory until the result is
    /// dropped: meanwhile its faults and waits belong to set-up's own calls. No kernel may be running
    /// now, and the page must be reset before that drop.
    #[must_use]
    pub(crate) fn pause(&self) -> impl Drop + use<> {
        let mut watch = self.watch.lock();
        watch.report_losses();
        watch.reported = None;
        watch.monitor.stop_counting();
        scopeguard::guard(watch.monitor.clone(), |monitor| monitor.start_counting())
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.ticker = None;
        self.watch.lock().report_losses();
    }
}

impl Watch {
    fn look(&mut self) {
        if self.monitor.is_counting() {
            self.late_ranks.warn(&self.monitor);
            self.departures.end_vain_waits(&self.monitor);
            self.monitor.end_vain_copies();
            // Report only a new fault, or a graph that is replayed in a loop would flood the log.
            if self.reported.is_none() {
                self.report_losses();
            }
        }
    }

    /// Reports the fault on the page if it is new, or has cost calls since it was last reported.
    fn report_losses(&mut self) {
        let Some(fault) = self.monitor.reported_fault() else { return };
        let (rank, all_lost) = (self.monitor.rank(), self.monitor.lost_calls_on_page());
        let earlier = self.reported.as_ref().map(|report| report.lost_calls);
        let lost_calls = all_lost.saturating_sub(earlier.unwrap_or(0));
        if earlier.is_some() && lost_calls == 0 {
            return;
        }
        let report = FaultReport { rank, fault, lost_calls, is_first: earlier.is_none() };
        log(&report);
        self.callbacks.retain(|callback| callback.send(report.clone()).is_ok());
        self.reported = Some(FaultReport { lost_calls: all_lost, is_first: true, ..report });
    }
}

fn log(&FaultReport { rank, ref fault, lost_calls, is_first }: &FaultReport) {
    match is_first {
        true => tracing::error!(rank, lost_calls, "calls end in NaN: {fault}"),
        false => tracing::error!(rank, lost_calls, "more calls ended in NaN: {fault}"),
    }
}
