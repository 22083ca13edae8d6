//! The commands again, on the GPU.

use std::sync::{Mutex, MutexGuard, PoisonError};

use gpu_test::gpu_test;

use crate::*;

/// The tests must not share it.
fn take_turn() -> MutexGuard<'static, ()> {
    static GPU: Mutex<()> = Mutex::new(());
    GPU.lock().unwrap_or_else(PoisonError::into_inner)
}

#[gpu_test]
fn results_are_right() {
    let _turn = take_turn();
    run::replay_the_sample("cuda", "auto");
    run::replay_the_sample("cuda", "pull");
    quant::the_sample_is_quantised("cuda", &["fp8-token"]);
    run_forms::gemma_is_replayed("cuda");
    check::passes("cuda", 8);
    collectives::each_writes_its_tensors("cuda");
    transport::neither_changes_a_bit("cuda");
}

#[gpu_test]
fn calls_are_timed_and_tuned() {
    let _turn = take_turn();
    collectives::each_is_timed("cuda");
    bench::prints_a_row_for_each_case("cuda");
    bench::a_column_names_the_cache("cuda");
    tune::bench_follows_the_file("cuda");
}

#[gpu_test]
fn ranks_may_be_processes() {
    let _turn = take_turn();
    doctor::tries_every_transport_on_the_gpu();
    processes::results_are_exact("cuda", &[2, 4]);
}

#[gpu_test]
fn a_lost_rank_is_named_and_a_paused_job_goes_on() {
    let _turn = take_turn();
    processes::a_lost_rank_is_named("cuda");
    interruptions::a_pause_fails_no_check("cuda");
}

#[gpu_test]
fn the_machine_is_accepted() {
    let _turn = take_turn();
    accept::every_path_is_right("cuda");
}
