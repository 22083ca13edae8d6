//! The adapter on CPU tensors, which run on the emulator.

use std::thread;
use std::time::Duration;

use allfuse::bootstrap::Threads;
use allfuse::typed::{AllReduce, Group, Movement, Quantized, Reduction, Transfer};
use allfuse::{Config, DType as Element, Error, Pattern, Quantization, Shape};
use allfuse_candle::{Comm, Id, Norm, Output};
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Result, Storage, Tensor};

const CPUS: [Device; 2] = [Device::Cpu, Device::Cpu];

fn on_two_ranks(test: fn(usize, &Comm) -> Result<()>) {
    on_each(Comm::from_devices(&CPUS).unwrap(), |rank, comm| test(rank, comm));
}

fn on_each(comms: Vec<Comm>, test: impl Fn(usize, &mut Comm) -> Result<()> + Copy + Send) {
    thread::scope(|scope| {
        for mut comm in comms {
            scope.spawn(move || test(comm.rank(), &mut comm).unwrap());
        }
    });
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

fn full(value: f32, dims: &[usize]) -> Tensor {
    Tensor::full(value, dims, &Device::Cpu).unwrap()
}

#[test]
fn views_of_every_element_type_are_summed() {
    on_two_ranks(|_, comm| {
        for dtype in [DType::F16, DType::BF16, DType::F32] {
            let whole = Tensor::arange(0_u8, 128, &Device::Cpu)?.to_dtype(dtype)?;
            let whole = whole.reshape((2, 8, 8))?;
            let unaligned = whole.flatten_all()?.narrow(0, 1, 13)?;
            let (scalar, empty) = (unaligned.get(2)?, whole.narrow(0, 0, 0)?);
            for view in [whole.get(1)?, whole.t()?, unaligned, scalar, empty] {
                let sum = comm.all_reduce(0, &view)?;
                assert_eq!(sum.dims(), view.dims());
                assert_eq!(values(&sum), values(&(view * 2.0)?));
            }
        }
        Ok(())
    });
}

#[test]
fn messages_arrive_and_a_refused_one_leaves_the_collectives_in_step() {
    on_two_ranks(|rank, comm| {
        let own =
            Tensor::new(&[[1_i64, 2], [3, 4]], &Device::Cpu)?.affine(1.0, 10.0 * rank as f64)?;
        let expected = [[[1, 2], [11, 12]], [[3, 4], [13, 14]]][rank];
        assert_eq!(comm.all_to_all(&own)?.to_vec2::<i64>()?, expected);
        if rank == 0 {
            comm.send(1, &own.t()?)?;
            comm.send(2, &own).unwrap_err();
            comm.lend(|it| {
                Ok(Transfer::new(comm, it.stream()).send::<i64>(2, it.read(&own)?).launch()?)
            })
            .unwrap_err();
        } else {
            assert_eq!(comm.receive(0, (2, 2), DType::I64)?.to_vec2::<i64>()?, [[1, 3], [2, 4]]);
        }
        let (mut first, mut second) =
            (Output::<i64>::copy_of(&own)?, Output::<i64>::copy_of(&own)?);
        comm.lend(|lender| {
            let sums =
                [lender.write(&mut first), lender.write(&mut second)].map(Reduction::all_in_place);
            Ok(sums.into_iter().fold(Group::new(comm, lender.stream()), Group::call).launch()?)
        })?;
        assert_eq!(values(&second.into_tensor()), [12.0, 14.0, 16.0, 18.0]);
        Ok(())
    });
}

#[test]
fn the_common_forms_need_no_pattern() {
    on_two_ranks(|_, comm| {
        for dtype in [DType::F16, DType::BF16, DType::F32] {
            let of = |value, dims: &[usize]| full(value, dims).to_dtype(dtype).unwrap();
            let (x, residual, weight, row) =
                (of(1.0, &[1, 2, 8]), of(1.0, &[1, 2, 8]), of(3.0, &[8]), of(5.0, &[8]));
            assert!(
                comm.supports(&x)
                    && !comm.supports(&of(1.0, &[2, 3]))
                    && !comm.supports(&x.to_dtype(DType::F64)?)
            );
            let rms = || Norm::rms(&weight, 0.0);
            for (norm, total, normed) in [
                (rms().bias(None), 3.0, 3.0),
                (rms().bias(Some(&row)), 8.0, 3.0),
                (rms().pre_norm(&row).weight_bias(1.0), 7.0, 4.0),
                (rms().multiplier(0.5), 2.0, 3.0),
            ] {
                let outputs =
                    comm.add_norm(&x, &residual, norm)?.map(|it| it.to_dtype(DType::BF16).unwrap());
                assert_eq!(outputs.each_ref().map(values), [[total; 16], [normed; 16]]);
            }
            let error = comm.add_norm(&x, &residual, Norm::layer(&weight, None, 0.0)).unwrap_err();
            assert!(error.to_string().contains("Config::pattern"), "{error}");
        }
        Ok(())
    });
}

#[test]
fn a_batch_of_unequal_shards_has_one_argmax() {
    on_two_ranks(|rank, comm| {
        let whole = [[[1_u8, 9, 2, 3, 4]], [[1, 2, 3, 4, 8]], [[0, 0, 7, 7, 0]]];
        let (first, columns) = [(0, 3), (3, 2)][rank];
        for dtype in [DType::F16, DType::BF16, DType::F32] {
            let mine =
                Tensor::new(&whole, &Device::Cpu)?.to_dtype(dtype)?.narrow(2, first, columns)?;
            let [indices, values] = comm.argmax(0, &mine, first)?;
            assert_eq!(indices.to_vec2::<u32>()?, [[1], [4], [2]]);
            assert_eq!(values.to_dtype(DType::U8)?.to_vec2::<u8>()?, [[9], [8], [7]]);
        }
        Ok(())
    });
}

#[test]
fn mismatched_tensors_are_refused() {
    on_two_ranks(|_, comm| {
        let ones = |dims: &[usize], dtype| Tensor::ones(dims, dtype, &Device::Cpu);
        let (rows, weight) = (ones(&[2, 8], DType::F32)?, ones(&[8], DType::F32)?);
        for (residual, weight, cause) in [
            (&ones(&[1, 8], DType::F32)?, &weight, "shapes differ"),
            (&rows, &ones(&[4], DType::F32)?, "shapes differ"),
            (&rows, &ones(&[8], DType::BF16)?, "dtype"),
        ] {
            let message =
                comm.add_rms_norm(0, &rows, residual, weight, 0.0).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
        let message =
            comm.all_reduce(0, &Tensor::new(&[1_i16; 8], &Device::Cpu)?).unwrap_err().to_string();
        assert!(message.contains("dtype I16"), "{message}");
        let integers = Tensor::new(&[-1_i64, 1 << 40], &Device::Cpu)?;
        assert_eq!(comm.all_reduce(0, &integers)?.to_vec1::<i64>()?, [-2, 1 << 41]);
        let short = Storage::Cpu(CpuStorage::F32(vec![0.0; 7]));
        let overlong = Tensor::from_storage(short, 8, BackpropOp::none(), false);
        for error in [comm.all_reduce(0, &overlong).err(), Output::<f32>::copy_of(&overlong).err()]
        {
            assert!(error.unwrap().to_string().contains("exceeds its storage of 7"));
        }
        assert!(Output::<f32>::zeros((usize::MAX, 2), &Device::Cpu).is_err());
        assert_eq!(values(&comm.all_reduce(0, &weight)?), [2.0; 8]);
        Ok(())
    });
}

#[test]
fn parts_of_any_type_are_joined_along_their_rows() {
    on_two_ranks(|rank, comm| {
        for dtype in [DType::U8, DType::I64, DType::BF16] {
            let whole =
                Tensor::arange(0_u8, 12, &Device::Cpu)?.to_dtype(dtype)?.reshape((2, 1, 6))?;
            let gathered = comm.all_gather(0, &whole.narrow(2, 3 * rank, 3)?)?;
            assert_eq!((gathered.dims(), values(&gathered)), (whole.dims(), values(&whole)));
        }
        Ok(())
    });
}

#[test]
fn no_call_changes_a_tensor() {
    on_two_ranks(|rank, comm| {
        let x = full(3.0, &[2, 8]).contiguous()?;
        let [total, normed] = comm.add_rms_norm(0, &x, &x, &full(0.5, &[8]), 0.0)?;
        assert_eq!([&x, &total, &normed].map(values), [[3.0; 16], [9.0; 16], [0.5; 16]]);

        let mine = Tensor::new(&[[9_u32; 3], [rank as u32; 3]], &Device::Cpu)?.get(1)?;
        let mut copy = Output::<u32>::copy_of(&mine)?;
        comm.lend(|lender| {
            let call = Movement::broadcast_in_place(lender.write(&mut copy), 1);
            Ok(call.launch(comm, lender.stream())?)
        })?;
        assert_eq!([&mine, &copy.into_tensor()].map(values), [[rank as f32; 3], [1.0; 3]]);
        Ok(())
    });
}

#[test]
fn a_fusion_that_the_adapter_does_not_name_is_lent_to() {
    let pattern = Pattern::quantized(Quantization::Fp8PerToken).bias();
    let config = Config::new(Element::F32).pattern(Element::F32, pattern);
    on_each(Comm::connect_all(&config, &CPUS).unwrap(), |_, comm| {
        let (x, bias, weight) = (full(1.0, &[2, 16]), full(-4.0, &[16]), full(896.0, &[16]));
        let mut fp8 = Output::zeros((2, 16), &Device::Cpu)?;
        let mut scales = Output::zeros(2, &Device::Cpu)?;
        comm.lend(|lender| {
            let output =
                Quantized::fp8_per_token(lender.write(&mut fp8), lender.write(&mut scales));
            let (x, weight) = (lender.read::<f32>(&x)?, lender.read(&weight)?);
            let call = AllReduce::rms_norm_quantized(x, weight, output).bias(lender.read(&bias)?);
            Ok(call.eps(0.0).launch(comm, lender.stream())?)
        })?;
        // Each element is -896: twice the least FP8 number, whose bits are 0xFE.
        assert_eq!(values(&fp8.into_tensor()), [f32::from(0xFE_u8); 32]);
        assert_eq!(values(&scales.into_tensor()), [2.0; 2]);
        Ok(())
    });
}

#[test]
fn a_loan_is_refused_on_another_stream() {
    let comm = Comm::connect_all(&Config::new(Element::F32), &[Device::Cpu]).unwrap().remove(0);
    let (other, mut x) =
        (comm.device().stream().unwrap(), Output::<f32>::zeros(8, &Device::Cpu).unwrap());
    let launched = comm
        .lend(|lender| Ok(AllReduce::sum_in_place(lender.write(&mut x), 8).launch(&comm, &other)?));
    assert!(launched.unwrap_err().to_string().contains("another stream"));
}

#[test]
fn a_call_is_over_before_a_panic_can_free_its_tensors() {
    on_two_ranks(|rank, comm| {
        let mut x = Output::<f32>::copy_of(&full(1.0, &[8]))?;
        thread::sleep(Duration::from_millis(100) * rank as u32);
        let unwound = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            comm.lend(|lender| {
                Reduction::all_in_place(lender.write(&mut x)).launch(comm, lender.stream())?;
                std::panic::resume_unwind(Box::new(()))
            })
        }));
        assert!(unwound.is_err());
        assert_eq!(values(&x.into_tensor()), [2.0; 8]);
        Ok(())
    });
}

#[test]
fn ranks_meet_by_an_id_and_are_reset_after_a_fault() {
    let sent = *Id::new().unwrap().as_bytes();
    let join =
        |rank| thread::spawn(move || Comm::from_rank(&Device::Cpu, rank, 2, Id::from_bytes(sent)));
    let comms = [0, 1].map(join).map(|rank| rank.join().unwrap().unwrap());
    on_each(comms.into(), |rank, comm| {
        assert!(format!("{comm:?}").contains(&format!("rank {rank} of 2")));
        assert!(comm.supports(Shape::new(1, 8, Element::F16)));
        let x = full(1.0, &[8]);
        // The slower rank may already have been told, and then refuses to launch.
        _ = comm.all_reduce(rank as u32, &x);
        assert!(matches!(comm.status(), Err(Error::Fault(_))));
        comm.reset().unwrap();
        assert_eq!(values(&comm.all_reduce(0, &x)?), [2.0; 8]);
        Ok(())
    });
}

#[test]
fn set_up_fails_on_every_rank() {
    let connect = |(bootstrap, config): (Threads, Config)| {
        thread::spawn(move || Comm::connect(&config, &Device::Cpu, bootstrap).unwrap_err())
    };
    let configs = [Config::new(Element::F32), Config::new(Element::F32).max_sms(0)];
    let ranks: Vec<_> = Threads::group(2).into_iter().zip(configs).map(connect).collect();
    for error in ranks.into_iter().map(|rank| rank.join().unwrap().to_string()) {
        assert!(error.contains("max_sms is 0"), "{error}");
    }
}

/// A sublayer doubles its input and adds its index. The second run fails in its second band.
#[test]
fn a_prefill_in_bands_has_the_bits_of_ordinary_calls() {
    let (tokens, hidden) = (384, 3424);
    let config = Config::new(Element::F32).copy_engines().transport(allfuse::TransportKind::Host);
    on_each(Comm::connect_all(&config, &CPUS).unwrap(), move |rank, comm| {
        let start = Tensor::arange(0.0, (tokens * hidden) as f32, &Device::Cpu)?.sin()?;
        let start = [start.reshape((tokens, hidden))?, full(rank as f32, &[tokens, hidden])];
        let (weights, mut seen) = ([full(0.5, &[hidden]), full(2.0, &[hidden])], Vec::new());
        let sublayer = |step: usize, x: &Tensor| x.affine(2.0, step as f64);
        let found =
            comm.add_rms_norm_in_bands(0, start.clone(), &weights, 1e-6, |step, band, x| {
                seen.push((step, band.start));
                sublayer(step, x)
            })?;
        assert_eq!(seen, [(0, 0), (0, 256), (1, 0), (1, 256)]);

        // A row's bits depend on that row alone, so the rows around the cut stand for all.
        let some = |pair: &[Tensor; 2]| pair.each_ref().map(|it| it.narrow(0, 250, 12).unwrap());
        let whole = |step, band: std::ops::Range<usize>, x: &Tensor| {
            assert_eq!(band, 0..12);
            sublayer(step, x)
        };
        let expected = comm.add_rms_norm_in_bands(0, some(&start), &weights, 1e-6, whole)?;
        assert_eq!(some(&found).each_ref().map(values), expected.each_ref().map(values));

        let failing =
            |_, band: std::ops::Range<usize>, x: &Tensor| x.narrow(0, band.start, band.len());
        assert!(comm.add_rms_norm_in_bands(0, start, &weights, 1e-6, failing).is_err());
        assert_eq!(values(&comm.all_reduce(0, &full(1.0, &[4]))?), [2.0; 4]);
        Ok(())
    });
}
