//! Each collective's results, from one thread that drives all ranks.

use std::ffi::c_void;
use std::ptr::null_mut;

use allfuse::{bf16, f16};

use crate::support::*;

const RANKS: usize = 3;
const UNTOUCHED: u8 = 0xA5;

/// Bytes at a chosen distance from a 16-byte boundary, between bytes that nothing may write.
struct Buffer {
    words: Vec<u128>,
    range: std::ops::Range<usize>,
}

impl Buffer {
    fn new(bytes: &[u8], misalignment: usize) -> Self {
        let words = vec![u128::from_ne_bytes([UNTOUCHED; 16]); bytes.len() / 16 + 4];
        let mut buffer = Self { words, range: 16 + misalignment..16 + misalignment + bytes.len() };
        bytemuck::cast_slice_mut(&mut buffer.words)[buffer.range.clone()].copy_from_slice(bytes);
        buffer
    }

    fn at(&mut self, offset: usize) -> *mut c_void {
        at(&mut self.words).wrapping_byte_add(self.range.start + offset)
    }

    fn read(&self) -> Vec<u8> {
        let mut all: Vec<u8> = bytemuck::pod_collect_to_vec(&self.words);
        let bytes = all.drain(self.range.clone()).collect();
        assert!(all.iter().all(|&byte| byte == UNTOUCHED));
        bytes
    }
}

/// Has each rank make `call` in one group, and returns their outputs of `output_bytes`.
///
/// In place, the shorter buffer is the rank's part of the longer. Ranks differ in their alignment,
/// in steps of `step`.
fn run(
    comms: &[Comm],
    inputs: &[Vec<u8>],
    (output_bytes, step, is_in_place): (usize, usize, bool),
    call: impl Fn(*mut c_void, *mut c_void, ncclComm_t) -> ncclResult_t,
) -> Vec<Vec<u8>> {
    let input_bytes = inputs[0].len();
    let start = |rank, mine, other| if is_in_place && mine < other { rank * mine } else { 0 };
    let buffers = inputs.iter().enumerate().map(|(rank, input)| {
        let mut output = vec![UNTOUCHED; output_bytes];
        if is_in_place {
            output.resize(output_bytes.max(input_bytes), UNTOUCHED);
            output[start(rank, input_bytes, output_bytes)..][..input_bytes].copy_from_slice(input);
        }
        (Buffer::new(input, rank % 2 * step), Buffer::new(&output, rank / 2 * step))
    });
    let mut buffers: Vec<_> = buffers.collect();
    ok(group(|| {
        for (rank, (input, output)) in buffers.iter_mut().enumerate() {
            let input = if is_in_place { &mut *output } else { input };
            let from = input.at(start(rank, input_bytes, output_bytes));
            ok(call(from, output.at(start(rank, output_bytes, input_bytes)), comms[rank].raw()));
        }
    }));
    let outputs = buffers.iter().enumerate().map(|(rank, (input, output))| {
        assert!(input.read() == inputs[rank]);
        output.read()[start(rank, output_bytes, input_bytes)..][..output_bytes].to_vec()
    });
    outputs.collect()
}

fn encode(datatype: ncclDataType_t, values: impl Iterator<Item = f32>) -> Vec<u8> {
    match datatype {
        ncclFloat16 => values.flat_map(|value| f16::from_f32(value).to_ne_bytes()).collect(),
        ncclBfloat16 => values.flat_map(|value| bf16::from_f32(value).to_ne_bytes()).collect(),
        _ => values.flat_map(f32::to_ne_bytes).collect(),
    }
}

/// Each rank's input, and what the operation makes of them.
fn problem(datatype: ncclDataType_t, op: ncclRedOp_t, count: usize) -> (Vec<Vec<u8>>, Vec<u8>) {
    let value = |rank: usize, index: usize| ((index * 7 + rank * 29) % 61) as f32 - 30.0;
    let reduced = (0..count).map(|index| {
        let values = (0..RANKS).map(|rank| value(rank, index));
        match op {
            ncclMax => values.fold(f32::MIN, f32::max),
            ncclMin => values.fold(f32::MAX, f32::min),
            ncclAvg => values.sum::<f32>() / RANKS as f32,
            _ => values.sum(),
        }
    });
    let input = |rank| encode(datatype, (0..count).map(|index| value(rank, index)));
    ((0..RANKS).map(input).collect(), encode(datatype, reduced))
}

/// Some counts are a whole number of packs, and some are not.
const REDUCTIONS: [(ncclDataType_t, usize, ncclRedOp_t, usize); 7] = [
    (ncclFloat16, 2, ncclSum, 24),
    (ncclBfloat16, 2, ncclSum, 72),
    (ncclFloat32, 4, ncclSum, 12),
    (ncclFloat32, 4, ncclSum, 1),
    (ncclBfloat16, 2, ncclAvg, 16),
    (ncclFloat16, 2, ncclMax, 37),
    (ncclFloat32, 4, ncclMin, 5),
];

#[test]
fn reductions_take_any_count_and_alignment() {
    in_a_client(&[], || {
        let comms = Comm::all(RANKS);
        for is_in_place in [false, true] {
            for (datatype, size, op, count) in REDUCTIONS {
                let layout = (count * size, size, is_in_place);
                let (inputs, reduced) = problem(datatype, op, count);
                let outputs = run(&comms, &inputs, layout, |from, to, comm| unsafe {
                    ncclAllReduce(from, to, count, datatype, op, comm, STREAM)
                });
                assert_eq!(outputs, [&reduced[..]; RANKS], "{datatype:?} {op:?}");

                let outputs = run(&comms, &inputs, layout, |from, to, comm| unsafe {
                    let to = if comm == comms[0].raw() { null_mut() } else { to };
                    ncclReduce(from, to, count, datatype, op, 2, comm, STREAM)
                });
                let untouched = vec![UNTOUCHED; reduced.len()];
                assert_eq!(&outputs[1], if is_in_place { &inputs[1] } else { &untouched });
                assert_eq!(outputs[2], reduced, "{datatype:?} {op:?}");

                let (inputs, reduced) = problem(datatype, op, RANKS * count);
                let outputs = run(&comms, &inputs, layout, |from, to, comm| unsafe {
                    ncclReduceScatter(from, to, count, datatype, op, comm, STREAM)
                });
                assert_eq!(outputs.concat(), reduced, "{datatype:?} {op:?}");
            }
        }
    });
}

#[test]
#[ignore = "slow on the emulator"]
fn a_long_sum_takes_any_alignment() {
    in_a_client(&[], || {
        let count = (16 << 20) / 4 + 8;
        let (inputs, reduced) = problem(ncclFloat32, ncclSum, count);
        let outputs =
            run(&Comm::all(RANKS), &inputs, (count * 4, 4, false), |from, to, comm| unsafe {
                ncclAllReduce(from, to, count, ncclFloat32, ncclSum, comm, STREAM)
            });
        assert!(outputs == [&reduced[..]; RANKS]);
    });
}

#[test]
fn moves_take_any_type() {
    in_a_client(&[], || {
        let comms = Comm::all(RANKS);
        let types: [(&[_], usize); 4] = [
            (&[ncclInt8, ncclUint8, ncclFloat8e4m3, ncclFloat8e5m2], 1),
            (&[ncclFloat16, ncclBfloat16], 2),
            (&[ncclInt32, ncclUint32, ncclFloat32], 4),
            (&[ncclInt64, ncclUint64, ncclFloat64], 8),
        ];
        let types = types
            .into_iter()
            .flat_map(|(types, size)| types.iter().map(move |&datatype| (datatype, size)));
        for (index, (datatype, size)) in types.enumerate() {
            let (count, is_in_place) = (5 + index, index % 2 == 1);
            // Rank 0's words are all ones, which the kernels also use as a mark.
            let input = |rank: usize| (0..count * size).map(|at| !((rank * at) as u8)).collect();
            let inputs: Vec<Vec<u8>> = (0..RANKS).map(input).collect();

            let layout = (RANKS * count * size, size, is_in_place);
            let outputs = run(&comms, &inputs, layout, |from, to, comm| unsafe {
                ncclAllGather(from, to, count, datatype, comm, STREAM)
            });
            assert_eq!(outputs, [&inputs.concat()[..]; RANKS], "{datatype:?}");

            let (root, layout) = (index % RANKS, (count * size, size, is_in_place));
            let outputs = run(&comms, &inputs, layout, |from, to, comm| unsafe {
                let from = if comm == comms[root].raw() { from } else { null_mut() };
                match is_in_place {
                    true => ncclBcast(to, count, datatype, root as i32, comm, STREAM),
                    false => ncclBroadcast(from, to, count, datatype, root as i32, comm, STREAM),
                }
            });
            assert_eq!(outputs, [&inputs[root][..]; RANKS], "{datatype:?}");
        }
    });
}

#[test]
fn a_zero_count_needs_no_buffer_and_no_peer() {
    in_a_client(&[], || unsafe {
        let (comm, null) = (Comm::all(2)[1].raw(), null_mut());
        ok(ncclAllReduce(null, null, 0, ncclFloat16, ncclSum, comm, STREAM));
        ok(ncclReduce(null, null, 0, ncclFloat32, ncclMax, 1, comm, STREAM));
        ok(ncclReduceScatter(null, null, 0, ncclBfloat16, ncclAvg, comm, STREAM));
        ok(ncclAllGather(null, null, 0, ncclInt64, comm, STREAM));
        ok(ncclBroadcast(null, null, 0, ncclUint8, 1, comm, STREAM));
    });
}

#[test]
fn calls_wait_for_the_outermost_group_and_run_in_order() {
    in_a_client(&[], || {
        let (comms, mut values) = (Comm::all(2), [[1.0; 4], [2.0; 4]]);
        ok(group(|| {
            for (comm, values) in comms.iter().zip(&mut values) {
                ok(group(|| {
                    [4, 3, 1].into_iter().for_each(|count| ok(comm.sum(&mut values[..count])))
                }));
            }
            assert_eq!(values, [[1.0; 4], [2.0; 4]]);
        }));
        assert_eq!(values, [[12.0, 6.0, 6.0, 3.0]; 2]);
        fails(unsafe { ncclGroupEnd() }, ncclInvalidUsage, "no group is open");
    });
}
