//! `--bands`.

use crate::support::{Folder, SAMPLE};

fn bands_give_the_outputs_of_one_call(device: &str) {
    let folder = Folder::with_input(SAMPLE);
    let run = |flags: &str| {
        let [said, _] =
            folder.succeeds(&format!("run in --out out --device {device} --quant mxfp8 {flags}"));
        assert_eq!(said.contains("bands, copied one-shot"), !flags.is_empty(), "{said}");
        folder.read("out")
    };
    let whole = run("");
    for flags in ["--bands 3 --transport host", "--bands 64", "--bands 2 --processes"] {
        assert!(run(flags) == whole, "{flags}");
    }
}

#[test]
fn on_the_emulator_bands_give_the_outputs_of_one_call() {
    bands_give_the_outputs_of_one_call("cpu");
}

#[gpu_test::gpu_test]
fn gpu_bands_give_the_outputs_of_one_call() {
    bands_give_the_outputs_of_one_call("cuda");
}

#[test]
fn check_and_bench_take_it() {
    let folder = Folder::new();
    folder.succeeds(
        "check --ranks 3 --iterations 16 --device cpu --bands 4 --transport host --processes",
    );
    let bench = "bench --ranks 2 --hidden 64 --tokens 3 --pattern fused --pdl off --csv";
    let [csv, _] = folder.succeeds(&format!("{bench} --device cpu --bands 2"));
    assert!(csv.contains("copied one-shot") && csv.contains(",2,raw,"), "{csv}");
}

#[test]
fn what_has_no_two_halves_is_refused() {
    let folder = Folder::with_input(SAMPLE);
    for command in ["run in", "check --ranks 2", "bench --pattern plain"] {
        let command = format!("{command} --device cpu --bands 2 --collective all-gather");
        folder.refuses(&command, &["--bands is for all-reduce", "all-gather"]);
    }
    folder
        .refuses("run in --device cpu --bands 2 --strategy pull", &["--bands takes no --strategy"]);
}
