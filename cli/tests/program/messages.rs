//! The values of `--collective` that are made of messages.

use safetensors::Dtype::U8;

use crate::bench::rows;
use crate::collectives::{file, run};
use crate::support::Folder;

pub fn each_is_run_checked_and_timed(device: &str) {
    let folder =
        Folder::with_input(&file(&[("input", &(U8, vec![2, 3, 1], vec![1, 2, 255, 4, 5, 6]))]));
    for (flags, name, shape, bytes) in [
        ("send-receive --processes", "received", &[2, 3, 1][..], &[4, 5, 6, 1, 2, 255][..]),
        ("all-to-all", "received", &[2, 3, 1], &[1, 2, 4, 5, 255, 6]),
        ("gather --root 1", "gathered", &[2, 3, 1], &[1, 2, 255, 4, 5, 6]),
        ("scatter --root 1", "received", &[3, 1], &[4, 5, 6]),
    ] {
        let written = run(&folder, device, &format!("in --collective {flags}"));
        assert_eq!(Vec::from_iter(written), [(name.into(), (U8, shape.into(), bytes.into()))]);
        folder.succeeds(&format!(
            "check --device {device} --ranks 3 --iterations 9 --collective {flags}"
        ));
    }
    let names = "send-receive,all-to-all,gather,scatter";
    for ranks in [2, 3] {
        let rows =
            rows(device, &format!("--ranks {ranks} --hidden 24 --tokens 69 --collective {names}"));
        assert_eq!(Vec::from_iter(rows.iter().map(|row| &*row["collective"])).join(","), names);
    }
}

#[test]
fn run_check_and_bench_take_each() {
    each_is_run_checked_and_timed("cpu");
}
