//! The `allfuse` program, run as a user runs it.

mod bench;
mod check;
mod run;
mod run_refusals;
mod support;

/// The commands again, on the GPU. One test, because they must not share it.
#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs a GPU and `--features cuda`")]
fn gpu() {
    run::replay_the_sample("cuda", "auto");
    check::passes("cuda", 8);
    bench::prints_a_row_for_each_case("cuda");
}
