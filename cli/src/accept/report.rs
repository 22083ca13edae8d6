//! What was found, and whether that is a pass.

use std::fmt::{self, Display};
use std::path::Path;
use std::time::Instant;

use allfuse::TransportKind;
use allfuse_reference::Format;
use anyhow::{Error, Result, ensure};
use serde::{Deserialize, Serialize};

use super::machine::Machine;
use super::{Feature, Route};
use crate::console::say;
use crate::destination::Destination;

#[derive(Serialize)]
pub struct Report {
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
    #[serde(skip)]
    route: Route,
    ranks_are: &'static str,
    transport: String,
    handles: String,
    broadcast: String,
    #[serde(flatten)]
    findings: Findings,
}

#[derive(Serialize, Deserialize)]
pub struct Findings {
    pub result: Verdict,
    /// Why the result is not `Ok`.
    pub reason: Option<String>,
    /// Each rank's device and host.
    pub devices: Vec<String>,
    pub paths: Vec<PathResult>,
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
        Self { result: Verdict::Failed, reason, devices: Vec::new(), paths: Vec::new() }
    }
}

impl Trial {
    pub(super) fn new(route: Route, findings: Findings) -> Self {
        let (handles, broadcast) = (route.handles.to_string(), route.broadcast.to_string());
        let (ranks_are, transport) = (route.ranks.into(), route.kind.to_string());
        Self { route, ranks_are, transport, handles, broadcast, findings }
    }

    fn name(&self) -> String {
        let by =
            if self.route.kind == TransportKind::Host { "host memory" } else { &self.broadcast };
        format!("{}, {by} over {}", self.ranks_are, self.handles)
    }

    fn is(&self, verdict: Verdict) -> bool {
        self.findings.result == verdict
    }
}

impl Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Findings { result, reason, paths, .. } = &self.findings;
        let reason = reason.as_deref().unwrap_or_default();
        write!(f, "{:<44} ", self.name())?;
        match result {
            Verdict::Ok => write!(f, "ok: all {} paths were right", paths.len()),
            Verdict::Unavailable => write!(f, "unavailable: {reason}"),
            Verdict::Failed => write!(f, "FAILED: {reason}"),
        }
    }
}

impl Report {
    pub(super) fn new(
        dtype: Format,
        ranks: usize,
        machine: Machine,
        transports: Vec<Trial>,
        required: &[Feature],
        start: Instant,
    ) -> Self {
        let failures = failures(&transports, required);
        Self {
            allfuse: env!("CARGO_PKG_VERSION"),
            passed: failures.is_empty(),
            failures,
            seconds: start.elapsed().as_secs_f64(),
            machine,
            ranks,
            dtype: dtype.to_string(),
            transports,
        }
    }

    /// Writes the report to `out`, which the user calls `path`. Then fails unless the machine passed.
    pub fn save(&self, out: &Destination, path: &Path) -> Result<()> {
        out.write(format!("{}\n", serde_json::to_string_pretty(self)?).as_bytes())?;
        say(format_args!("wrote {}", path.display()))?;
        ensure!(self.passed, "not accepted: {}", self.failures.join("; "));
        let right = self.transports.iter().filter(|trial| trial.is(Verdict::Ok)).count();
        say(format!(
            "ok: every path was right on {right} transports, in {:.1} s; {} were unavailable",
            self.seconds,
            self.transports.len() - right
        ))
    }
}

/// The reasons not to accept the machine. Threads and processes each need a transport, and one with
/// each required feature.
fn failures(trials: &[Trial], required: &[Feature]) -> Vec<String> {
    let failed = trials.iter().filter(|trial| trial.is(Verdict::Failed));
    let mut failures: Vec<_> = failed.map(|trial| format!("{} failed", trial.name())).collect();
    for trials in trials.chunk_by(|one, next| one.route.ranks == next.route.ranks) {
        let ranks = trials[0].ranks_are;
        let available = || trials.iter().filter(|trial| !trial.is(Verdict::Unavailable));
        if available().next().is_none() {
            failures.push(format!("{ranks} have no transport"));
        }
        for &feature in required {
            if !available().any(|trial| trial.route.has(feature)) {
                let name = match feature {
                    Feature::Multicast => "multicast",
                    Feature::Fabric => "fabric handles",
                    Feature::Peer => "peer access",
                };
                failures.push(format!("{ranks} have no {name}, which --require asks for"));
            }
        }
    }
    failures
}
