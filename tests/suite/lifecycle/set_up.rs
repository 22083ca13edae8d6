//! Set-up on machines with a defect, which only the emulator can be given.

use std::sync::Arc;
use std::time::Duration;

use allfuse::bootstrap::{Threads, from_fn};
use allfuse::harness::Defect;
use allfuse::{
    Bootstrap, Broadcast, Communicator, Config, CpuOptions, DType, Device, TransportKind, adapter,
};
use allfuse_reference::Format::Bf16;

use super::log::Log;
use crate::deployment::{config, exercise, together};
use crate::rig::{Demands, Group, Machine};

/// Two ranks, of which the first has the defect.
fn devices(defect: Defect) -> [Device; 2] {
    [CpuOptions::new().defect(defect), CpuOptions::new()].map(Device::cpu)
}

fn refusal(config: &Config, defect: Defect) -> String {
    let config = &config.clone().transport(TransportKind::Peer);
    Communicator::connect_all(config, &devices(defect)).unwrap_err().to_string()
}

#[test]
fn a_rank_that_can_write_to_its_peers_but_not_read_is_refused() {
    for (dtype, path) in [(DType::Bf16, "one-stage posted pull"), (DType::F32, "one-stage pull")] {
        for broadcast in [Broadcast::Multicast, Broadcast::Unicast] {
            let config = Config::new(dtype).broadcast(broadcast);
            let error = refusal(&config, Defect::LosesPeerReads { from: 0 });
            let cause = format!(
                "{broadcast} over in-process handles: rank 0 failed while running the self-test: \
                 a {path} all-reduce gave wrong sums"
            );
            assert!(error.contains(&cause), "{error}");
        }
    }
}

#[test]
fn a_self_test_that_never_ends_is_an_error_and_host_memory_avoids_it() {
    let config = config().setup_timeout(Duration::from_secs(6));
    let error =
        Communicator::connect_all(&config, &devices(Defect::WedgesOnPeerAccess)).unwrap_err();
    assert!(error.to_string().contains("self-test"), "{error}");
    let config = config.transport(TransportKind::Host);
    exercise(&Group::connect(&devices(Defect::WedgesOnPeerAccess), &config), 0);
}

#[test]
fn registered_memory_of_any_size_is_tested_too() {
    let healthy = Machine::cpu(true).demanding(Demands::PEER_ACCESS).connect(2, config());
    let beyond_the_workspace = healthy.communicator().workspace_bytes();
    let defect = Defect::LosesPeerReads { from: beyond_the_workspace - (64 << 10) };
    exercise(&Group::connect(&devices(defect), &config().transport(TransportKind::Peer)), 0);
    for bytes in [1, 1 << 20] {
        let error = refusal(&config().registered_bytes(bytes), defect);
        assert!(error.contains("from registered memory gave wrong sums"), "{error}");
        Machine::cpu(true)
            .demanding(Demands::PEER_ACCESS)
            .connect(3, config().registered_bytes(bytes));
    }
}

#[test]
fn a_failed_occupancy_query_rules_out_only_its_plans() {
    let cluster_sizes = |group: &Group| {
        let plans = group.plans(&group.job(Bf16, 2, 1024, 0));
        std::collections::BTreeSet::from_iter(plans.iter().map(|plan| plan.cluster_size()))
    };
    let mut expected =
        cluster_sizes(&Machine::cpu(true).demanding(Demands::PEER_ACCESS).connect(2, config()));
    assert!(expected.remove(&2) && !expected.is_empty());
    let defect = Defect::FailsOccupancyQuery { cluster_size: 2 };
    let group = Group::connect(&devices(defect), &config());
    assert_eq!(cluster_sizes(&group), expected);
    exercise(&group, 0);
}

#[test]
fn an_adapters_rank_that_cannot_open_its_device_fails_them_all() {
    let connect = |bootstrap: Threads| {
        let is_unlucky = bootstrap.rank() == 1;
        let open = move || match is_unlucky {
            true => Err("it is on fire".into()),
            false => Ok(Device::cpu(CpuOptions::new()).stream()?),
        };
        adapter::Rank::connect(&config(), bootstrap, open).unwrap_err().to_string()
    };
    let errors = together(Threads::group(3).into_iter(), |bootstrap, _| connect(bootstrap));
    assert_eq!(errors, ["rank 1 failed while opening its device: no usable GPU: it is on fire"; 3]);
}

#[test]
fn every_rank_logs_why_it_did_not_connect_through_the_stacks_bootstrap() {
    let log = Log::start();
    together(Threads::group(2).into_iter(), |mut stacks, _| {
        let is_unlucky = stacks.rank() == 1;
        let open = || match is_unlucky {
            true => Err("it is under water".into()),
            false => Ok(Device::cpu(CpuOptions::new()).stream()?),
        };
        adapter::Rank::connect_through(&config(), &mut stacks, open).unwrap_err();
    });
    for rank in ["rank=0", "rank=1"] {
        assert_eq!(log.count(&["WARN", rank, "not connected", "it is under water"]), 1);
    }
}

#[test]
fn an_adapters_rank_resets_without_the_stacks_bootstrap_unless_the_ranks_span_hosts() {
    for spans_hosts in [false, true] {
        let connect_and_reset = |mut own: Threads| {
            let rank = own.rank();
            // An id has its host's boot id 24 bytes after its start.
            let mut stacks = from_fn(rank, 2, |mine, timeout| {
                let mut all = own.all_gather(mine, timeout)?;
                let id = all.windows(8).position(|bytes| bytes == b"allfuse1");
                id.filter(|_| spans_hosts && rank == 1).inspect(|start| all[start + 24] ^= 1);
                Ok(all)
            });
            let open = || Ok(Device::cpu(CpuOptions::new()).stream()?);
            let mut connected =
                adapter::Rank::connect_through(&config(), &mut stacks, open).unwrap();
            let alone = connected.together(Communicator::reset).map_err(|error| error.to_string());
            connected.together(|communicator, _| communicator.reset(&mut stacks)).unwrap();
            alone
        };
        for outcome in together(Threads::group(2).into_iter(), |own, _| connect_and_reset(own)) {
            assert_eq!(outcome.is_err(), spans_hosts, "{outcome:?}");
            assert!(outcome.err().is_none_or(|error| error.contains("no host in common")));
        }
    }
}

#[test]
fn a_held_stream_keeps_its_owner_until_its_last_clone_goes() {
    let device = Device::cpu(CpuOptions::new());
    let owner = Arc::new(device.stream().unwrap());
    let is_kept = Arc::downgrade(&owner);
    // SAFETY: the owner is the stream.
    let buffer =
        unsafe { device.hold_stream(owner.raw(), owner) }.unwrap().upload(&[7_u8]).unwrap();
    assert_eq!((is_kept.strong_count(), buffer.read().unwrap()), (1, vec![7]));
    drop(buffer);
    assert_eq!(is_kept.strong_count(), 0);
}
