//! A process that does more than one thing: several streams, graphs and communicators, and late ranks.

mod leaving;
mod loading;
mod neighbours;
mod order;
mod own_context;
mod refused;

use allfuse::{Buffer, Call, DType, Shape};

use crate::rig::Rank;

/// One rank's part in a plain sum of f32 rows. It gives `value` for each element.
struct Sum {
    input: Buffer<f32>,
    output: Buffer<f32>,
}

impl Sum {
    const HIDDEN: usize = 256;

    fn new(rank: &Rank, tokens: usize, value: f32) -> Self {
        let upload = |value| rank.stream.upload(&vec![value; tokens * Self::HIDDEN]).unwrap();
        Self { input: upload(value), output: upload(0.0) }
    }

    fn call(&self) -> Call {
        let shape = Shape::new(self.input.len() / Self::HIDDEN, Self::HIDDEN, DType::F32);
        Call::all_reduce(shape, self.input.address(), self.output.address())
    }

    #[track_caller]
    fn assert_is(&self, expected: f32) {
        let is_wrong = |it: &f32| *it != expected && !(it.is_nan() && expected.is_nan());
        assert_eq!(self.output.read().unwrap().into_iter().find(is_wrong), None, "not {expected}");
    }
}

fn config() -> allfuse::Config {
    allfuse::Config::new(DType::F32).plain_only().max_hidden(1024)
}
