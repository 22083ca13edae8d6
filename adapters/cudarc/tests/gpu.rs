//! The adapter's calls, on two ranks that share a GPU. `cargo xtask bundle` packs them for the GPU suite.

#![allow(unexpected_cfgs, reason = "`gpu_test` looks for a feature that this crate lacks")]

use std::sync::{Mutex, MutexGuard};

use allfuse::typed::{Group, Reduction};
use allfuse::{Collective, Config, DType, Pattern};
use allfuse_cudarc::{Comm, Norm, to_host};
use cudarc::driver::{CudaContext, CudaSlice};
use gpu_test::gpu_test;

/// A fault on the GPU fails every test's `to_host`, so the tests take turns.
fn connect() -> (Vec<Comm>, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let config =
        Config::new(DType::F32).pattern(DType::F32, Pattern::fused().bias()).max_hidden(64);
    let config = config.collective(Collective::FlatAllReduce).collective(Collective::AllGather);
    let context = CudaContext::new(0).unwrap();
    let streams = vec![context.new_stream().unwrap(), context.new_stream().unwrap()];
    (Comm::connect_all(&config.messages().groups(), streams).unwrap(), turn)
}

/// Each rank's slices, made before any call so that no copy waits for one.
fn upload<const N: usize>(
    comms: &[Comm],
    values: impl Fn(f32) -> [Vec<f32>; N],
) -> Vec<[CudaSlice<f32>; N]> {
    let own =
        |comm: &Comm| values(comm.rank() as f32).map(|it| comm.stream().clone_htod(&it).unwrap());
    comms.iter().map(own).collect()
}

#[gpu_test]
fn gpu_the_fused_call_takes_a_bias() {
    let (comms, _turn) = connect();
    let mut tensors =
        upload(&comms, |rank| [vec![rank; 16], vec![1.0; 16], vec![3.0; 8], vec![2.0; 8]]);
    for (comm, [x, residual, weight, bias]) in comms.iter().zip(&mut tensors) {
        assert!(comm.supports((&*x, 8)) && !comm.supports((&*x, 2)) && !comm.supports((&*x, 12)));
        comm.add_norm(x, residual, Norm::rms(&*weight, 0.0).bias(Some(&*bias))).unwrap();
    }
    for [x, residual, ..] in &tensors {
        assert_eq!([x, residual].map(|it| to_host(it).unwrap()), [[3.0; 16], [4.0; 16]]);
    }
}

#[gpu_test]
fn gpu_collectives_messages_and_groups_are_right() {
    let (comms, _turn) = connect();
    let mut tensors = upload(&comms, |rank| {
        [vec![rank + 1.0], vec![0.0; 2], vec![rank, rank + 2.0], vec![0.0; 2], vec![0.0]]
    });
    for (comm, [one, gathered, two, exchanged, received]) in comms.iter().zip(&mut tensors) {
        comm.all_gather(0, &*one, gathered).unwrap();
        comm.all_to_all(&*two, exchanged).unwrap();
        comm.send(1 - comm.rank(), &*one).unwrap();
        comm.receive(1 - comm.rank(), received).unwrap();
        comm.all_reduce(1, one).unwrap();
        comm.lend(|lender| {
            let sums = [lender.write(one), lender.write(two)].map(Reduction::all_in_place);
            sums.into_iter().fold(Group::new(comm, lender.stream()), Group::call).launch().unwrap();
        });
    }
    let found = tensors[1].each_ref().map(|it| to_host(it).unwrap());
    assert_eq!(found, [&[6.0][..], &[1.0, 2.0], &[1.0, 5.0], &[2.0, 3.0], &[1.0]]);
}

#[gpu_test]
fn gpu_reading_the_results_of_a_lost_call_fails() {
    let (comms, _turn) = connect();
    let mut tensors = upload(&comms, |_| [vec![1.0]]);
    comms[0].all_reduce(0, &mut tensors[0][0]).unwrap();
    comms[0].monitor().abort();
    let error = to_host(&tensors[0][0]).unwrap_err().to_string();
    assert!(error.contains("abort"), "{error}");
}
