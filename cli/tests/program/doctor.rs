//! `allfuse doctor`.

use crate::support::Folder;

/// The verdict on each subject, after checking that every failure has a reason and a remedy.
fn verdicts<const N: usize>(report: &str, subjects: [&str; N]) -> [String; N] {
    subjects.map(|subject| {
        let mut lines = report.lines().skip_while(|line| !line.starts_with(subject));
        let line = lines.next().unwrap_or_else(|| panic!("no {subject} in {report}"));
        let (verdict, reason) = line[subject.len()..].trim().split_once(' ').unwrap();
        if verdict == "no" {
            assert!(
                !reason.trim().is_empty() && lines.next().unwrap().contains("remedy: "),
                "{report}"
            );
        }
        verdict.to_owned()
    })
}

pub fn tries_every_transport_on_the_gpu() {
    let [report, _] = Folder::new().succeeds("doctor");
    println!("{report}");
    assert_eq!(verdicts(&report, ["driver", "GPU 0", "file descriptors"]), ["ok"; 3], "{report}");
    for verdict in verdicts(&report, ["fabric handles", "multicast"]) {
        assert!(verdict == "ok" || verdict == "no", "{report}");
    }
}

#[test]
fn works_without_a_gpu() {
    let output = Folder::new().command("doctor").env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{report}");
    let subjects = ["driver", "peer access", "fabric handles", "multicast", "CPU back end"];
    assert_eq!(verdicts(&report, subjects), ["no", "--", "--", "--", "ok"], "{report}");
}
