//! `allfuse run` with the forms of the norm, on rows whose results can be worked out by hand.

use safetensors::Dtype::{BF16, F16, F32};

use crate::support::{Entry, Folder, entry, file_of};

/// Two ranks whose sum repeats (4, -4), and a residual that repeats (1, 3).
fn layer() -> Vec<Entry<'static>> {
    vec![
        entry("input", BF16, &[2, 3, 8], &[2.0, -2.0]),
        entry("residual", BF16, &[3, 8], &[1.0, 3.0]),
        entry("weight", BF16, &[8], &[2.0]),
        entry("row", BF16, &[8], &[2.0, 6.0]),
        entry("wide", F32, &[1, 8], &[2.0, 6.0]),
        entry("bias", BF16, &[8], &[100.0]),
    ]
}

fn run(tensors: &[Entry], flags: &str) -> (Folder, [String; 2]) {
    let folder = Folder::with_input(&file_of(tensors));
    let said = folder.succeeds(&format!("run in --out out {flags}"));
    (folder, said)
}

fn repeats(values: &[f32], pair: [f32; 2]) -> bool {
    !values.is_empty() && values.chunks(2).all(|found| found == pair)
}

pub fn gemma_is_replayed(device: &str) {
    let flags = format!("--device {device} --pre-weight row --weight-bias 1 --eps 0");
    let (folder, [said, _]) = run(&layer(), &flags);
    assert!(said.contains("`row` [8] as the pre-weight"), "{said}");
    assert!(repeats(&folder.output("residual").1, [4.0, -4.0]));
    assert!(repeats(&folder.output("normed").1, [3.0, -3.0]));
}

#[test]
fn a_norm_comes_before_the_add() {
    gemma_is_replayed("cpu");
}

#[test]
fn each_flag_has_its_formula_in_each_collective() {
    for (flags, residual, normed) in [
        // The tensor named `bias` counts only when a flag says so.
        ("--eps 3", [5.0, -1.0], [2.5, -0.5]),
        ("--eps 0 --multiplier 0.5 --bias row", [4.0, 4.0], [2.0, 2.0]),
        ("--eps 0 --pre-weight wide", [3.0, -3.0], [2.0, -2.0]),
        ("--eps 7 --norm layer --norm-bias wide", [5.0, -1.0], [3.5, 4.5]),
        // 5 / 6 rounds to 213 / 256. Without that rounding the first would be 5.84375.
        ("--eps 23 --weight-bias 5 --round-before-weight", [5.0, -1.0], [5.8125, -1.171875]),
    ] {
        for collective in ["all-reduce", "reduce-scatter", "sharded-norm"] {
            let (folder, _) =
                run(&layer(), &format!("--device cpu --collective {collective} {flags}"));
            let found = ["residual", "normed"].map(|name| folder.output(name).1);
            assert!(
                repeats(&found[0], residual) && repeats(&found[1], normed),
                "{flags}: {found:?}"
            );
        }
    }
}

#[test]
fn a_bias_needs_no_norm() {
    let tensors = [layer().remove(0), layer().remove(3)];
    assert!(repeats(&run(&tensors, "--device cpu --bias row").0.output("sum").1, [6.0, 2.0]));
}

#[test]
fn an_f32_weight_is_not_rounded() {
    // In bf16 it would be 1, and the gain nothing.
    let weight = entry("weight", F32, &[512], &[1.0 + 1.0 / 1024.0]);
    let tensors = [entry("input", BF16, &[2, 1, 512], &[1.0, -1.0]), weight];
    let (folder, _) = run(&tensors, "--device cpu --eps 0 --weight-bias -1");
    assert_eq!(folder.output("normed"), (BF16, [1.0 / 1024.0, -1.0 / 1024.0].repeat(512)));
}

#[test]
fn an_f32_residual_holds_a_sum_that_f16_cannot() {
    let tensors = [
        entry("input", F16, &[2, 3, 8], &[40_000.0, 0.0, 0.0, 0.0]),
        entry("residual", F32, &[3, 8], &[0.0]),
        entry("weight", F16, &[8], &[1.0]),
    ];
    for flags in ["", "--strategy two-shot --processes", "--collective sharded-norm"] {
        let (folder, [_, warnings]) = run(&tensors, &format!("--device cpu {flags}"));
        let [(wide, residual), (narrow, normed)] =
            ["residual", "normed"].map(|it| folder.output(it));
        assert_eq!((wide, narrow, &warnings[..]), (F32, F16, ""));
        assert!(residual.chunks(4).all(|it| it == [80_000.0, 0.0, 0.0, 0.0]), "{residual:?}");
        assert_eq!(normed, [2.0, 0.0, 0.0, 0.0].repeat(12));
    }
}

#[test]
fn a_row_that_overflows_f32_is_a_warning() {
    let mut tensors = layer();
    tensors[0] = entry("input", BF16, &[2, 3, 8], &[1e30]);
    let (_, [said, warnings]) = run(&tensors, "--device cpu --pre-weight row");
    assert!(said.contains("residual: not judged") && warnings.contains("do not fit"), "{warnings}");
    // Its variance is 0, but its sum is infinite.
    tensors[0] = entry("input", BF16, &[2, 3, 8], &[1e38]);
    let (_, [_, warnings]) = run(&tensors, "--device cpu --norm layer");
    assert!(warnings.contains("do not fit"), "{warnings}");
}

#[test]
fn a_form_that_makes_no_sense_is_named() {
    let folder = Folder::with_input(&file_of(&layer()));
    for (flags, words) in [
        ("--norm-bias row", "--norm-bias is for --norm layer"),
        ("--norm layer --round-before-weight", "--round-before-weight is for"),
        ("--norm group", "layer"),
        ("--multiplier inf", "multiplier"),
        ("--pre-weight absent", "`absent` is missing"),
        ("--pre-weight residual", "it must be [hidden] = [8]"),
        ("--bias wide", "has type F32"),
        ("--collective argmax --bias row", "takes no --bias"),
        ("--collective split-norm --pre-weight row", "takes no --pre-weight"),
    ] {
        folder.refuses(&format!("run in --out out --device cpu {flags}"), &[words]);
    }
    let plain = Folder::with_input(&file_of(&[layer().remove(0), layer().remove(3)]));
    for (flags, words) in [
        ("--pre-weight row", "`weight` is missing"),
        ("--multiplier 2", "--multiplier is for the norm"),
        ("--norm layer", "--norm is for the norm"),
        ("--bias row --op max", "--op max takes no --bias"),
        ("--bias row --collective reduce-scatter", "only before a norm"),
    ] {
        plain.refuses(&format!("run in --out out --device cpu {flags}"), &[words]);
    }
    let split = [layer().remove(0), entry("weight", F32, &[16], &[1.0])];
    let (folder, _) = run(&split, "--device cpu --collective split-norm --round-before-weight");
    folder.refuses("run in --device cpu --collective split-norm --norm layer", &["no LayerNorm"]);
}
