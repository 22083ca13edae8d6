//! Each `ncclDataType_t`, the product, and sums with a factor.

use cudarc::nccl::sys::ncclScalarResidence_t::*;

use crate::support::*;

/// Rank 0's element has every bit set, and rank 1's only the lowest.
#[test]
fn each_type_has_its_own_order_and_size() {
    in_a_client(&[], || unsafe {
        let comms = Comm::all(2);
        for (datatype, op, expected) in [
            (ncclInt8, ncclMin, 0xFF),
            (ncclUint8, ncclMin, 1),
            (ncclInt32, ncclMin, 0xFFFF_FFFF),
            (ncclUint32, ncclMin, 1),
            (ncclInt64, ncclMin, u64::MAX),
            (ncclUint64, ncclMin, 1),
            (ncclInt32, ncclProd, 0xFFFF_FFFF),
            (ncclFloat64, ncclMin, u64::MAX),
        ] {
            let mut values = [[u64::MAX, 0], [1, 0]];
            ok(group(|| {
                for (comm, [input, output]) in comms.iter().zip(&mut values) {
                    let [input, output] = [input, output].map(|it| std::ptr::from_mut(it).cast());
                    ok(ncclAllReduce(input, output, 1, datatype, op, comm.raw(), STREAM));
                }
            }));
            assert_eq!(values.map(|[_, output]| output), [expected; 2], "{datatype:?} {op:?}");
        }
    });
}

#[test]
fn each_rank_has_a_factor_of_its_own() {
    in_a_client(&[], || {
        let comms = Comm::all(2);
        on_threads(2, |rank| unsafe {
            let (comm, mut factor, mut values) = (comms[rank].raw(), [2.0_f32], [1.0_f32, 3.0]);
            let residence = [ncclScalarHostImmediate, ncclScalarDevice][rank];
            let op = answer(ncclSum, |op| {
                ncclRedOpCreatePreMulSum(op, at(&mut factor), ncclFloat32, residence, comm)
            });
            // Only a factor in device memory is read this late.
            factor.as_mut_ptr().write_volatile(10.0);
            let data = at(&mut values);
            let sum = |datatype| ncclAllReduce(data, data, 2, datatype, op, comm, STREAM);
            assert_eq!(sum(ncclInt32), ncclInvalidArgument);
            ok(sum(ncclFloat32));
            ok(ncclRedOpDestroy(op, comm));
            assert_eq!([sum(ncclFloat32), ncclRedOpDestroy(op, comm)], [ncclInvalidArgument; 2]);
            assert_eq!(values, [12.0, 36.0]);
        });
    });
}
