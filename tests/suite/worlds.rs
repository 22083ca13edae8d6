//! Every kind of world size.

use allfuse::{Broadcast, Config, DType, Strategy};
use allfuse_reference::Format::{Bf16, F32};
use allfuse_reference::Tensor;

use crate::rig::{Demands, Group, Job, Machine, Mode, STRATEGIES};

everywhere!(every_rank_is_counted_once, odd_worlds_work);

/// Rank r sends 2^r, so the sum has a bit for each rank.
fn count_ranks(group: &Group, mode: Mode, tokens: usize) {
    let powers: Vec<_> = (0..group.size()).map(|rank| (1 << rank) as f32).collect();
    let all = Tensor::from_values(F32, vec![((1 << group.size()) - 1) as f32; tokens * 36]);
    let plain = Job::of_constants(F32, tokens, 36, &powers);
    for job in [plain.clone().with_unit_norm(), plain] {
        for outputs in group.run_all(mode, &STRATEGIES.map(|strategy| job.using(strategy))) {
            assert_eq!(outputs.total.unwrap(), all, "{job:?}");
        }
    }
}

fn every_rank_is_counted_once(machine: &Machine) {
    machine.for_each_world(|group| {
        for tokens in [1, 16, 17] {
            Mode::ALL.into_iter().for_each(|mode| count_ranks(group, mode, tokens));
        }
    });
}

/// With fewer rows or packs than ranks, some ranks have nothing to sum.
fn odd_worlds_work(machine: &Machine) {
    for world_size in [1, 3, 5, 6, 7] {
        let group = machine.connect(world_size, Config::new(DType::F32).max_hidden(1024));
        for tokens in [1, world_size - 1, world_size + 1] {
            count_ranks(&group, Mode::Eager, tokens);
            for hidden in [4, 260] {
                let job = group.job(F32, tokens, hidden, 0);
                group.run_all(Mode::Eager, &STRATEGIES.map(|strategy| job.using(strategy)));
            }
        }
    }
}

/// A world as large as a rack of GPUs, which only the emulator can provide.
fn rack(world_size: usize) {
    for (multicast, demands) in [(true, Demands::MULTICAST), (false, Demands::NONE)] {
        let config = Config::new(DType::Bf16).max_hidden(1024);
        let group = Machine::cpu(multicast).demanding(demands).connect(world_size, config);
        group.on_each(|rank| {
            assert_eq!(rank.communicator.transport().broadcast == Broadcast::Multicast, multicast);
            assert_eq!(rank.communicator.world_size(), world_size);
            Ok(())
        });
        // A row with more packs than there are ranks, and several with fewer.
        let (wide, narrow) = (group.job(Bf16, 1, 600, 0), group.job(Bf16, 3, 16, 1));
        for (mode, strategy) in STRATEGIES.cycle_with(Mode::ALL) {
            let jobs = [wide.clone(), narrow.clone().plain(), narrow.clone()];
            let jobs = jobs.map(|job| Job { strategy, ..job });
            if jobs.iter().any(|job| group.is_worthwhile(job)) {
                group.run_all(mode, &jobs);
            }
        }
        // The planner takes only one of the paths of `Pull`. None of them uses multicast.
        if !multicast {
            let mut pulls = group.on_each_path(&wide);
            pulls.retain(|job| job.plan.unwrap().strategy() == Strategy::Pull);
            group.run_all(Mode::Eager, &pulls);
        }
    }
}

mod racks_work {
    #[test]
    fn cpu_16_ranks() {
        super::rack(16);
    }

    #[test]
    fn cpu_64_ranks() {
        super::rack(64);
    }

    #[test]
    fn cpu_72_ranks() {
        super::rack(72);
    }
}
