//! Bad calls are refused by name before anything is launched, and the communicator carries on.

use std::time::Duration;

use allfuse::{Call, Communicator, Config, DType, Error, RmsNorm, Shape};
use allfuse_reference::Format::Bf16;

use crate::rig::{Group, Job, Machine, Role, Staged};

everywhere!(bad_configurations_are_refused);
on_both_back_ends!(
    bad_shapes_are_refused,
    bad_addresses_are_refused,
    bad_numbers_are_refused,
    a_plan_for_narrower_rows_is_refused,
    what_was_not_configured_is_refused
);

const SHAPE: Shape = Shape::new(4, 64, DType::Bf16);

/// One rank's good tensors of [`SHAPE`], for a test to spoil.
#[derive(Clone, Copy)]
struct Tensors {
    input: u64,
    residual: u64,
    weight: u64,
    total: u64,
    normed: u64,
}

impl Tensors {
    fn norm(self) -> RmsNorm {
        RmsNorm::new(self.weight, self.normed).residual_in(self.residual).residual_out(self.total)
    }

    fn fused(self) -> Call {
        Call::fused(SHAPE, self.input, self.norm())
    }
}

/// Has the last rank alone try a bad call, eagerly and within a capture. If that launched anything,
/// or did not count as one skipped call, the good one that follows would fail.
fn refusal(group: &Group, bad: impl Fn(Tensors) -> Call) -> Error {
    let staged = Staged::new(group, &group.job(Bf16, SHAPE.tokens, SHAPE.hidden, 0));
    let rank = group.ranks.last().unwrap();
    let roles = [Role::Input, Role::Residual, Role::Weight, Role::Total, Role::Normed];
    let [input, residual, weight, total, normed] = roles.map(|r| staged.address(rank.index, r));
    let call = bad(Tensors { input, residual, weight, total, normed });

    let error = rank.launch(&call).expect_err("a bad call was launched");
    let captured = rank.stream.capture(|| rank.launch(&call)).expect_err("a bad call was captured");
    assert_eq!(captured.to_string(), error.to_string());
    (0..2).for_each(|_| group.skip_beside(rank.index));
    group.on_each(|rank| staged.launch(rank));
    group.finish();
    staged.verify();
    error
}

fn assert_unsupported(group: &Group, shape: Shape, words: &str) {
    assert!(group.ranks.iter().all(|rank| !rank.communicator.supports(shape)), "{shape}");
    let fused = refusal(group, |good| Call::fused(shape, good.input, good.norm()));
    let plain = refusal(group, |good| Call::all_reduce(shape, good.input, good.total));
    for error in [fused, plain] {
        assert!(matches!(error, Error::UnsupportedShape { shape: s, .. } if s == shape), "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
}

fn bad_shapes_are_refused(machine: &Machine) {
    machine.with_group(2, |group| {
        for (tokens, hidden, dtype, words) in [
            (4, 7, DType::Bf16, "16"),
            (4, 4097, DType::F16, "16"),
            (4, 6, DType::F32, "16"),
            (0, 7, DType::Bf16, "16"),
            (4, 0, DType::Bf16, "0"),
            (4, Shape::MAX_HIDDEN + 8, DType::Bf16, "65536"),
            (4, usize::MAX - 7, DType::Bf16, "65536"),
            (Shape::MAX_TOKENS + 1, 64, DType::Bf16, "tokens"),
            (usize::MAX, 64, DType::F32, "tokens"),
        ] {
            assert_unsupported(group, Shape::new(tokens, hidden, dtype), words);
        }
    });
}

fn bad_addresses_are_refused(machine: &Machine) {
    type Field = fn(&mut Tensors) -> &mut u64;
    let fields: [(&str, Field); 5] = [
        ("input", |t| &mut t.input),
        ("residual_in", |t| &mut t.residual),
        ("weight", |t| &mut t.weight),
        ("residual_out", |t| &mut t.total),
        ("normed", |t| &mut t.normed),
    ];
    machine.with_group(2, |group| {
        let spoil = |field: Field, address: &dyn Fn(Tensors) -> u64| {
            refusal(group, |mut tensors| {
                *field(&mut tensors) = address(tensors);
                tensors.fused()
            })
        };
        for (name, field) in fields {
            let error = spoil(field, &|_| 0);
            assert!(
                matches!(error, Error::NullAddress { tensor, .. } if tensor == name),
                "{error}"
            );
            for offset in [2, 8] {
                let error = spoil(field, &|mut good| *field(&mut good) + offset);
                let named = matches!(error, Error::Misaligned { tensor, .. } if tensor == name);
                assert!(named, "{error}");
            }
        }
        let [.., (_, total), (_, normed)] = fields;
        for (error, names) in [
            (spoil(normed, &|good| good.input + 16), ["input", "normed"]),
            (spoil(total, &|good| good.residual - 16), ["residual_in", "residual_out"]),
            (spoil(normed, &|good| good.weight), ["weight", "normed"]),
            (spoil(normed, &|good| good.total), ["residual_out", "normed"]),
            (refusal(group, |t| Call::all_reduce(SHAPE, t.input, t.input + 496)), ["input", "sum"]),
        ] {
            let named =
                matches!(error, Error::Overlap { first, second, .. } if [first, second] == names);
            assert!(named, "{error}");
        }
    });
}

fn bad_numbers_are_refused(machine: &Machine) {
    type Setter = fn(RmsNorm, f32) -> RmsNorm;
    let numbers: [(&str, Setter, &[f32]); 2] = [
        ("eps", RmsNorm::eps, &[-1e-5, f32::NAN, f32::INFINITY]),
        ("weight_bias", RmsNorm::weight_bias, &[f32::NAN, f32::NEG_INFINITY]),
    ];
    machine.with_group(2, |group| {
        for (number, set, values) in numbers {
            for &value in values {
                let error = refusal(group, |t| Call::fused(SHAPE, t.input, set(t.norm(), value)));
                let named = matches!(error, Error::InvalidNumber { name, .. } if name == number);
                assert!(named, "{error}");
            }
        }
    });
}

fn a_plan_for_narrower_rows_is_refused(machine: &Machine) {
    machine.with_group(2, |group| {
        let plans = group.plans(&group.job(Bf16, 1, 8, 0));
        let plan = plans.into_iter().min_by_key(|plan| plan.threads_per_block());
        let wide = Job { plan, ..group.job(Bf16, 1, Shape::MAX_HIDDEN, 0) };
        let wide = Staged::new(group, &wide);
        let error = refusal(group, |_| wide.call(1));
        assert!(matches!(error, Error::UnsupportedPlan { .. }), "{error}");
    });
}

fn what_was_not_configured_is_refused(machine: &Machine) {
    let group = machine.connect(2, Config::new(DType::Bf16).max_hidden(1024));
    assert_unsupported(&group, Shape::new(4, 1032, DType::Bf16), "1024");
    assert_unsupported(&group, Shape::new(4, 64, DType::F16), "f16");
    group.run(&group.job(Bf16, 4, 1024, 0));
}

fn bad_configurations_are_refused(machine: &Machine) {
    let (good, one) = (Config::new(DType::Bf16), machine.devices(1));
    let too_many = vec![one[0].clone(); Config::MAX_WORLD_SIZE + 1];
    for (config, devices, words) in [
        (good.clone(), &[][..], "world size is 0"),
        (good.clone(), &too_many, "world size is 73"),
        (good.clone().max_hidden(0), &one, "max_hidden"),
        (good.clone().max_hidden(536_870_224), &one, "max_hidden"),
        (good.clone().max_hidden(usize::MAX), &one, "max_hidden"),
        (good.timeout(Duration::ZERO), &one, "timeout"),
    ] {
        let Err(error) = Communicator::connect_all(&config, devices) else {
            panic!("{config:?} was accepted for {} ranks", devices.len());
        };
        assert!(matches!(error, Error::InvalidConfig { .. }), "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
}
