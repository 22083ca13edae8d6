//! `compare`, beside a script that stands in for the harness.
//!
//! The script's best times are 4 µs for allfuse, 2 tuned, 6 for the baseline, 8 for FlashInfer, 16
//! for NCCL, and 3 a token for SGLang. Through host memory they are 12 for allfuse and 8 tuned (200
//! times that at 2048 tokens), 10 for the bare exchange, and 3 a token for llama.cpp; its copies take
//! 800 to the host, 1000 from it and 600 both ways. The sm_90 code takes 4, and the sm_80 code 5,
//! or 10 in one cell. The other collectives take NCCL 9 on plain buffers, or 3 in one cell, and 6 on
//! windows. The sharded norm takes 3. Experts double every time, and so does LayerNorm in one cell.
//! A rank that is 3 ms late adds 6, an upload beside the host transport takes double, and an abort
//! 1000 times as long as a call.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

const SMALL: &str = "--ranks 2 --hidden 7168 --tokens 1,64 --pattern fused --setting layer";

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = |name| folder.path().join(name);
        // `compare` looks for the harness beside its real path, so a symbolic link would not do.
        fs::hard_link(env!("CARGO_BIN_EXE_compare"), path("compare")).unwrap();
        for file in ["harness", "allfuse.so", "baseline.so", "libnccl.so.2"].map(path) {
            fs::write(&file, include_str!("harness.sh")).unwrap();
            assert!(Command::new("gzip").arg(file).status().unwrap().success());
        }
        Self(folder)
    }

    /// Runs `compare`, and returns its exit status and standard error.
    fn run(&self, flags: &str, faults: &[(&str, &str)]) -> (i32, String) {
        let mut command = Command::new(self.0.path().join("compare"));
        command.current_dir(&self.0).args(flags.split(' ')).envs(faults.iter().copied());
        let output = command.output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// Checks that tables.md contains each row, ignoring spaces.
    fn assert_rows(&self, rows: &[&str]) {
        let tables = self.read("tables.md");
        for row in rows {
            assert!(tables.replace(' ', "").contains(&row.replace(' ', "")), "{row}: {tables}");
        }
    }
}

#[test]
fn each_cell_is_held_against_its_best_peer() {
    let folder = Folder::new();
    assert_eq!(folder.run(&format!("{SMALL} --baseline"), &[]).0, 0);
    folder.assert_rows(&[
        "| fused, decode, in a layer | 1 | 0.75 | 0.75 (2, 7168, 1) | 0.75 | 2.00 | 4.00 |",
        "| fused, whole grid, in a layer | 2 | 1.22 | 0.75 (2, 7168, 1) | 6.00 | 2.00 | 4.00 |",
        // Tuned, untuned over tuned, and the baseline.
        "| fused, whole grid, in a layer | 2 | 2.45 | 1.50 (2, 7168, 1) |\n",
        "| fused, decode, in a layer | 1 | 2.00 | 2.00 (2, 7168, 1) |\n",
        "| fused, decode, in a layer | 1 | 1.50 | 1.50 (2, 7168, 1) |\n\
         | fused, whole grid, in a layer | 2 | 1.50 |",
        "| 2 | 7168 | 1 | 4.00 | 2.00 | 6.00 | 3.00 | 8.00 | 16.0 | **0.75, loses** |",
        "| 2 | 7168 | 64 | 4.00 | 2.00 | 6.00 | 192 | 8.00 | 16.0 | 2.00 |",
        "| layer | 2 | 7168 | 1 | 1.00 | 4.00 | 4.00 |",
    ]);
    let chart = folder.read("chart.svg");
    assert!(chart.contains("2 shapes is 1.22×") && chart.contains("Made-up &lt;GPU>"), "{chart}");
}

#[test]
fn saved_times_give_the_same_reports() {
    let folder = Folder::new();
    assert_eq!(folder.run("--ranks 2,8 --tokens 1,64", &[]).0, 0);
    fs::remove_file(folder.0.path().join("harness.gz")).unwrap();
    assert_eq!(folder.run("--from times.csv --out again", &[]), (0, String::new()));
    for name in ["tables.md", "chart.svg"] {
        assert_eq!(folder.read(&format!("again/{name}")), folder.read(name));
    }
}

#[test]
fn forms_are_timed_in_a_layer_at_decode_sizes_beside_whoever_has_them() {
    let folder = Folder::new();
    assert_eq!(folder.run("--ranks 4 --tokens 1,64 --pattern fused,nvfp4,fp8-token", &[]).0, 0);
    let times = folder.read("times.csv");
    let mut forms = times.lines().filter(|row| row.contains("nvfp4"));
    assert!(forms.all(|row| row.starts_with("layer,nvfp4,4,7168,1,") && !row.contains("nccl")));
    folder.assert_rows(&[
        "| fp8-token, decode, in a layer | 1 | 2.00 | 2.00 (4, 7168, 1) | | 2.00 | |",
        "| nvfp4, decode, in a layer | 1 | 1.00 | 1.00 (4, 7168, 1) |",
        "| Ranks | Hidden | Tokens | allfuse | Tuned | allfuse, fused |\n",
    ]);
}

#[test]
fn a_variant_that_hangs_or_is_wrong_loses_only_its_own_time() {
    let folder = Folder::new();
    let faults = [("FAIL", "sglang,v0"), ("WRONG", "flashinfer,v0")];
    assert_eq!(folder.run(SMALL, &faults).0, 0);
    folder.assert_rows(&[
        "| 2 | 7168 | 1 | 4.00 | 2.00 | 4.00 | 9.00 | 16.0 | 1.00 |",
        "| 2 | 7168 | 64 | 4.00 | 2.00 | 256 | 9.00 | 16.0 | 2.25 |",
        "| sglang | v0 | off | hang | fused | layer | 2 | 7168 | 1 |",
        "| flashinfer | v0 | off | wrong | fused | layer | 2 | 7168 | 64 |",
    ]);
    assert_eq!(folder.read("times.csv").matches(",allfuse,").count(), 4, "none is timed twice");
}

#[test]
fn a_side_that_fails_leaves_the_others_and_no_ratio_without_it() {
    for fault in ["sglang,set-up", "sglang,v"] {
        let folder = Folder::new();
        let (status, said) = folder.run(SMALL, &[("FAIL", fault)]);
        assert!(status == 1 && said.contains("2 times are missing"), "{said}");
        folder.assert_rows(&["| 2 | 7168 | 64 | 4.00 | 2.00 | missing | 8.00 | 16.0 | missing |"]);
    }
}

#[test]
fn calls_through_host_memory_are_held_against_their_targets_and_the_link() {
    let folder = Folder::new();
    assert_eq!(folder.run("--suite host", &[]).0, 0);
    folder.assert_rows(&[
        "| Bare exchange, 2 ranks | 1.25 | 5 of 5 | 1.20 |",
        "| Bare exchange, 4 ranks, from 64 tokens | 0.80 | 0 of 2 | 1.20 |",
        "| llama.cpp | 1.05 | 4 of 5 | 0.25 | 4.00 (2, 4096, 1) | 4.00 / 1.00 / 0.25 / 0.06 / 0.02 |",
        "| fused, whole grid, alone | 12 | 1.50 |",
        "| 2 | 4096 | 1 | 12.0 | 8.00 | 15.0 | 6.00 | 10.0 | 3.00 | 1.20 | **4.00, misses** |",
        "| 4 | 4096 | 16 | 12.0 | 8.00 | 15.0 | 6.00 | 10.0 | | 1.20 | |",
        "| 4 | 4096 | 64 | 12.0 | 8.00 | 15.0 | 6.00 | 10.0 | | **1.20, misses** | |",
        "| 2 | 4096 | 2048 | 2400 | 1600 | 3000 | 1200 | 10.0 | 6144 | 240.00 | 0.39 |",
        "| fused | alone | 2 | 4096 | 16 | 1.25 | 4.00 | 2.50 | 8.00 |",
        // Two ranks move 2 tensors each in both directions together; four read 1.5 and move 2.5.
        "| 2 | 4096 | 2048 | 41.94 | 33.55 | 55.92 | 1200 | 2400 | 2.00 |",
        "| 4 | 4096 | 2048 | 83.89 | 67.11 | 111.85 | 1500 | 2400 | 1.60 |",
    ]);
    assert_eq!(folder.run("--from times.csv --out again", &[]).0, 0);
    assert_eq!(folder.read("again/tables.md"), folder.read("tables.md"));
}

#[test]
fn a_target_is_not_met_without_its_rivals_time() {
    let folder = Folder::new();
    let faults = [("WRONG", ",64,llama,"), ("FAIL", "link-read,set-up")];
    let (status, said) = folder.run("--suite host --ranks 2 --tokens 16,64,2048", &faults);
    assert!(status == 1 && said.contains("2 times are missing"), "{said}");
    folder.assert_rows(&[
        "| llama.cpp | 1.05 | 1 of 2 | 0.25 | 0.25 (2, 4096, 16) | 0.25 / missing |",
        "| 2 | 4096 | 64 | 12.0 | 8.00 | 15.0 | 6.00 | 10.0 | missing | 1.20 | missing |",
        "| 2 | 4096 | 2048 | 41.94 | missing | 55.92 | missing | 2400 | missing |",
    ]);
    assert!(!folder.read("tables.md").contains("4 ranks"));
}

#[test]
fn the_sm_80_code_is_held_against_the_sm_90_code_over_the_grid() {
    let folder = Folder::new();
    assert_eq!(folder.run("--suite sm80", &[]).0, 0);
    folder.assert_rows(&[
        "| fused, whole grid, in a layer | 54 | 1.27 | 2.50 (8, 7168, 16) |\n\
         | fused, whole grid, alone | 54 | 1.27 | 2.50 (8, 7168, 16) |",
        "| 2 | 4096 | 1 | 5.00 | 4.00 | 1.25 |",
        "| 8 | 7168 | 16 | 10.0 | 4.00 | 2.50 |",
    ]);
    assert_eq!(folder.read("times.csv").lines().count(), 1 + 108 * 4, "nothing else is timed");
}

#[test]
fn the_other_collectives_are_held_against_their_targets() {
    let folder = Folder::new();
    assert_eq!(folder.run("--suite collectives", &[]).0, 0);
    folder.assert_rows(&[
        "| all-gather, decode | 27 | 2.25 | 2.25 (2, 4096, 1) | 2.50, each 1.00 | **missed** | 1.50 |",
        "| reduce-scatter, all cells | 54 | 2.25 | 2.25 (2, 4096, 1) | 2.00, each 1.00 | met | 1.50 |",
        "| broadcast, all cells | 54 | 2.20 | 0.75 (2, 4096, 64) | 2.00, each 1.00 | **missed** |",
        "| sharded-norm, from 2048 tokens and 4 ranks | 6 | 1.33 | 1.33 (4, 4096, 2048) | 1.20 | met | |",
        "| argmax, all cells | 12 | 2.25 | 2.25 (2, 151936, 1) | 2.00 | met | 1.50 |",
        "| 2 | 4096 | 64 | 4.00 | 3.00 | 6.00 | **0.75, loses** |",
    ]);
    let wrong = [("WRONG", ",64,nccl-plain,")];
    assert_eq!(folder.run("--suite collectives --ranks 2 --pattern argmax", &wrong).0, 1);
    folder.assert_rows(&["| 2.00 | times missing |"]);
}

#[test]
fn the_forms_that_models_ask_for_are_held_against_the_fused_call_and_sglang() {
    let folder = Folder::new();
    assert_eq!(folder.run("--suite forms", &[]).0, 0);
    folder.assert_rows(&[
        "| pre-norm | fused | 9 | 1.00 | 1.00 (8, 7168, 16) | 1.15 | met |\n\
         | pre-norm | SGLang | 9 | 0.33 | 1.33 (8, 7168, 1) | 1.05 | **missed** |",
        "| hyper-connections | fused | 9 | 1.00 | 1.00 (8, 7168, 16) | | |\n\
         | hyper-connections | SGLang | 9 | 0.33 | 1.33 (8, 7168, 1) | 1.03, mean 0.91 | **missed** |",
        "| layer-norm | fused | 9 | 1.08 | 2.00 (8, 7168, 4) | 1.15 | **missed** |",
        "| shared-gate | fused | 9 | 2.00 | 2.00 (8, 7168, 16) | 1.15 | **missed** |\n\
         | shared-gate | moe-finalize | 9 | 1.00 | 1.00 (8, 7168, 16) | | |",
    ]);
    // Each form is timed, under a name that the real harness knows.
    let names =
        include_str!("../harness/job.h").split('"').skip_while(|&name| name != "valid-rows");
    for name in names.step_by(2).take_while(|&name| name != "all-gather") {
        folder.assert_rows(&[&format!("| {name} | fused | 9 |")]);
    }
    let wrong = [("WRONG", "pre-norm,2,7168,4,sglang,")];
    assert_eq!(folder.run("--suite forms --ranks 2 --tokens 4,16 --pattern pre-norm", &wrong).0, 1);
    folder.assert_rows(&["| 1.15 | times missing |", "| 1.05 | times missing |"]);
}

#[test]
fn a_late_rank_is_held_against_the_call_in_step_and_nccl() {
    let folder = Folder::new();
    assert_eq!(folder.run("--suite late", &[]).0, 0);
    folder.assert_rows(&[
        "| allfuse | fused | late-3ms | 2 | 4096 | 1 | 10.0 | 9.40 | **missed** | 4.00 | 22.0 | 16.0 |",
        "| allfuse | plain | late-30ms | 2 | 4096 | 16 | 4.00 | 9.40 | met | 4.00 | 16.0 | 16.0 |",
        "| allfuse, host | plain | late-3ms | 2 | 4096 | 1 | 18.0 | 18.2 | met | 12.0 | 22.0 | 16.0 |",
        "| allfuse, host | fused | beside-kernels | 2 | 4096 | 256 | 12.0 | 19.2 | met | 16.0 |",
        "| allfuse, host | fused | beside-upload | 2 | 4096 | 256 | 24.0 | 19.2 | **missed** | 16.0 |",
        "| allfuse | plain | abort | 2 | 4096 | 2048 | 4000 | 10000 | met |\n",
        "| allfuse, host | plain | abort | 2 | 4096 | 1 | 12000 | 10000 | **missed** |\n",
    ]);
    assert_eq!(folder.run("--from times.csv --out again", &[]).0, 0);
    assert_eq!(folder.read("again/tables.md"), folder.read("tables.md"));
    // Each setting has a name that the real harness knows.
    for row in folder.read("times.csv").lines().skip(1) {
        let setting = format!("{:?}", row.split(',').next().unwrap());
        assert!(include_str!("../harness/job.h").contains(&setting), "{setting}");
    }
    let wrong = [("WRONG", "in-step,.*,allfuse,|beside-download,.*,nccl,")];
    assert_eq!(folder.run("--suite late --tokens 1", &wrong).0, 1);
    folder.assert_rows(&[
        "| late-30ms | 2 | 4096 | 1 | 4.00 | missing | times missing | missing | 16.0 | 16.0 |",
        "| beside-download | 2 | 4096 | 1 | 4.00 | missing | times missing | missing |",
    ]);
}

#[test]
fn bad_input_is_refused() {
    let folder = Folder::new();
    fs::write(folder.0.path().join("other.csv"), "ranks,us\n2,1.0\n").unwrap();
    fs::remove_file(folder.0.path().join("baseline.so.gz")).unwrap();
    for (flags, words) in [
        ("--ranks 3", "2, 4, 8"),
        ("--hidden 512", "4096, 7168, 8192"),
        ("--suite nvlink", "peers, host, block, sm80, collectives, forms, late"),
        ("--from other.csv --suite host", "cannot be used with"),
        ("--tokens 0", "--tokens"),
        ("--pattern nvfp4 --setting alone", "no cell"),
        ("--baseline", "--baseline COMMIT"),
        ("--from absent.csv", "cannot read absent.csv"),
        ("--from other.csv", "missing field"),
        ("--from other.csv --ranks 2", "cannot be used with"),
    ] {
        let (status, said) = folder.run(flags, &[]);
        assert!(matches!(status, 1 | 2) && said.contains(words), "{flags}: {said}");
        assert!(!folder.0.path().join("times.csv").exists());
    }
}
