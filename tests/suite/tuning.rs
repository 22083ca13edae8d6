//! Tuning: ranks agree on it, it changes no result, and its text outlives releases.

use std::thread;
use std::time::Duration;

use allfuse::bootstrap::Threads;
use allfuse::{
    Arch, Call, Collective, Communicator, Config, CpuOptions, DType, Device, Error, Pattern,
    Quantization, Result, RmsNorm, Shape, Strategy, TransportKind, TuneOptions, Tuning,
};
use allfuse_reference::Format::Bf16;
use itertools::Itertools;

use crate::rig::{Demands, Group, Machine, Staged};

everywhere!(tuning_changes_no_result_and_spoils_no_graph, every_kind_of_stage_can_be_tuned);

/// Written for this test in the first release's format, with made-up times. It must never change.
const VERSION_1: &str = include_str!("tuning-v1.json");
const AMPLE: Duration = Duration::from_secs(600);

fn config() -> Config {
    Config::new(DType::Bf16).max_hidden(8192).registered_bytes(1 << 20)
}

/// Nothing is launched, so the addresses need only lie apart.
fn fused(tokens: usize, hidden: usize, input: u64, normed: u64) -> Call {
    Call::fused(Shape::new(tokens, hidden, DType::Bf16), input, RmsNorm::new(1 << 50, normed))
}

fn plan(communicator: &Communicator, tokens: usize, hidden: usize, strategy: Strategy) -> String {
    let call = fused(tokens, hidden, 2 << 50, 3 << 50).strategy(strategy);
    communicator.plan(&call).unwrap().to_string()
}

fn on_every_rank<T: Send>(
    group: &mut Group,
    step: impl Fn(&mut Communicator, &mut Threads) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let (step, bootstraps) = (&step, Threads::group(group.size()));
    thread::scope(|scope| {
        let ranks = group.ranks.iter_mut().zip_eq(bootstraps);
        let threads: Vec<_> = ranks
            .map(|(rank, mut own)| scope.spawn(move || step(&mut rank.communicator, &mut own)))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn tune(group: &mut Group, options: &TuneOptions) -> Tuning {
    let all = on_every_rank(group, |rank, bootstrap| rank.tune(options, bootstrap));
    let mut all: Vec<_> = all.into_iter().map(Result::unwrap).collect();
    all.dedup();
    assert_eq!(all.len(), 1, "{all:?}");
    all.remove(0)
}

fn tuning_changes_no_result_and_spoils_no_graph(machine: &Machine) {
    let mut group = machine.demanding(Demands::PEER_ACCESS).connect(machine.size(2, 4), config());
    let (hidden, most, buckets) = machine.size((512, 3, 3), (4096, 100, 8));
    let jobs = [1, most - 1, most, most + 1].map(|tokens| group.job(Bf16, tokens, hidden, 0));
    let before = jobs.each_ref().map(|job| group.run(job));
    let staged = Staged::new(&group, &jobs[2]);
    let graphs = group.capture(|rank| staged.launch(rank));

    let tuning = tune(&mut group, &TuneOptions::new(hidden, most).budget(AMPLE));
    assert_eq!(tuning.len(), buckets * 4, "fused and plain, on ordinary and registered inputs");
    assert_eq!(tuning.to_string().parse::<Tuning>().unwrap(), tuning);
    group.replay(&graphs);
    group.finish();
    assert_eq!(staged.verify(), before[2]);
    for (job, before) in jobs.into_iter().zip_eq(before) {
        assert_eq!(group.run(&job), before);
        group.run(&job.plain());
    }
}

fn every_kind_of_stage_can_be_tuned(machine: &Machine) {
    let patterns = [
        Pattern::quantized(Quantization::Fp8PerGroupPacked(128)).moe_finalize(),
        Pattern::quantized(Quantization::Nvfp4).moe_reduction().bias(),
        Pattern::quantized(Quantization::Fp8Static),
        Pattern::quantized(Quantization::Fp8PerToken),
        Pattern::quantized(Quantization::Fp8PerGroup(128)),
        Pattern::all_reduce().bias(),
    ];
    // A GPU compiles kernels for each pattern, so it gets only one.
    let patterns = &patterns[..machine.size(patterns.len(), 1)];
    let config = Config::new(DType::Bf16).max_hidden(8192);
    let config = patterns.iter().fold(config, |config, &each| config.pattern(DType::Bf16, each));
    let options = TuneOptions::new(16, 1).hidden(144).tokens([3]).budget(AMPLE);
    let options =
        patterns.iter().fold(options, |options, &each| options.pattern(DType::Bf16, each));
    assert_eq!(tune(&mut machine.connect(2, config), &options).len(), 2 * patterns.len());
}

#[test]
fn every_form_can_be_tuned_saved_and_loaded() {
    let patterns = [
        Pattern::quantized(Quantization::Mxfp8).pre_norm().multiplier().f32_residual(),
        Pattern::quantized(Quantization::Mxfp4).moe_finalize_with_valid_rows().shared_gate(),
        Pattern::quantized(Quantization::Int8PerToken).moe_reduction().shared_gate(),
        Pattern::fused().f32_weights().f32_residual().layer_norm(),
        Pattern::fused().f32_weights().round_before_weight().strides(),
    ];
    let others = [Collective::ShardedNorm, Collective::ReduceScatter, Collective::SplitNorm];
    let config = others.into_iter().fold(config(), Config::collective);
    let config = patterns.iter().fold(config, |config, &each| config.pattern(DType::Bf16, each));
    let connect =
        || Communicator::connect_all(&config, &[unicast(), unicast()].map(Device::cpu)).unwrap();
    let options = TuneOptions::new(160, 1).budget(AMPLE);
    let options = patterns.iter().fold(options, |all, &each| all.pattern(DType::Bf16, each));
    let tuning = Communicator::tune_all(&mut connect(), &options).unwrap();
    assert_eq!(tuning.len(), 5 + 3 + 5 + 2 + 1, "ordinary, registered, and in the other three");
    let text = tuning.to_string();
    assert_eq!(text.parse::<Tuning>().unwrap(), tuning);

    // No tuning would choose blocks of five warps for this.
    let five = |line| if str::contains(line, r#""warps""#) { r#""warps": 5,"# } else { line };
    let (mut ranks, shape) = (connect(), Shape::new(1, 160, DType::Bf16));
    let norm = RmsNorm::new(2 << 50, 3 << 50).f32_weights().f32_residual().layer_norm(None);
    let threads = |rank: &Communicator| {
        rank.plan(&Call::fused(shape, 1 << 50, norm)).unwrap().threads_per_block()
    };
    assert!(threads(&ranks[0]) < 160);
    let edited = text.lines().map(five).join("\n").parse().unwrap();
    Communicator::load_tuning_all(&mut ranks, &edited).unwrap();
    assert!(threads(&ranks[0]) >= 160);

    let options = TuneOptions::new(160, 1).collective(Collective::AllReduce).budget(AMPLE);
    let options = options.pattern(DType::Bf16, patterns[3]);
    let text = Communicator::tune_all(&mut ranks, &options).unwrap().to_string();
    assert!(text.contains(r#""allfuse_tuning": 2"#), "older releases lack these stages: {text}");
    let narrow = TuneOptions::new(144, 1).pattern(DType::Bf16, patterns[0]);
    let error = Communicator::tune_all(&mut ranks, &narrow).unwrap_err();
    assert!(error.to_string().contains("32 does not divide the hidden size 144"), "{error}");
}

fn emulated(world_size: usize, options: CpuOptions) -> Vec<Communicator> {
    let devices: Vec<_> = (0..world_size).map(|_| Device::cpu(options.clone())).collect();
    Communicator::connect_all(&config(), &devices).unwrap()
}

fn unicast() -> CpuOptions {
    CpuOptions::new().multicast(false)
}

#[test]
fn a_version_1_tuning_decides_the_plans_of_its_shapes_alone() {
    use Strategy::*;
    let mut ranks = emulated(2, unicast());
    let others = |rank: &Communicator| {
        [plan(rank, 5, 1024, Auto), plan(rank, 1, 512, Auto), plan(rank, 1, 1024, Pull)]
    };
    let untuned = others(&ranks[0]);
    // As an editor on Windows saves it.
    let text = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
    Communicator::load_tuning_all(&mut ranks, &text.parse().unwrap()).unwrap();

    for rank in &ranks {
        for (tokens, strategy, expected) in [
            (1, Auto, "two-shot on 1x2 blocks of 96 threads x2"),
            (1, OneShot, "one-shot on 1x4 blocks of 96 threads x1"),
            (2, Auto, "two-stage pull on 2x1 blocks of 64 threads x4"),
            (4, Auto, "two-stage pull on 4x1 blocks of 64 threads x4"),
            // Saved with two warps at one pack a thread, a kernel that is retired.
            (3, TwoShot, "two-shot on 3x2 blocks of 96 threads x2"),
        ] {
            assert_eq!(plan(rank, tokens, 1024, strategy), expected);
        }
        assert_eq!(others(rank), untuned);

        let stream = rank.device().stream().unwrap();
        // SAFETY: it is dropped before the communicator.
        let input = unsafe { rank.allocate::<u16>(&stream, 1024) }.unwrap();
        let strategy = |to| rank.plan(&fused(1, 1024, input.address(), to)).unwrap().strategy();
        assert_eq!(strategy(3 << 50), Pull);
        assert_eq!(strategy(input.address()), OneShot, "one stage cannot work in place");
    }
}

#[test]
fn a_saved_plan_without_a_kernel_gives_way_to_the_next() {
    let mut ranks = emulated(2, unicast());
    let untuned = plan(&ranks[0], 4096, 1024, Strategy::OneShot);
    // At one pack a thread there are kernels only for calls of one round.
    let saved =
        r#"[{"path": "one-shot", "packs": 1, "warps": 4, "ns": 1}, {"path": "two-stage pull""#;
    let text = VERSION_1.replace(r#""max_tokens": 4"#, r#""max_tokens": 4096"#);
    let text = text.replacen(r#"[{"path": "two-stage pull""#, saved, 1);
    Communicator::load_tuning_all(&mut ranks, &text.parse().unwrap()).unwrap();

    let planned = |tokens, strategy| plan(&ranks[0], tokens, 1024, strategy);
    assert_eq!(planned(2, Strategy::Auto), "one-shot on 2x1 blocks of 192 threads x1");
    assert!(planned(4096, Strategy::Auto).starts_with("two-stage pull"));
    assert_eq!(planned(4096, Strategy::OneShot), untuned);
}

#[test]
fn a_tuning_from_other_hardware_is_refused_by_name() {
    for (world_size, options, [from, to], words) in [
        (3, unicast(), ["", ""], "world size is 2, not 3"),
        (2, unicast().sm_count(9), ["", ""], "number of SMs a rank is 8, not 9"),
        (2, unicast(), [r#""gpu": ""#, r#""gpu": "Other "#], "GPU is Other "),
        (2, unicast(), [r#""gpus": 2"#, r#""gpus": 1"#], "number of GPUs is 1, not 2"),
        (2, unicast(), [r#""hosts": 1"#, r#""hosts": 2"#], "number of hosts is 2, not 1"),
    ] {
        let (mut ranks, tuning) = (emulated(world_size, options), VERSION_1.replacen(from, to, 1));
        let untuned = plan(&ranks[0], 1, 1024, Strategy::Auto);
        let error =
            Communicator::load_tuning_all(&mut ranks, &tuning.parse().unwrap()).unwrap_err();
        assert!(matches!(error, Error::ForeignTuning { .. }), "{error}");
        assert!(error.to_string().contains(words), "{error}");
        assert_eq!(plan(&ranks[0], 1, 1024, Strategy::Auto), untuned);
    }
}

/// Two ranks have no multicast unless they demand it, and no stored plan of theirs uses it.
#[test]
fn a_stored_tuning_of_two_ranks_loads_whether_or_not_it_names_multicast() {
    let named = VERSION_1.replacen(r#""multicast": false"#, r#""multicast": true"#, 1);
    assert_ne!(named, VERSION_1);
    for stored in [VERSION_1, &named] {
        let mut ranks = emulated(2, CpuOptions::new());
        Communicator::load_tuning_all(&mut ranks, &stored.parse().unwrap()).unwrap();
    }
    let (config, devices) = (
        config().broadcast(allfuse::Broadcast::Multicast),
        Device::for_ranks(allfuse::Backend::Cpu, 2).unwrap(),
    );
    let mut ranks = Communicator::connect_all(&config, &devices).unwrap();
    let error = Communicator::load_tuning_all(&mut ranks, &VERSION_1.parse().unwrap()).unwrap_err();
    assert!(error.to_string().contains("broadcast is unicast, not multicast"), "{error}");
}

#[test]
fn a_tuning_keeps_to_its_transport_and_its_generation() {
    let connect = |config| {
        Communicator::connect_all(&config, &[unicast(), unicast()].map(Device::cpu)).unwrap()
    };
    let tune = |ranks: &mut [_]| {
        Communicator::tune_all(ranks, &TuneOptions::new(64, 1).budget(AMPLE)).unwrap()
    };
    let mut usual = connect(config());
    assert!(tune(&mut usual).to_string().contains(r#""allfuse_tuning": 2"#));
    for (config, entries, words) in [
        (config().transport(TransportKind::Host), 2, "transport is host, not peer"),
        (config().arch(Arch::Sm86), 4, "generation is sm_86, not the GPU's own"),
    ] {
        let mut ranks = connect(config);
        let text = tune(&mut ranks).to_string();
        let tuning: Tuning = text.parse().unwrap();
        assert!(text.contains(r#""allfuse_tuning": 2"#) && tuning.len() == entries, "{text}");
        Communicator::load_tuning_all(&mut ranks, &tuning).unwrap();

        let error = Communicator::load_tuning_all(&mut usual, &tuning).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
        let error = Communicator::load_tuning_all(&mut ranks, &VERSION_1.parse().unwrap());
        assert!(matches!(error, Err(Error::ForeignTuning { .. })), "{error:?}");
    }
}

#[test]
fn every_collective_is_tuned_and_follows_its_entries() {
    let config = Collective::ALL.iter().copied().fold(config(), Config::collective);
    let devices = [unicast(), unicast()].map(Device::cpu);
    let mut ranks = Communicator::connect_all(&config, &devices).unwrap();
    let options = TuneOptions::new(512, 1).tokens([3]).vocabulary(100).budget(AMPLE);
    let options = options.cache(allfuse::Cache::Hot);
    let tuning = Communicator::tune_all(&mut ranks, &options).unwrap();
    let text = tuning.to_string();
    assert_eq!(tuning.len(), options.shape_count(&ranks[0]).unwrap());
    assert_eq!(text.parse::<Tuning>().unwrap(), tuning);
    assert!(text.contains(r#""allfuse_tuning": 2"#), "{text}");
    for collective in &Collective::ALL[1..] {
        assert!(text.contains(&format!(r#""collective": "{collective}""#)), "{text}");
    }
    for (to, words) in [("ring", "unknown collective"), ("split-norm", "has no kernel")] {
        let error = text.replace("argmax", to).parse::<Tuning>().unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }

    // No tuning would choose blocks of three warps for these.
    let three = |line| if str::contains(line, r#""warps""#) { r#""warps": 3,"# } else { line };
    let (shape, norm) = (Shape::new(3, 256, DType::Bf16), RmsNorm::new(0, 0));
    let calls = [
        Call::all_gather(1536, 0, 0),
        Call::flat_all_reduce(1528, DType::Bf16, allfuse::Op::Sum, 0, 0),
        Call::flat_all_reduce(1528, DType::Bf16, allfuse::Op::Min, 0, 0),
        Call::broadcast(3001, 1, 0, 0),
        Call::reduce_scatter(shape, allfuse::Op::Max, 0, 0),
        Call::split_norm(shape, 0, norm),
        Call::argmax(shape, 0, 0, 0, 0),
    ];
    let edited = text.lines().map(three).join("\n").parse().unwrap();
    Communicator::load_tuning_all(&mut ranks, &edited).unwrap();
    for call in calls {
        let plan = ranks[0].plan(&call).unwrap();
        // A kernel has one or two helper warps.
        assert!((128..=160).contains(&plan.threads_per_block()), "{plan}");
        assert!(!ranks[0].plans(&call).unwrap().contains(&plan), "{plan} is a usual one");
    }

    let named = options.collective(Collective::Broadcast);
    assert_eq!(Communicator::tune_all(&mut ranks, &named).unwrap().len(), 1);
    let fused = named.pattern(DType::Bf16, Pattern::fused());
    let error = Communicator::tune_all(&mut ranks, &fused).unwrap_err();
    assert!(error.to_string().contains("none of the named patterns"), "{error}");
}

#[test]
fn damaged_text_is_refused_with_its_cause() {
    for (from, to, words) in [
        (r#"tuning": 1"#, r#"tuning": 3, "new": 0"#, "format version 3"),
        (r#""hosts""#, r#""arch": "sm_70", "hosts""#, "`arch` is \"sm_70\""),
        (r#""hosts""#, r#""transport": "", "hosts""#, "`transport` is \"\""),
        ("allfuse_tuning", "other", "missing field `allfuse_tuning`"),
        (r#""warps": 1"#, r#""warps": 0"#, "entry 1 has 0 warps"),
        (r#""warps": 1"#, r#""warps": 17"#, "entry 1 has 17 warps"),
        (r#""warps": 1"#, r#""warps": -1"#, "line 5"),
        (r#""packs": 2"#, r#""packs": 4"#, "entry 1 has no kernel"),
        ("two-stage pull", "ring", "entry 2 has no kernel"),
        ("bf16", "int8", "int8"),
        (r#"["norm"]"#, r#"["nvfp4"]"#, "unknown stages"),
        (r#""max_tokens": 4"#, r#""max_tokens": 1"#, "entry 2 repeats"),
        (r#""ns""#, r#""us""#, "unknown field `us`"),
    ] {
        let error = VERSION_1.replacen(from, to, 1).parse::<Tuning>().unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    for end in 0..VERSION_1.trim_end().len() {
        let error = VERSION_1[..end].parse::<Tuning>().unwrap_err();
        assert!(matches!(error, Error::InvalidTuning { .. }), "{error}");
    }
}

#[test]
fn ranks_that_differ_are_all_told() {
    let mut group = Machine::cpu(false).connect(2, config());
    let tuned = on_every_rank(&mut group, |rank, bootstrap| {
        rank.tune(&TuneOptions::new(64, 1 + rank.rank()), bootstrap).map(drop)
    });
    let loaded = on_every_rank(&mut group, |rank, bootstrap| {
        let text = VERSION_1.replacen("2000", &rank.rank().to_string(), 1);
        rank.load_tuning(&text.parse()?, bootstrap)
    });
    for result in tuned.into_iter().chain(loaded) {
        assert!(matches!(result, Err(Error::Disagreement { rank: 1, .. })), "{result:?}");
    }
    group.run(&group.job(Bf16, 1, 64, 0));
}

#[test]
fn impossible_options_are_refused() {
    let mut ranks = emulated(2, unicast());
    let good = || TuneOptions::new(64, 1);
    for (options, words) in [
        (TuneOptions::new(64, 0), "zero"),
        (good().tokens([]), "token counts"),
        (good().budget(Duration::ZERO), "budget"),
        (good().collective(Collective::Argmax), "Config::collective"),
        (good().hidden(0), "hidden size"),
        (good().hidden(68), "multiple of 8"),
        (TuneOptions::new(64, usize::MAX), "at most"),
        (good().pattern(DType::F32, Pattern::fused()), "not configured for f32"),
        (good().pattern(DType::Bf16, Pattern::fused().bias()), "Config::pattern"),
    ] {
        let error = Communicator::tune_all(&mut ranks, &options).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    assert!(Communicator::tune_all(&mut [], &good()).is_err());
    assert!(Communicator::tune_all(&mut ranks[1..], &good()).is_err());
    ranks[1].suspend().unwrap();
    let error = Communicator::tune_all(&mut ranks, &good()).unwrap_err().to_string();
    assert!(error.contains("rank 1") && error.contains("suspended"), "{error}");
}

#[test]
fn a_spent_budget_leaves_the_longer_shapes_untuned() {
    let mut group = Machine::cpu(true).connect(3, config());
    let options = TuneOptions::new(64, 2048).budget(Duration::from_nanos(1));
    assert_eq!(tune(&mut group, &options).len(), 1);
    group.run(&group.job(Bf16, 1, 64, 0).plain());
}
