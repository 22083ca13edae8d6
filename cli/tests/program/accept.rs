//! `allfuse accept`.

use allfuse::{Backend, Call, Communicator, Config, DType, Device, Shape, TransportKind};
use serde_json::Value;

use crate::support::Folder;

fn list<'a>(value: &'a Value, key: &str) -> &'a [Value] {
    value[key].as_array().unwrap()
}

fn text<'a>(value: &'a Value, key: &str) -> &'a str {
    value[key].as_str().unwrap()
}

/// The path of each plan that the library offers for a short call.
fn paths_on_offer(kind: TransportKind) -> Vec<String> {
    let devices = Device::for_ranks(Backend::Cpu, 2).unwrap();
    let config = Config::new(DType::Bf16).copy_engines().transport(kind);
    let ranks = Communicator::connect_all(&config, &devices).unwrap();
    let call = Call::all_reduce(Shape::new(1, 1024, DType::Bf16), 0, 0);
    let plans = ranks[0].plans(&call).unwrap();
    plans.iter().map(|plan| plan.to_string().split_once(" on ").unwrap().0.into()).collect()
}

/// Returns the report.
pub fn every_path_is_right(device: &str) -> Value {
    let folder = Folder::new();
    let [said, _] = folder.succeeds(&format!("accept --device {device}"));
    println!("{said}");
    let report: Value = serde_json::from_slice(&folder.read("allfuse-report.json")).unwrap();
    assert!(report["passed"] == true && report["machine"]["device"] == device, "{report}");
    let [by_peer, by_host] = [TransportKind::Peer, TransportKind::Host].map(paths_on_offer);
    for trial in list(&report, "transports") {
        if trial["result"] == "unavailable" {
            assert!(said.contains(&format!("unavailable: {}", text(trial, "reason"))), "{said}");
            continue;
        }
        assert!(trial["result"] == "ok" && report["ranks"] == list(trial, "devices").len());
        let is_measured = |key: &&str| trial["rates"][key].as_f64() > Some(0.0);
        assert!(["sms_GBps", "copy_engines_GBps"].iter().all(is_measured), "{}", trial["rates"]);
        let offered = if trial["transport"] == "host" { &by_host } else { &by_peer };
        let paths = list(trial, "paths");
        assert!(paths.iter().all(|path| path["result"] == "ok" && path["us"].as_f64() > Some(0.0)));
        for (pattern, ending) in ["plain", "fused"].map(|p| [(p, "]"), (p, "registered")]).concat()
        {
            let ran = |name: &String| {
                paths.iter().any(|path| {
                    let (call, plan) = (text(path, "call"), text(path, "plan"));
                    let is_call = call.starts_with(pattern) && call.ends_with(ending);
                    is_call && plan.starts_with(&format!("{name} on "))
                })
            };
            assert!(offered.iter().all(ran), "{pattern} {ending}: {offered:?} not in {trial}");
        }
    }
    report
}

#[test]
fn the_emulator_has_every_transport_but_fabric_handles() {
    let report = every_path_is_right("cpu");
    let trials = list(&report, "transports");
    let count = |kind| trials.iter().filter(|trial| trial["transport"] == kind).count();
    assert_eq!([count("peer"), count("host")], [10, 3]);
    for trial in trials {
        assert_eq!(trial["result"] == "unavailable", trial["handles"] == "fabric handles");
    }
}

#[test]
fn a_fault_or_a_missing_feature_fails_it_and_is_reported() {
    let folder = Folder::new();
    // Under this timeout a trial passes only if its ranks happen to stay in step throughout.
    let accept = "accept --device cpu --timeout 1e-9 --require fabric,multicast --out report";
    let output = folder.command(accept).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{message}");
    for words in ["processes have no fabric handles", "over file descriptors failed"] {
        assert!(message.contains(words) && !message.contains("no multicast"), "{message}");
    }
    let report: Value = serde_json::from_slice(&folder.read("report")).unwrap();
    let failed = list(&report, "transports").iter().find(|trial| trial["result"] == "failed");
    let reason = text(failed.unwrap(), "reason");
    assert!(report["passed"] == false && reason.contains("not every path was"), "{report}");
}

#[test]
fn one_kind_of_transport_can_be_tried_alone() {
    let folder = Folder::new();
    let accept = "accept --device cpu --timeout 1e-9 --transport host --arch sm_80 --require peer";
    let message = String::from_utf8(folder.command(accept).output().unwrap().stderr).unwrap();
    assert!(message.contains("threads have no peer access"), "{message}");
    let report: Value = serde_json::from_slice(&folder.read("allfuse-report.json")).unwrap();
    let kinds = Vec::from_iter(list(&report, "transports").iter().map(|it| text(it, "transport")));
    assert_eq!(kinds, ["host"; 3]);
}

#[test]
fn a_report_that_cannot_be_written_is_refused_first() {
    Folder::new().refuses("accept --device cpu --out absent/report", &["cannot write absent/"]);
}
