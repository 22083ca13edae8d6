//! `--wire`.

use crate::support::{Folder, SAMPLE};

#[test]
fn only_int8_changes_the_sample_and_by_under_2_percent() {
    let folder = Folder::with_input(SAMPLE);
    let run = |flags: &str| {
        let [said, _] = folder.succeeds(&format!("run in --out out --device cpu {flags}"));
        (folder.read("out"), said)
    };
    let (exact, _) = run("--wire raw");
    assert!(run("--wire lossless").0 == exact);

    let (rounded, said) = run("--wire int8");
    assert!(rounded != exact && rounded == run("--wire int8 --transport host").0);
    let percent = said.split("at most ").last().and_then(|rest| rest.split('%').next()).unwrap();
    assert!((0.1..2.0).contains(&percent.parse::<f64>().unwrap()), "{said}");
}

#[test]
fn check_and_bench_use_each_wire() {
    for wire in ["raw", "lossless", "int8"] {
        let (folder, flags) =
            (Folder::new(), format!("--device cpu --transport host --wire {wire}"));
        folder.succeeds(&format!("check --ranks 2 --iterations 4 {flags}"));
        let cell = "--ranks 2 --hidden 64 --tokens 1 --pattern fused --pdl off";
        let rows = crate::bench::rows("cpu", &format!("{cell} --transport host --wire {wire}"));
        assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["wire"])), [wire]);
    }
}

#[test]
fn int8_is_refused_for_other_collectives() {
    let folder = Folder::with_input(SAMPLE);
    for command in ["run in", "check --ranks 2", "bench --pattern plain"] {
        let command = format!("{command} --device cpu --wire int8 --collective all-gather");
        folder.refuses(&command, &["--wire int8 is for all-reduce", "all-gather"]);
    }
}
