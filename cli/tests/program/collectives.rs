//! `--collective` in each command.

use std::collections::BTreeMap;
use std::fs;

use allfuse::Collective;
use safetensors::Dtype::{self, BF16, F32, I32, U8, U32};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use crate::bench::rows;
use crate::support::{Folder, dump};

const OTHERS: &str = "flat-all-reduce,all-gather,broadcast,reduce,reduce-scatter,sharded-norm,\
                      split-norm,argmax";

pub type Tensor = (Dtype, Vec<usize>, Vec<u8>);

fn floats(shape: &[usize], values: impl IntoIterator<Item = i16>) -> Tensor {
    (F32, shape.into(), values.into_iter().flat_map(|it| f32::from(it).to_le_bytes()).collect())
}

pub fn file(tensors: &[(&str, &Tensor)]) -> Vec<u8> {
    let views = tensors.iter().map(|&(name, (dtype, shape, bytes))| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

pub fn run(folder: &Folder, device: &str, flags: &str) -> BTreeMap<String, Tensor> {
    folder.succeeds(&format!("run --out out --device {device} {flags}"));
    let bytes = folder.read("out");
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors.map(|(name, it)| (name, (it.dtype(), it.shape().into(), it.data().into()))).collect()
}

pub fn each_writes_its_tensors(device: &str) {
    let writes = |folder, flags: &str, tensors: &[(&str, Tensor)]| {
        let tensors = tensors.iter().map(|(name, tensor)| (name.to_string(), tensor.clone()));
        assert_eq!(run(folder, device, flags), tensors.collect(), "{flags}");
    };
    let bytes = Folder::with_input(&file(&[("input", &(U8, vec![2, 2, 1], vec![1, 255, 3, 4]))]));
    for (flags, name, shape, own) in [
        ("all-gather", "gathered", &[2, 2, 2, 1][..], &[1, 255, 3, 4][..]),
        ("all-gather --along columns --processes", "gathered", &[2, 2, 2], &[1, 3, 255, 4]),
        ("broadcast --root 1", "received", &[2, 2, 1], &[3, 4]),
    ] {
        let tensor = (U8, shape.into(), own.repeat(2));
        writes(&bytes, &format!("in --collective {flags}"), &[(name, tensor)]);
    }

    let numbers = Folder::with_input(&file(&[("input", &floats(&[2, 3, 1], [1, 8, -3, 5, 2, 3]))]));
    for (flags, sum) in [
        ("", floats(&[2, 3, 1], [6, 10, 0].repeat(2))),
        ("--op max --max-sms 2", floats(&[2, 3, 1], [5, 8, 3].repeat(2))),
        ("--collective reduce --root 1 --op mean", floats(&[3, 1], [3, 5, 0])),
        ("--collective reduce-scatter --op min", floats(&[3, 1], [1, 2, -3])),
    ] {
        writes(&numbers, &format!("in {flags}"), &[("sum", sum)]);
    }

    let words = |values: &[i32]| Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes()));
    let integers = Folder::with_input(&file(&[(
        "input",
        &(I32, vec![2, 2, 1], words(&[-1, i32::MAX, 0, 1])),
    )]));
    writes(&integers, "in", &[("sum", (I32, vec![2, 2, 1], words(&[-1, i32::MIN]).repeat(2)))]);
    writes(
        &integers,
        "in --collective reduce-scatter --op min",
        &[("sum", (I32, vec![2, 1], words(&[-1, 1])))],
    );

    let shards = [floats(&[2, 1], [7, 0]), floats(&[2, 0], []), floats(&[2, 2], [1, 7, 2, 9])];
    for (rank, shard) in shards.iter().enumerate() {
        fs::write(numbers.path(&rank.to_string()), file(&[("input", shard)])).unwrap();
    }
    let index = (U32, vec![3, 2], [0, 2].map(u32::to_le_bytes).concat().repeat(3));
    let value = floats(&[3, 2], [7, 9].repeat(3));
    writes(&numbers, "0 1 2 --collective argmax", &[("index", index), ("value", value)]);

    // The mean square of both ranks' columns is 4.
    let (input, weight) = (floats(&[2, 1, 4], [0, 0, 0, 4, -4, 0, 0, 0]), floats(&[8], 1..=8));
    let split = Folder::with_input(&file(&[("input", &input), ("weight", &weight)]));
    let normed = floats(&[2, 1, 4], [0, 0, 0, 8, -10, 0, 0, 0]);
    writes(&split, "in --collective split-norm --eps 0", &[("normed", normed)]);
}

#[test]
fn run_writes_each_collectives_tensors() {
    each_writes_its_tensors("cpu");
}

#[test]
fn scattered_and_sharded_norms_have_the_all_reduces_bits() {
    let (input, weight) = (floats(&[3, 2, 8], -20..28), floats(&[8], 1..=8));
    let residual = floats(&[2, 8], 0..16);
    let tensors = [("input", &input), ("weight", &weight), ("residual", &residual)];
    let folder = Folder::with_input(&file(&tensors));
    let once = |(dtype, shape, bytes): &Tensor| (*dtype, shape[1..].into(), bytes[..64].into());

    let mut fused = run(&folder, "cpu", "in --quant fp8-token");
    fused.insert("residual".into(), once(&fused["residual"]));
    assert_eq!(run(&folder, "cpu", "in --quant fp8-token --collective sharded-norm"), fused);
    let scattered = run(&folder, "cpu", "in --collective reduce-scatter --processes");
    assert_eq!(
        Vec::from_iter(scattered.into_values()),
        [once(&fused["normed"]), fused["residual"].clone()]
    );
}

#[test]
fn flags_that_do_not_go_together_are_refused() {
    let folder =
        Folder::with_input(&dump(&[("input", BF16, &[2, 3, 8]), ("weight", BF16, &[8])], 0));
    fs::write(folder.path("plain"), dump(&[("input", BF16, &[2, 3, 8])], 0)).unwrap();
    for (arguments, words) in [
        ("run in --op max", &["--op max", "norm"][..]),
        ("run in --root 0", &["--root", "broadcast"]),
        ("run in --along columns", &["--along", "all-gather"]),
        ("run in --max-sms 0", &["--max-sms"]),
        ("run in --collective all-gather --op sum", &["--op"]),
        ("run in --collective reduce --root 2", &["--root is 2", "0 to 1"]),
        ("run in --collective argmax --weight weight", &["argmax", "--weight"]),
        ("run in --collective argmax --eps 1", &["argmax", "--eps"]),
        ("run in --collective reduce-scatter --quant nvfp4", &["--quant"]),
        ("run in --collective split-norm", &["`weight`", "[ranks * width] = [16]"]),
        ("run in --collective broadcast --strategy two-shot", &["broadcast", "two-shot"]),
        ("run plain --collective sharded-norm", &["sharded-norm", "`weight` is missing"]),
        ("tune --ranks 2 --hidden 8 --vocabulary 9", &["--vocabulary"]),
        ("tune --ranks 2 --hidden 8 --collective reduce --pattern fused", &["reduce", "patterns"]),
    ] {
        folder.refuses(&format!("{arguments} --out out --device cpu"), words);
    }
    for (arguments, words) in [
        ("check --ranks 2 --root 2", &["--root is 2"][..]),
        ("check --ranks 2 --collective argmax --op max", &["--op"]),
        ("bench --collective argmax --pattern fused", &["argmax", "--pattern"]),
        ("bench --collective reduce --pattern plain,bias", &["--pattern bias"]),
        ("bench --collective argmax --dtype i32", &["argmax", "--dtype i32"]),
        ("bench --pattern bias --dtype f64", &["--pattern"]),
        ("bench --group 2", &["--group", "flat-all-reduce", "not all-reduce"]),
        ("bench --collective reduce --group 2 --strategy pull", &["--group", "--strategy"]),
        ("check --ranks 2 --collective gather --group 2", &["--group", "not gather"]),
        ("bench --collective scatter --strategy pull", &["scatter", "--strategy"]),
        ("bench --collective reduce --registered", &["--registered"]),
        ("bench --collective all-gather --ranks 3", &["3 ranks", "--hidden 512"]),
    ] {
        folder.refuses(&format!("{arguments} --device cpu"), words);
    }
}

#[test]
fn check_takes_one_collective() {
    for flags in ["sharded-norm --processes", "reduce --root 2 --op min --max-sms 4"] {
        let check = format!("check --device cpu --ranks 3 --iterations 4 --collective {flags}");
        assert!(Folder::new().succeeds(&check)[0].contains("all 4 calls were right"));
    }
}

/// The program's match on `Collective` needs a wildcard, so only this test notices a missing arm.
#[test]
fn every_collective_of_the_library_is_checked_and_timed() {
    for collective in Collective::ALL {
        let flags = format!("--ranks 2 --collective {collective}");
        Folder::new().succeeds(&format!("check --device cpu --iterations 1 {flags}"));
        let rows = rows("cpu", &format!("{flags} --hidden 16 --tokens 1 --pdl off"));
        assert!(rows.iter().any(|row| row["collective"] == collective.to_string()), "{rows:?}");
    }
}

pub fn each_is_timed(device: &str) {
    let flags = "--ranks 2 --hidden 16 --tokens 69 --pdl early --root 1 --max-sms 2";
    let rows = rows(device, &format!("{flags} --collective {OTHERS}"));
    let mut timed: Vec<_> = rows.iter().map(|row| row["collective"].as_str()).collect();
    assert_eq!(timed.len(), 9, "reduce-scatter is timed with and without a norm");
    timed.dedup();
    assert_eq!(timed.join(","), OTHERS);
    assert!(rows.iter().all(|row| row["max_sms"] == "2" && ["1", "2"].contains(&&*row["blocks"])));
}

#[test]
fn bench_times_each_collective() {
    each_is_timed("cpu");
}

pub fn groups_and_other_types_are_checked_and_timed(device: &str) {
    let check = format!("check --device {device} --ranks 3 --group 5 --iterations 30");
    assert!(Folder::new().succeeds(&check)[0].contains("all 30 calls were right"));
    let flags = "--ranks 2 --hidden 8 --tokens 69 --pdl early";
    let timed = rows(device, &format!("{flags} --collective flat-all-reduce,all-gather --group 3"));
    assert!(
        timed.len() == 2 && timed.iter().all(|row| row["group"] == "3" && row["plan"].is_empty())
    );
    let timed =
        rows(device, &format!("{flags} --collective all-reduce,reduce-scatter --dtype i64"));
    let names = Vec::from_iter(timed.iter().map(|row| [&*row["collective"], &*row["dtype"]]));
    assert_eq!(names, [["flat-all-reduce", "i64"], ["reduce-scatter", "i64"]]);
}

#[test]
fn check_and_bench_take_groups_and_other_types() {
    groups_and_other_types_are_checked_and_timed("cpu");
}

#[test]
fn bench_follows_a_tuning_of_another_collective() {
    let (folder, flags) =
        (Folder::new(), "--device cpu --hidden 64 --tokens 2 --collective broadcast");
    folder.succeeds(&format!("tune {flags} --ranks 2 --cache hot --out file"));
    let mut tuning: serde_json::Value = serde_json::from_slice(&folder.read("file")).unwrap();
    assert!(tuning["allfuse_tuning"] == 2 && tuning["entries"][0]["collective"] == "broadcast");
    // No tuning would choose this.
    tuning["entries"][0]["plans"][0]["warps"] = 3.into();
    fs::write(folder.path("file"), tuning.to_string()).unwrap();
    let [csv, _] =
        folder.succeeds(&format!("bench {flags} --pdl off --csv --tuning file --untuned"));
    assert_eq!(csv.lines().count(), 3, "the tuned plan and the untuned one: {csv}");
}
