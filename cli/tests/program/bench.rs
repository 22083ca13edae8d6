//! `allfuse bench`. These tests are of what it prints, never of how fast anything is.

use std::collections::{HashMap, HashSet};

use crate::support::Folder;

type Row = HashMap<String, String>;

pub fn rows(device: &str, flags: &str) -> Vec<Row> {
    let [csv, remarks] = Folder::new().succeeds(&format!("bench --csv --device {device} {flags}"));
    assert!(remarks.contains(&format!("device: {device}")), "{remarks}");
    parse(&csv)
}

fn parse(csv: &str) -> Vec<Row> {
    assert!(csv.starts_with("ranks,hidden,tokens,pattern,strategy,pdl,us,"), "{csv}");
    let mut lines = csv.lines().map(|line| line.split(',').map(String::from));
    let header = lines.next().unwrap();
    lines.map(|values| header.clone().zip(values).collect()).collect()
}

fn distinct(rows: &[Row], columns: &[&str]) -> usize {
    let key = |row: &Row| columns.iter().map(|&name| row[name].clone()).collect::<Vec<_>>();
    rows.iter().map(key).collect::<HashSet<_>>().len()
}

pub fn prints_a_row_for_each_case(device: &str) {
    let rows = rows(device, "--ranks 2 --hidden 16 --tokens 1,140");
    assert_eq!((rows.len(), distinct(&rows, &["tokens", "pattern", "pdl"])), (12, 12));
    for row in &rows {
        let number = |name: &str| row[name].parse::<f64>().unwrap();
        let gigabytes_a_second = number("tokens") * 32.0 / number("us") / 1e3;
        assert!((number("algbw_GBps") - gigabytes_a_second).abs() < 0.01, "{row:?}");
        assert_eq!(row["busbw_GBps"], row["algbw_GBps"], "they are equal at 2 ranks");
        assert_eq!(row["auto"], "true");
    }
}

#[test]
fn the_grid_is_covered() {
    prints_a_row_for_each_case("cpu");
}

pub fn a_column_names_the_cache(device: &str) {
    let flags = "--ranks 2 --hidden 64 --tokens 2 --pattern fused --pdl early";
    for (more, cache) in [("", "hot"), ("--cache cold --tune --producer", "cold")] {
        let rows = rows(device, &format!("{flags} {more}"));
        assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["cache"])), [cache]);
    }
}

#[test]
fn the_cache_can_be_cold() {
    a_column_names_the_cache("cpu");
}

#[test]
fn strategies_can_be_forced_behind_a_producer() {
    let flags = "--ranks 1,3 --hidden 64 --tokens 2 --dtype f32 --pdl early --producer";
    let rows = rows("cpu", &format!("{flags} --strategy one-shot,two-shot"));
    assert_eq!((rows.len(), distinct(&rows, &["ranks", "pattern", "strategy"])), (8, 8));
}

#[test]
fn all_plans_lists_each_once_and_marks_the_automatic_one() {
    let flags = "--ranks 2 --hidden 1024 --tokens 2 --pattern fused --pdl late --all-plans";
    let rows = rows("cpu", flags);
    assert!(rows.len() > 2);
    assert_eq!(distinct(&rows, &["plan"]), rows.len());
    assert_eq!(rows.iter().filter(|row| row["auto"] == "true").count(), 1);
}

/// The plans that were not chosen are checked only in their last two blocks of 67 rows.
#[test]
fn all_plans_are_right_on_inputs_of_several_blocks() {
    let flags = "--ranks 3 --hidden 24 --tokens 150 --pattern plain --pdl off --all-plans";
    let rows = rows("cpu", &format!("{flags} --collective all-gather,reduce-scatter"));
    assert!(rows.len() > 2 && distinct(&rows, &["collective"]) == 2, "{rows:?}");
}

#[test]
fn a_patterns_number_is_in_its_rows_or_else_refused() {
    let flags = "--ranks 1 --hidden 64 --tokens 1 --pdl off --group-size 32 --top-k 3";
    let rows = rows("cpu", &format!("{flags} --pattern fp8-group,moe-finalize"));
    let numbers: Vec<_> = rows.iter().map(|row| [&row["group_size"], &row["top_k"]]).collect();
    assert_eq!(numbers, [["32", ""], ["", "3"]]);
    Folder::new().refuses(&format!("bench {flags} --device cpu --pattern fp8-group"), &["--top-k"]);
    Folder::new()
        .refuses(&format!("bench {flags} --device cpu --pattern moe-finalize"), &["--group-size"]);
}

#[test]
fn registered_inputs_are_tuned_and_pulled() {
    let flags = "--ranks 2 --hidden 16 --tokens 70 --pdl early --registered --strategy pull";
    for more in ["--tune", "--producer"] {
        let rows = rows("cpu", &format!("{flags} {more}"));
        assert_eq!(rows.len(), 2);
        assert!(rows.iter().all(|row| row["registered"] == "true" && row["strategy"] == "pull"));
    }
}

#[test]
fn the_table_says_that_emulated_times_mean_nothing() {
    let [said, _] = Folder::new().succeeds("bench --device cpu --ranks 2 --pdl off");
    assert!(said.contains("emulator") && said.contains("busbw_GBps"), "{said}");
}

#[test]
fn bad_grids_are_refused() {
    for (flags, words) in [
        ("--ranks 2,0", &["--ranks"][..]),
        ("--hidden 64,7", &["7", "16"]),
        ("--hidden 65544", &["--hidden", "65536"]),
        ("--tokens 0", &["--tokens"]),
        ("--tokens 1,,2", &["--tokens"]),
        ("--tokens 2000000000", &["1 GiB"]),
        ("--tune --tuning file", &["--tune", "--tuning"]),
        ("--untuned", &["--tune"]),
        ("--registered --pattern moe-finalize", &["--registered"]),
        ("--cache warm", &["hot, cold"]),
        ("--offset 1 --collective split-norm", &["split-norm", "--offset"]),
        ("--offset 1 --producer", &["--offset", "--producer"]),
        ("--seed 1", &["--sweep"]),
        ("--sweep 0", &["--sweep"]),
        ("--sweep 1 --pattern fp8-token", &["--sweep", "fused and plain"]),
        ("--sweep 1 --collective reduce,split-norm --dtype i64", &["split-norm", "--dtype"]),
        ("--sweep 1 --pattern fused --dtype i64", &["fused", "--dtype"]),
        ("--sweep 1 --wire int8 --collective all-reduce", &["--pattern fused"]),
        ("--sweep 1 --tune", &["--sweep", "--tune"]),
        ("--tune --collective send-receive", &["send-receive", "--tune"]),
        ("--sweep 1 --tokens 2000000000", &["1 GiB"]),
        ("--pdl on", &["off, late, early"]),
    ] {
        Folder::new().refuses(&format!("bench --device cpu {flags}"), words);
    }
}

#[test]
fn every_pattern_is_timed_and_checked() {
    let patterns = "fp8-static,fp8-token,fp8-group,fp8-group-packed,nvfp4,nvfp4-swizzled,\
                    moe-finalize,moe-reduction,bias,fp8-group-columns,nvfp4-8x4,mxfp8,mxfp8-swizzled,\
                    mxfp4,mxfp4-swizzled,int8-token,valid-rows,shared-gate,pre-norm,multiplier,\
                    layer-norm,round-before-weight,f32-weights,f32-residual";
    let flags = "--ranks 2 --hidden 32 --tokens 1,70 --pdl early --group-size 16 --top-k 3";
    let rows = rows("cpu", &format!("{flags} --pattern {patterns} --producer"));
    assert_eq!((rows.len(), distinct(&rows, &["tokens", "pattern"])), (48, 48));
    assert!(rows.iter().map(|row| &row["pattern"]).take(24).eq(patterns.split(',')), "{rows:?}");
    let flags = "bench --device cpu --ranks 2 --hidden 72 --tokens 1 --pattern fp8-group";
    Folder::new().refuses(flags, &["group size 128 does not divide"]);
}

/// The outputs are checked at the offset, so a call that ignored it would be wrong.
#[test]
fn every_plain_call_is_right_at_an_offset() {
    let names = "all-reduce,reduce,reduce-scatter,all-gather,broadcast,send-receive,all-to-all,gather,scatter";
    let flags = "--ranks 3 --hidden 24 --tokens 1,70 --pdl early";
    for (more, offset, count) in [
        (format!("--collective {names},argmax"), "1", 20),
        (format!("--collective {names} --dtype i64"), "2", 18),
        ("--collective all-gather --along columns --all-plans".into(), "7", 2),
        ("--collective flat-all-reduce --group 3 --dtype u8".into(), "17", 2),
    ] {
        let rows = rows("cpu", &format!("{flags} {more} --offset {offset}"));
        assert_eq!(distinct(&rows, &["collective", "tokens"]), count, "{more}");
        assert!(rows.iter().all(|row| row["offset"] == offset && row["pattern"] == "plain"));
    }
}

#[test]
fn a_rank_without_columns_takes_an_offset() {
    let flags = "--ranks 3 --hidden 2 --tokens 1 --collective argmax --pdl early --offset 8";
    assert_eq!(rows("cpu", flags).len(), 1);
}

#[test]
fn a_sweep_starts_from_aligned_shares() {
    let rows = rows("cpu", "--sweep 1 --ranks 3 --hidden 64 --tokens 1 --collective all-to-all");
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["hidden"])), ["72", "72", "75", "72"]);
}

const CALL: [&str; 7] = ["ranks", "collective", "along", "pattern", "hidden", "tokens", "offset"];

fn calls(rows: &[Row]) -> Vec<[String; 7]> {
    rows.iter().map(|row| CALL.map(|name| row[name].clone())).collect()
}

#[test]
fn a_sweep_follows_its_seed_and_the_lists_that_it_is_given() {
    let sweep = |seed| rows("cpu", &format!("--sweep 6 --ranks 2,3 --hidden 100 --seed {seed}"));
    let [first, again, other] = [1, 1, 2].map(sweep);
    assert_eq!(calls(&first), calls(&again));
    assert_ne!(calls(&first), calls(&other));
    assert!(distinct(&first, &["collective"]) > 2 && distinct(&first, &["ranks"]) == 2);
    assert!(first.iter().all(|row| (104..=144).contains(&row["hidden"].parse().unwrap())));
}

#[test]
fn a_sweep_lists_its_steps_from_the_worst_with_flags_that_repeat_them() {
    let flags = "--ranks 3 --hidden 48 --tokens 2 --collective all-gather --along columns";
    let [csv, remarks] =
        Folder::new().succeeds(&format!("bench --csv --device cpu --sweep 1 --all-plans {flags}"));
    let timed = parse(&csv);
    let micros = |row: &Row| row["us"].parse::<f64>().unwrap();
    let automatic = Vec::from_iter(timed.iter().filter(|row| row["auto"] == "true").cloned());
    let shapes = automatic.iter().map(|row| ["hidden", "tokens", "offset"].map(|name| &row[name]));
    let right = [["48", "2", "0"], ["48", "4", "0"], ["51", "2", "0"], ["48", "2", "1"]];
    assert_eq!(Vec::from_iter(shapes), right);
    let of_base = &timed[..timed.len() - 3];
    assert!(of_base.len() > 1 && distinct(of_base, &CALL) == 1, "only a drawn call has every plan");

    let (base, best) = (micros(&automatic[0]), of_base.iter().map(micros).fold(f64::MAX, f64::min));
    let changes = [
        ("the automatic plan", best, 1.15),
        ("twice the tokens", base, 2.2),
        ("the next width", base, 1.2),
        ("an offset", base, 1.2),
    ];
    let mut listed = Vec::new();
    for ((change, before, limit), row) in changes.into_iter().zip(&automatic) {
        let words = format!("x for {change}, {before:.3} to {} us: ", row["us"]);
        let (_, rest) =
            remarks.split_once(&words).unwrap_or_else(|| panic!("{words} in {remarks}"));
        let repeated = rows("cpu", &format!("--pdl early {}", rest.lines().next().unwrap()));
        assert_eq!(calls(&repeated), calls(std::slice::from_ref(row)));
        let excess = micros(row) / before / limit;
        assert!(
            remarks.contains(&format!("{change}: {} of 1 over {limit}x", u8::from(excess > 1.0)))
        );
        listed.push((rest.len(), excess));
    }
    listed.sort_by_key(|&(bytes_after, _)| bytes_after);
    assert!(listed.is_sorted_by_key(|&(_, excess)| excess), "{remarks}");
}
