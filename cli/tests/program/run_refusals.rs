//! `allfuse run` on files and flags that it cannot use.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use safetensors::Dtype::{self, BF16, F16, F64, I32};

use crate::support::{Folder, SAMPLE, dump};

const RUN: &str = "run in --out out --device cpu";
const INPUT: (&str, Dtype, &[usize]) = ("input", BF16, &[2, 3, 16]);
const WEIGHT: (&str, Dtype, &[usize]) = ("weight", BF16, &[16]);

fn refuses(tensors: &[(&str, Dtype, &[usize])], words: &[&str]) {
    Folder::with_input(&dump(tensors, 0)).refuses(RUN, words);
}

#[test]
fn a_damaged_file() {
    for (contents, words) in [
        (&SAMPLE[..0], &["truncated"][..]),
        (&SAMPLE[..5], &["truncated"]),
        (&SAMPLE[..100], &["truncated", "header"]),
        (&SAMPLE[..50_000], &["truncated", "`input`"]),
        (&SAMPLE[..SAMPLE.len() - 1], &["truncated", "`weight`"]),
        (&[SAMPLE, b"\r\n"].concat(), &["2 bytes follow"]),
        (b"PK\x03\x04, as torch.save writes", &["not a safetensors file"]),
        (b"\x02\0\0\0\0\0\0\0{x", &["not a valid safetensors file", "JSON"]),
    ] {
        Folder::with_input(contents).refuses(RUN, words);
    }
    Folder::new().refuses("run absent --device cpu", &["absent", "No such file"]);
    Folder::new().refuses("run . --device cpu", &["directory"]);
}

#[test]
fn a_missing_tensor() {
    refuses(&[("hidden_states", BF16, &[2, 3, 16])], &["`input` is missing", "hidden_states"]);
    refuses(&[INPUT, ("residual", BF16, &[3, 16])], &["`weight` is missing", "`residual`"]);
}

#[test]
fn a_wrong_shape() {
    refuses(&[("input", BF16, &[3, 16])], &["`input`", "[3, 16]", "[ranks, tokens, hidden]"]);
    for ranks in [0, 73] {
        refuses(&[("input", BF16, &[ranks, 1, 8])], &["`input`", "ranks must be 1 to 72"]);
    }
    refuses(&[("input", BF16, &[2, 1, 0])], &["`input`", "width must be 1 to"]);
    for hidden in [12, 65_544] {
        let tensors = [("input", BF16, &[2, 1, hidden][..]), ("weight", BF16, &[hidden])];
        refuses(&tensors, &["`input`", "multiple of 8", "65536"]);
    }
    refuses(&[INPUT, ("weight", BF16, &[8])], &["`weight`", "[8]", "[16]"]);
    refuses(&[INPUT, WEIGHT, ("residual", BF16, &[16, 3])], &["`residual`", "[3, 16]"]);
}

#[test]
fn a_wrong_type() {
    refuses(&[("input", safetensors::Dtype::I16, &[2, 3, 16])], &["`input`", "type I16"]);
    refuses(&[("input", F64, &[2, 3, 16]), WEIGHT], &["`input`", "type F64"]);
    refuses(&[("input", I32, &[2, 3, 16]), WEIGHT], &["`input`", "type I32"]);
    refuses(&[INPUT, ("weight", F16, &[16])], &["`weight`", "type F16", "F32", "BF16"]);
    refuses(&[INPUT, WEIGHT, ("residual", F16, &[3, 16])], &["`residual`", "type F16", "BF16"]);
}

#[test]
fn a_bad_flag() {
    let fused = Folder::with_input(&dump(&[INPUT, WEIGHT], 0));
    for (flags, word) in [
        ("--eps -1e-5", "eps"),
        ("--eps nan", "eps"),
        ("--eps 1e99", "eps"),
        ("--eps 1,5", "--eps"),
        ("--weight-bias inf", "weight_bias"),
        ("--strategy ring", "two-shot"),
    ] {
        fused.refuses(&format!("{RUN} {flags}"), &[word]);
    }
    let plain = Folder::with_input(&dump(&[INPUT], 0));
    plain.refuses(&format!("{RUN} --eps 1e-6"), &["--eps", "no `weight`"]);
}

#[test]
fn a_bad_destination() {
    let folder = Folder::with_input(SAMPLE);
    symlink("in", folder.path("link")).unwrap();
    fs::create_dir(folder.path("folder")).unwrap();
    fs::write(folder.path("kept"), "").unwrap();
    fs::set_permissions(folder.path("kept"), Permissions::from_mode(0o444)).unwrap();
    for (out, cause) in [
        ("kept", "read-only"),
        ("in", "is the input file"),
        ("./link", "is the input file"),
        ("folder", "not a regular file"),
        ("absent/out", "No such file"),
        ("absent/", "directory"),
    ] {
        folder.refuses(&format!("run in --device cpu --out {out}"), &[out, cause]);
    }
    assert!(folder.read("in") == SAMPLE);
}

#[test]
fn a_failure_leaves_an_earlier_output_alone() {
    let folder = Folder::with_input(SAMPLE);
    fs::write(folder.path("out"), "earlier").unwrap();
    folder.refuses(&format!("{RUN} --eps -1"), &["eps"]);
    assert_eq!(folder.read("out"), b"earlier");
}
