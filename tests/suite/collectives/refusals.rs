//! What a collective cannot do is named before anything is launched.

use allfuse::DType::{Bf16, F32};
use allfuse::{
    Call, Communicator, Config, Error, Op, Quantized, RmsNorm, Shape, Strategy, Strides,
};
use allfuse_reference::collectives::share;

use super::{Case, Kind, Sketch, config, run, with_gate};
use crate::rig::Machine;

everywhere!(the_queries_agree);
on_both_back_ends!(bad_calls_are_refused_by_name, a_collective_must_be_configured);

/// Nothing is launched, so the addresses need only lie apart.
const PLACES: [u64; 4] = [1 << 40, 2 << 40, 3 << 40, 4 << 40];

fn bad_calls_are_refused_by_name(machine: &Machine) {
    let group = machine.connect(2, config(Bf16));
    let [a, b, c, d] = PLACES;
    let rows = |tokens, hidden| Shape::new(tokens, hidden, Bf16);
    let (shape, norm) = (rows(4, 64), RmsNorm::new(b, c));
    let flat = |count, input, output| Call::flat_all_reduce(count, Bf16, Op::Sum, input, output);
    let quantized = RmsNorm::quantized(b, Quantized::fp8_per_token(c, d));
    let overlap = "`input` and `output` overlap";
    let gathered_overlap = "`input` and `gathered` overlap";
    // Rank 1 makes these calls. Its share starts 256 bytes into the whole tensor.
    for (call, words) in [
        (Call::broadcast(8, 2, a, b), "the root is 2, but there are 2 ranks"),
        (Call::reduce(8, Bf16, Op::Sum, usize::MAX, a, b), "but there are 2 ranks"),
        (flat(8, a, a + 2), overlap),
        (Call::reduce(8, Bf16, Op::Sum, 1, a + 14, a), overlap),
        (Call::broadcast(8, 1, a, a + 7), overlap),
        (Call::all_gather(8, a, a), gathered_overlap),
        (Call::all_gather_columns(2, 8, a + 16, a), gathered_overlap),
        (Call::reduce_scatter(shape, Op::Sum, a, a), "`input` and `share` overlap"),
        (Call::reduce_scatter_columns(shape, Op::Sum, a, a + 256), "`input` and `share` overlap"),
        (Call::reduce_scatter_columns(rows(4, 63), Op::Sum, a, b), "equal shares of 63 columns"),
        (Call::argmax(shape, 0, a, b, c).strides(Strides::default().input(63)), "at least a row"),
        (Call::reduce_scatter_norm(shape, a, RmsNorm::new(b, a)), "`input` and `normed` overlap"),
        (Call::sharded_norm(shape, a, norm.residual_out(a)), "`input` and `residual_out` overlap"),
        (Call::sharded_norm(shape, a, norm.residual_in(c)), "`residual_in` and `normed` overlap"),
        (Call::argmax(shape, 0, a, b, a), "`input` and `values` overlap"),
        (Call::argmax(shape, 0, a, b, b + 14), "`indices` and `values` overlap"),
        (flat(8, a + 1, b), "not aligned to 2 bytes"),
        (Call::argmax(shape, 0, a, b + 2, c), "not aligned to 4 bytes"),
        (Call::split_norm(shape, a + 2, norm), "not aligned to 16 bytes"),
        (Call::broadcast(8, 1, 0, b), "`input` is null"),
        (Call::all_gather(8, a, 0), "`gathered` is null"),
        (flat(8, a, b).bias(c), "it takes no bias"),
        (Call::argmax(shape, 0, a, b, c).bias(d), "it takes no bias"),
        (Call::split_norm(shape, a, norm).bias(d), "it takes no bias"),
        (Call::split_norm(shape, a, norm.residual_in(d)), "it takes no residual"),
        (Call::split_norm(shape, a, quantized), "it takes no per-token FP8"),
        (Call::reduce_scatter_norm(shape, a, quantized), "it takes no per-token FP8"),
        (Call::sharded_norm(shape, a, quantized), "`Config::pattern`"),
        (Call::all_gather(8, a, b).strategy(Strategy::TwoShot), "all-gather has no two-shot"),
        (Call::flat_all_reduce(8, F32, Op::Sum, a, b), "not configured for f32"),
        (flat(1 << 33, a, b), "smaller than 16 GiB"),
        (flat(usize::MAX, a, b), "smaller than 16 GiB"),
        (Call::all_gather_columns(usize::MAX, usize::MAX, a, b), "smaller than 16 GiB"),
        (Call::all_gather_columns(1 << 31, 1, a, b), "part of a row padded to 16 bytes"),
        (Call::argmax(shape, u32::MAX as usize - 63, a, b, c), "the columns must lie below"),
        (Call::argmax(rows(1 << 31, 1), 0, a, b, c), "at most 2147483647 tokens"),
        (Call::split_norm(rows(4, 60), a, norm), "a multiple of 8"),
        (Call::sharded_norm(rows(4, 65_544), a, norm), "must be 1 to 65536"),
    ] {
        let message = group.ranks[1].launch(&call).expect_err(words).to_string();
        group.skip_beside(1);
        assert!(message.contains(words), "{words:?} not in: {message}");
    }
    run(&group, Sketch::new(Kind::AllGather, 1, 8));

    for (max_sms, words) in [(0, "max_sms is 0"), (1, "raise max_sms")] {
        let refusal = Communicator::connect_all(&config(F32).max_sms(max_sms), &machine.devices(1));
        let message = refusal.unwrap_err().to_string();
        assert!(message.contains(words), "{words:?} not in: {message}");
    }
}

fn a_collective_must_be_configured(machine: &Machine) {
    let group = machine.connect(1, Config::new(Bf16));
    assert!(!group.communicator().supports_flat(8, Bf16));
    for kind in Kind::all() {
        let sketch = Sketch::new(kind, 2, 8);
        let error = Case::new(&group, sketch).launch(&group.ranks[0]).unwrap_err();
        let Error::UnsupportedCall { collective, reason, .. } = &error else { panic!("{error}") };
        assert!(*collective == kind.collective() && reason.contains("`Config::collective`"));
        // A collective must work when it is the only one that is configured.
        let alone = with_gate(Config::new(Bf16), Bf16).collective(kind.collective());
        run(&machine.connect(1, alone), sketch);
    }
}

fn the_queries_agree(machine: &Machine) {
    let group = machine.connect(3, config(Bf16));
    let communicator = group.communicator();
    for hidden in [1, 7, Shape::MAX_HIDDEN + 8] {
        let shape = Shape::new(1, hidden, Bf16);
        assert!(communicator.supports_flat(hidden, Bf16) && !communicator.supports(shape));
        let refusal = communicator.plan(&Call::all_reduce(shape, PLACES[0], PLACES[1]));
        assert!(matches!(refusal, Err(Error::UnsupportedShape { .. })));
    }
    let longest = (1 << 33) - 1;
    assert!(communicator.supports_flat(longest, Bf16));
    communicator.plan(&Call::flat_all_reduce(longest, Bf16, Op::Sum, 0, 0)).unwrap();
    assert!(!communicator.supports_flat(longest + 1, Bf16) && !communicator.supports_flat(1, F32));
    for (rank, rows) in itertools::iproduct!(&group.ranks, 0..8) {
        assert_eq!(rank.communicator.share(rows), share(rows, 3, rank.index));
    }
}
