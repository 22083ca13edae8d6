//! What was found, and whether that is a pass.

use std::fmt::{self, Display};
use std::time::Instant;

use allfuse::{Broadcast, HandleKind, TransportKind};
use anyhow::{Error, Result, ensure};
use serde::{Deserialize, Serialize, Serializer};

use super::Args;
use super::machine::Machine;
use crate::console::say;
use crate::destination::Destination;

#[derive(Serialize)]
struct Report {
    allfuse: &'static str,
    passed: bool,
    failures: Vec<String>,
    seconds: f64,
    machine: Machine,
    ranks: usize,
    dtype: String,
    transports: Vec<Trial>,
}

/// One transport's part of the report.
#[derive(Serialize)]
pub struct Trial {
    #[serde(flatten)]
    pub route: Route,
    #[serde(flatten)]
    pub findings: Findings,
}

/// One setting to try: a transport, and whether it joins threads or processes.
#[derive(Clone, Copy, Serialize)]
pub struct Route {
    #[serde(serialize_with = "by_name")]
    pub ranks_are: Ranks,
    #[serde(serialize_with = "by_name")]
    pub transport: TransportKind,
    #[serde(serialize_with = "by_name")]
    pub handles: HandleKind,
    #[serde(serialize_with = "by_name")]
    pub broadcast: Broadcast,
}

fn by_name<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Ranks {
    Threads,
    Processes,
}

/// A feature that a machine may lack and still pass, unless `--require` names it.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Feature {
    /// Needs an NVSwitch
    Multicast,
    /// Fabric handles. Needs an IMEX channel
    Fabric,
    /// Peer access. Without it ranks go through host memory
    Peer,
}

#[derive(Serialize, Deserialize)]
pub struct Findings {
    pub result: Verdict,
    /// Why the result is not `Ok`.
    pub reason: Option<String>,
    /// Each rank's device and host.
    pub devices: Vec<String>,
    pub paths: Vec<PathResult>,
    /// `None` unless every path was right.
    pub rates: Option<Rates>,
}

/// A rank's input to a long plain sum over that sum's time, in GB/s.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Rates {
    #[serde(rename = "sms_GBps")]
    pub sms: f64,
    /// `None` if the ranks have no copy engines.
    #[serde(rename = "copy_engines_GBps")]
    pub copy_engines: Option<f64>,
}

impl Rates {
    pub fn least(self, other: Self) -> Self {
        let copy_engines = self.copy_engines.zip(other.copy_engines).map(|(a, b)| a.min(b));
        Self { sms: self.sms.min(other.sms), copy_engines }
    }
}

impl Display for Rates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.1} GB/s by SMs", self.sms)?;
        self.copy_engines.iter().try_for_each(|rate| write!(f, ", {rate:.1} by copy engines"))
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Unavailable,
    Failed,
}

/// One kind of plan on one kind of call.
#[derive(Serialize, Deserialize)]
pub struct PathResult {
    pub call: String,
    pub plan: String,
    pub result: Verdict,
    pub reason: Option<String>,
    /// Microseconds a call, on the slowest rank.
    pub us: f64,
}

impl Findings {
    pub fn failed(error: Error) -> Self {
        let reason = Some(format!("{error:#}"));
        Self {
            result: Verdict::Failed,
            reason,
            devices: Vec::new(),
            paths: Vec::new(),
            rates: None,
        }
    }
}

impl Trial {
    fn name(&self) -> String {
        let Route { ranks_are, transport, handles, broadcast } = self.route;
        let by =
            if transport == TransportKind::Host { "host memory" } else { &broadcast.to_string() };
        format!("{ranks_are}, {by} over {handles}")
    }

    fn is(&self, verdict: Verdict) -> bool {
        self.findings.result == verdict
    }
}

impl Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Findings { result, reason, paths, rates, .. } = &self.findings;
        let reason = reason.as_deref().unwrap_or_default();
        write!(f, "{:<44} ", self.name())?;
        match result {
            Verdict::Ok => {
                write!(f, "ok: all {} paths were right", paths.len())?;
                rates.iter().try_for_each(|rates| write!(f, "; {rates}"))
            }
            Verdict::Unavailable => write!(f, "unavailable: {reason}"),
            Verdict::Failed => write!(f, "FAILED: {reason}"),
        }
    }
}

impl Args {
    /// Writes the report to `out`. Then fails unless the machine passed.
    pub(super) fn conclude(
        &self,
        ranks: usize,
        machine: Machine,
        transports: Vec<Trial>,
        start: Instant,
        out: &Destination,
    ) -> Result<()> {
        let right = transports.iter().filter(|trial| trial.is(Verdict::Ok)).count();
        let (failures, unavailable) =
            (failures(&transports, &self.require), transports.len() - right);
        let (allfuse, dtype) = (env!("CARGO_PKG_VERSION"), self.dtype.to_string());
        let (passed, seconds) = (failures.is_empty(), start.elapsed().as_secs_f64());
        let report =
            Report { allfuse, passed, failures, seconds, machine, ranks, dtype, transports };
        out.write(format!("{}\n", serde_json::to_string_pretty(&report)?).as_bytes())?;
        say(format_args!("wrote {}", self.out.display()))?;
        ensure!(passed, "not accepted: {}", report.failures.join("; "));
        say(format!(
            "ok: every path was right on {right} transports, in {seconds:.1} s; {unavailable} were unavailable"
        ))
    }
}

/// The reasons not to accept the machine. Threads and processes each need a transport, and one with
/// each required feature.
fn failures(trials: &[Trial], required: &[Feature]) -> Vec<String> {
    let failed = trials.iter().filter(|trial| trial.is(Verdict::Failed));
    let mut failures: Vec<_> = failed.map(|trial| format!("{} failed", trial.name())).collect();
    for trials in trials.chunk_by(|one, next| one.route.ranks_are == next.route.ranks_are) {
        let ranks = trials[0].route.ranks_are;
        let available = || trials.iter().filter(|trial| !trial.is(Verdict::Unavailable));
        if available().next().is_none() {
            failures.push(format!("{ranks} have no transport"));
        }
        for feature in required {
            let (name, is_in): (_, fn(Route) -> bool) = match feature {
                Feature::Multicast => {
                    ("multicast", |route| route.broadcast == Broadcast::Multicast)
                }
                Feature::Fabric => ("fabric handles", |route| route.handles == HandleKind::Fabric),
                Feature::Peer => ("peer access", |route| route.transport == TransportKind::Peer),
            };
            if !available().any(|trial| is_in(trial.route)) {
                failures.push(format!("{ranks} have no {name}, which --require asks for"));
            }
        }
    }
    failures
}
