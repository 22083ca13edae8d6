//! The commands again, on the GPU. Each runs in a context of its own, so they can share it.

use gpu_test::gpu_test;

use crate::*;

#[gpu_test]
fn the_sample_is_replayed() {
    run::replay_the_sample("cuda", "auto");
    run::replay_the_sample("cuda", "pull");
}

#[gpu_test]
fn the_sample_is_quantised() {
    quant::the_sample_is_quantised("cuda", &["fp8-token"]);
}

#[gpu_test]
fn gemma_is_replayed() {
    run_forms::gemma_is_replayed("cuda");
}

#[gpu_test]
fn hyper_connections_are_replayed() {
    run_models::hyper_connections_are_replayed("cuda");
}

#[gpu_test]
fn the_check_passes() {
    check::passes("cuda", 8);
}

#[gpu_test]
fn each_collective_writes_its_tensors() {
    collectives::each_writes_its_tensors("cuda");
}

#[gpu_test]
fn neither_transport_changes_a_bit() {
    transport::neither_changes_a_bit("cuda");
}

#[gpu_test]
fn each_collective_is_timed() {
    collectives::each_is_timed("cuda");
}

#[gpu_test]
fn messages_groups_and_other_types_are_right() {
    messages::each_is_run_checked_and_timed("cuda");
    collectives::groups_and_other_types_are_checked_and_timed("cuda");
}

#[gpu_test]
fn the_bench_has_its_rows_and_columns() {
    bench::prints_a_row_for_each_case("cuda");
    bench::a_column_names_the_cache("cuda");
}

#[gpu_test]
fn the_bench_follows_a_tuning() {
    tune::bench_follows_the_file("cuda");
}

#[gpu_test]
fn the_doctor_tries_every_transport() {
    doctor::tries_every_transport_on_the_gpu();
}

#[gpu_test]
fn ranks_may_be_processes() {
    processes::results_are_exact("cuda", &[2, 4]);
}

#[gpu_test]
fn a_lost_rank_is_named() {
    processes::a_lost_rank_is_named("cuda");
}

#[gpu_test]
fn a_paused_job_goes_on() {
    interruptions::a_pause_fails_no_check("cuda");
}

#[gpu_test]
fn the_machine_is_accepted() {
    accept::every_path_is_right("cuda");
}
