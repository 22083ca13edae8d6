//! `allfuse run` with the layers of recent models, on rows whose results can be worked out by hand.

use std::fs;

use safetensors::Dtype::{BF16, F16, F32};

use crate::collectives;
use crate::support::{Entry, Folder, entry, file_of};

fn run(device: &str, tensors: &[Entry], flags: &str) -> Folder {
    let folder = Folder::with_input(&file_of(tensors));
    folder.succeeds(&format!("run in --out out --device {device} {flags}"));
    folder
}

fn shape_of(folder: &Folder, flags: &str, name: &str) -> Vec<usize> {
    collectives::run(folder, "cpu", flags).remove(name).unwrap().1
}

fn each_repeated(values: &[f32], times: usize) -> Vec<f32> {
    values.iter().flat_map(|&value| [value].repeat(times)).collect()
}

/// Two ranks of ones, and streams of 1 to 4 that do not mix.
fn streams() -> Vec<Entry<'static>> {
    let identity = Vec::from_iter((0..16).map(|at| f32::from(at % 5 == 0)));
    vec![
        entry("input", BF16, &[2, 3, 8], &[1.0]),
        entry("residual", BF16, &[3, 4, 8], &each_repeated(&[1.0, 2.0, 3.0, 4.0], 8)),
        entry("post", F32, &[3, 4], &[0.5]),
        entry("comb", F32, &[3, 4, 4], &identity),
        entry("weight", BF16, &[8], &[3.0]),
        entry("pre", F32, &[3, 4], &[0.5, -1.0, 0.0, 0.0]),
    ]
}

pub fn hyper_connections_are_replayed(device: &str) {
    let folder = run(device, &streams(), "--streams --eps 12");
    assert_eq!(folder.output("residual").1, each_repeated(&[2.0, 3.0, 4.0, 5.0], 8).repeat(6));
    assert_eq!(folder.output("normed").1, [-1.5; 48]);
}

#[test]
fn hyper_connections_mix_the_sum_into_each_stream() {
    hyper_connections_are_replayed("cpu");
    let folder = Folder::with_input(&file_of(&streams()));
    assert_eq!(shape_of(&folder, "in --streams --processes", "residual"), [2, 3, 4, 8]);
    assert_eq!(shape_of(&folder, "in --streams --quant fp8-token", "quantized"), [2, 3, 8]);
}

#[test]
fn streams_without_pre_have_no_norm() {
    let folder = Folder::with_input(&file_of(&streams()[..5]));
    assert_eq!(
        Vec::from_iter(collectives::run(&folder, "cpu", "in --streams").keys()),
        ["residual"]
    );
    assert_eq!(folder.output("residual").1, each_repeated(&[2.0, 3.0, 4.0, 5.0], 8).repeat(6));
}

#[test]
fn bad_streams_are_named() {
    let refused = |tensors: &[Entry], flags: &str, words: &[&str]| {
        let arguments = format!("run in --out out --device cpu --streams {flags}");
        Folder::with_input(&file_of(tensors)).refuses(&arguments, words);
    };
    for (index, other, words) in [
        (1, entry("residual", BF16, &[3, 5, 8], &[1.0]), ["`residual`", "1 to 4 streams"]),
        (1, entry("residual", BF16, &[3, 8], &[1.0]), ["`residual`", "[3, 1 to 4 streams, 8]"]),
        (1, entry("residual", F16, &[3, 4, 8], &[1.0]), ["`residual`", "BF16"]),
        (2, entry("post", BF16, &[3, 4], &[1.0]), ["`post`", "F32"]),
        (3, entry("comb", F32, &[3, 16], &[1.0]), ["`comb`", "[3, 4, 4]"]),
        (3, entry("other", F32, &[3, 4, 4], &[1.0]), ["`comb`", "--streams needs it"]),
        (4, entry("other", BF16, &[8], &[1.0]), ["`weight`", "the norm after `pre`"]),
    ] {
        let mut tensors = streams();
        tensors[index] = other;
        refused(&tensors, "", &words);
    }
    refused(&streams()[..5], "--quant fp8-token", &["--quant", "no `pre`"]);
    refused(&streams(), "--residual-scale 2", &["--streams", "--residual-scale"]);
    refused(&streams(), "--collective sharded-norm", &["--streams is for", "all-reduce"]);
}

#[test]
fn a_scale_follows_the_add() {
    let tensors = [
        entry("input", BF16, &[2, 1, 8], &[1.0]),
        entry("residual", BF16, &[1, 8], &[3.0]),
        entry("before", BF16, &[8], &[1.0]),
        entry("weight", BF16, &[8], &[1.0]),
    ];
    for collective in ["all-reduce", "reduce-scatter", "sharded-norm"] {
        let flags = format!("--pre-weight before --residual-scale 0.25 --collective {collective}");
        assert_eq!(run("cpu", &tensors, &flags).output("residual").1[..8], [1.0; 8]);
    }
}

#[test]
fn a_split_norm_takes_the_mean_over_unequal_widths() {
    for widths in [[32, 32, 32, 16, 16], [0, 64, 0, 8, 56]] {
        let folder = Folder::new();
        for (rank, width) in widths.into_iter().enumerate() {
            let shape = [3, width];
            let tensors =
                [entry("input", BF16, &shape, &[2.0]), entry("weight", BF16, &[128], &[1.0])];
            fs::write(
                folder.path(&rank.to_string()),
                file_of(&tensors[..1 + usize::from(rank == 0)]),
            )
            .unwrap();
        }
        assert_eq!(shape_of(&folder, "0 1 2 3 4 --collective split-norm", "normed"), [3, 128]);
        assert_eq!(folder.output("normed").1, [1.0; 3 * 128]);
    }
}

/// The sigmoid of 64 is 1, so the gated rows repeat (256, 0, 0, 0), and their root mean square is 128.
#[test]
fn a_gate_comes_before_a_split_norm() {
    let tensors = [
        entry("input", BF16, &[2, 3, 8], &[4.0]),
        entry("z", BF16, &[2, 3, 8], &[64.0, 0.0, -128.0, 0.0]),
        entry("weight", BF16, &[16], &[1.5]),
        entry("short", BF16, &[2, 3, 4], &[1.0]),
    ];
    let folder = run("cpu", &tensors, "--collective split-norm --gate z");
    assert_eq!(folder.output("normed").1, [3.0, 0.0, 0.0, 0.0].repeat(12));
    let run = "run in --out other --device cpu";
    folder
        .refuses(&format!("{run} --collective split-norm --gate short"), &["`short`", "[2, 3, 8]"]);
    folder.refuses(&format!("{run} --gate z"), &["--gate", "split-norm"]);
}

#[test]
fn an_argmax_never_picks_padding() {
    let logit = |column| match column {
        300 => -1.0,
        ..1003 => -2.0,
        _ => 0.0,
    };
    let logits = Vec::from_iter((0..1024).map(logit));
    let folder = Folder::with_input(&file_of(&[entry("input", BF16, &[4, 1, 256], &logits)]));
    for (flags, column) in [("", 1003_u32), ("--vocabulary 1003", 300), ("--vocabulary 300", 0)] {
        let found = collectives::run(&folder, "cpu", &format!("in --collective argmax {flags}"));
        assert_eq!(found["index"].2, column.to_le_bytes().repeat(4), "{flags}");
    }
    let run = "run in --out other --device cpu --vocabulary 1025";
    folder.refuses(&format!("{run} --collective argmax"), &["1025", "1024 columns"]);
    folder.refuses(run, &["--vocabulary", "argmax"]);
}

/// The first call's `normed` is the second's residual. The layer's last add and scale need no peer.
#[test]
fn gemmas_moe_layer_takes_two_calls() {
    let dense =
        [entry("input", BF16, &[2, 1, 8], &[2.0, -2.0]), entry("weight", BF16, &[8], &[3.0])];
    let first = run("cpu", &dense, "--eps 0").output("normed").1;
    let routed = [
        entry("input", BF16, &[2, 1, 8], &[8.0]),
        entry("w2", BF16, &[8], &[1.0, 7.0]),
        entry("residual", BF16, &[1, 8], &first),
        entry("weight", BF16, &[8], &[5.0, 6.0]),
    ];
    let second = run("cpu", &routed, "--eps 0 --pre-weight w2");
    assert_eq!(second.output("residual").1, [4.0; 16]);
    assert_eq!(second.output("normed").1, [5.0, 6.0].repeat(8));
}

#[test]
fn kimis_latent_moe_takes_two_calls() {
    let latent =
        [entry("input", BF16, &[2, 2, 8], &[2.0, -2.0]), entry("weight", BF16, &[8], &[3.0])];
    assert_eq!(run("cpu", &latent, "--eps 0").output("normed").1, [3.0, -3.0].repeat(16));
    let flags = "--collective reduce-scatter --along columns";
    let shared =
        run("cpu", &[entry("input", BF16, &[2, 2, 4], &[1., 2., 3., 4., 5., 6., 7., 8.])], flags);
    assert_eq!(shared.output("sum").1, [2.0, 4.0, 10.0, 12.0, 6.0, 8.0, 14.0, 16.0]);
    assert_eq!(shape_of(&shared, &format!("in {flags}"), "sum"), [2, 2, 2]);
    let odd = Folder::with_input(&file_of(&[entry("input", BF16, &[2, 2, 3], &[1.0])]));
    odd.refuses(&format!("run in --out out --device cpu {flags}"), &["2 ranks", "3 columns"]);
}

/// One norm over both groups would make the first far smaller.
#[test]
fn mamba_has_a_split_norm_for_each_group() {
    for value in [1.0, 32.0] {
        let tensors = [
            entry("input", BF16, &[2, 1, 8], &[value]),
            entry("z", BF16, &[2, 1, 8], &[64.0]),
            entry("weight", BF16, &[16], &[2.0]),
        ];
        let group = run("cpu", &tensors, "--collective split-norm --gate z");
        assert_eq!(group.output("normed").1, [2.0; 16]);
    }
}
