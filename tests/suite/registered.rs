//! Inputs in registered memory, which peers read where they lie.

use std::time::Duration;

use allfuse::{Config, DType, Error, Fault, Strategy};
use allfuse_reference::Format::Bf16;
use itertools::Itertools;

use crate::rig::{Demands, Group, Job, Machine, Mode, Place, Role, Staged, path};

everywhere!(
    registered_inputs_have_the_same_bits,
    an_input_may_be_overwritten_once_the_call_has_completed,
    ranks_that_pass_different_buffers_are_told,
    registered_memory_is_limited_and_reused,
);

const BYTES: usize = 16 << 20;

fn connect(machine: &Machine, world_size: usize) -> Group {
    machine
        .demanding(Demands::PEER_ACCESS)
        .connect(world_size, Config::new(DType::Bf16).registered_bytes(BYTES))
}

fn registered(job: &Job) -> Job {
    Job { registered: true, guarded: false, ..job.using(Strategy::Pull) }
}

fn registered_inputs_have_the_same_bits(machine: &Machine) {
    for world_size in [1, 2, 3, 8] {
        let group = connect(machine, world_size);
        for (tokens, hidden) in [(1, 8), (machine.size(11, 900), machine.size(520, 1032))] {
            let fused = group.job(Bf16, tokens, hidden, 0);
            for job in [fused.clone(), fused.plain()] {
                let usual = group.run(&job.using(Strategy::OneShot));
                let apart = registered(&job);
                let chosen =
                    group.communicator().plan(&Staged::new(&group, &apart).call(0)).unwrap();
                assert!(path(chosen).ends_with("stage pull"), "{chosen} copies the input");
                let in_place = Job { total: Place::OverInput, ..apart.clone() };
                let plans =
                    group.plans(&apart).into_iter().filter(|p| p.strategy() == Strategy::Pull);
                // Only some plans are run, chosen within each path so that every path has one.
                let paths = plans.chunk_by(|&plan| path(plan));
                let plans =
                    paths.into_iter().flat_map(|(_, plans)| plans.step_by(machine.size(3, 1)));
                let forced = plans.map(|plan| Job { plan: Some(plan), ..apart.clone() });
                for job in forced.chain([in_place]) {
                    assert!(group.run(&job).same_bits(&usual), "{job:?}");
                }
            }
        }
    }
}

/// Each rank refills its one input right after each call, while another rank is late.
fn an_input_may_be_overwritten_once_the_call_has_completed(machine: &Machine) {
    let group = connect(machine, 3);
    let job = |seed| group.job(Bf16, machine.size(9, 400), 4096, seed).plain();
    let input = Staged::new(&group, &registered(&job(0)));
    let steps: Vec<_> = (1..=4).map(|seed| Staged::new(&group, &job(seed))).collect();
    let plans = group.plans(&registered(&job(0)));
    let plans = ["one-stage pull", "two-stage pull"]
        .map(|name| *plans.iter().rfind(|&&plan| path(plan) == name).unwrap());

    for mode in Mode::ALL {
        group.perform(mode, steps.len(), |rank, step| {
            let (r, staged) = (rank.index, &steps[step]);
            let (from, to) = (staged.address(r, Role::Input), input.address(r, Role::Input));
            let delay = Duration::from_millis((r == step % 3).into());
            rank.copy_late(from, to, input.bytes(Role::Input), delay)?;
            let call =
                allfuse::Call::all_reduce(job(0).shape(), to, staged.address(r, Role::Total));
            rank.launch(&call.plan(plans[step % plans.len()]))
        });
        steps.iter().for_each(|staged| _ = staged.verify());
    }
}

fn ranks_that_pass_different_buffers_are_told(machine: &Machine) {
    let group = connect(machine, 2);
    let job = registered(&group.job(Bf16, 4, 264, 0));
    let staged = [(); 2].map(|()| Staged::new(&group, &job));
    group.on_each(|rank| staged[rank.index].launch(rank));
    for reporter in &group.ranks {
        assert!(staged[reporter.index].read(reporter.index).are_all_nan());
        let Err(Error::Fault(fault)) = reporter.communicator.status() else { panic!("no fault") };
        let Fault::Mismatch { rank, call, peer, peer_call, .. } = *fault else { panic!("{fault}") };
        // Either rank may be the one that noticed.
        let mut pages = [(rank, call.registered_page), (peer, peer_call.registered_page)];
        pages.sort();
        assert_eq!(pages, [(0, Some(0)), (1, Some(1))]);
    }
}

fn registered_memory_is_limited_and_reused(machine: &Machine) {
    let group = connect(machine, 1);
    let rank = &group.ranks[0];
    assert!(rank.communicator.workspace_bytes() <= 64 << 20);
    let mut all = rank.allocate(BYTES).unwrap();
    all.write(&vec![7; BYTES]).unwrap();
    for bytes in [1, usize::MAX] {
        let refusal = rank.allocate(bytes).unwrap_err();
        assert!(matches!(refusal, Error::RegisteredMemory { free: 0, .. }), "{refusal}");
    }
    drop(all);
    assert_eq!(rank.allocate(5).unwrap().read().unwrap(), [0; 5]);

    let config = Config::new(DType::Bf16).registered_bytes(usize::MAX);
    let refusal = allfuse::Communicator::connect_all(&config, &machine.devices(1)).unwrap_err();
    assert!(refusal.to_string().contains("registered_bytes"), "{refusal}");
}
