//! Send and receive, and the collectives that are made of them.

mod faults;

use allfuse::typed::Transfer;
use allfuse::{Buffer, Config, DType, Error, Messages, Result};
use allfuse_reference::Format::Bf16;
use fastrand::Rng;
use itertools::{Itertools, iproduct};

use crate::rig::{Group, Machine, Mode, POISON, Rank, Staged};

on_both_back_ends!(
    any_messages_arrive_bit_for_bit,
    a_send_that_fits_the_links_ends_without_its_receive,
    two_short_sends_end_without_their_receives,
    a_ring_longer_than_the_links_ends,
    a_pair_needs_no_other_rank_and_no_common_grouping,
    more_messages_than_one_launch_holds_end,
    typed_collectives_put_each_part_in_its_place,
);
elsewhere!(any_messages_arrive_bit_for_bit);

fn config() -> Config {
    Config::new(DType::Bf16).max_hidden(512).messages()
}

fn transfer(rank: &Rank, messages: &Messages) -> Result<()> {
    // SAFETY: tests pass buffers of this stream, whose drop waits for it, or expect a refusal.
    unsafe { rank.communicator.transfer(messages, rank.stream.raw()) }
}

/// One message, between guards and at some distance from an aligned address.
struct Parcel {
    sender: usize,
    receiver: usize,
    contents: Vec<u8>,
    skews: [usize; 2],
    buffers: [Buffer<u8>; 2],
}

impl Parcel {
    fn new(group: &Group, [sender, receiver]: [usize; 2], bytes: usize, rng: &mut Rng) -> Self {
        let mut contents = vec![0xFF; bytes];
        rng.fill(&mut contents[..bytes * 3 / 4]);
        let skews = [(); 2].map(|()| rng.choice([16, 16, 16, 17, 18, 20]).unwrap());
        let images =
            [Self::image(&contents, skews[0]), Self::image(&vec![POISON; bytes], skews[1])];
        let buffers = [0, 1]
            .map(|end| group.ranks[[sender, receiver][end]].stream.upload(&images[end]).unwrap());
        Self { sender, receiver, contents, skews, buffers }
    }

    fn image(contents: &[u8], skew: usize) -> Vec<u8> {
        [&vec![POISON; skew], contents, &[POISON; 32]].concat()
    }

    /// Adds the ends that are this rank's.
    fn add(&self, rank: &Rank, mut messages: Messages) -> Messages {
        let [from, to] = [0, 1].map(|end| self.buffers[end].address() + self.skews[end] as u64);
        if rank.index == self.sender {
            messages = messages.send(self.receiver, from, self.contents.len());
        }
        if rank.index == self.receiver {
            messages = messages.receive(self.sender, to, self.contents.len());
        }
        messages
    }

    fn verify(&self) {
        let Self { sender, receiver, contents, skews, .. } = self;
        let is_right = self.buffers[1].read().unwrap() == Self::image(contents, skews[1]);
        assert!(is_right, "{} bytes from {sender} to {receiver}, {skews:?}", contents.len());
    }
}

/// Transfers the rank's ends of the parcels together.
fn post(rank: &Rank, parcels: &[Parcel]) -> Result<()> {
    let add = |messages, parcel: &Parcel| parcel.add(rank, messages);
    transfer(rank, &parcels.iter().fold(rank.communicator.messages(), add))
}

fn any_messages_arrive_bit_for_bit(machine: &Machine) {
    let rng = &mut Rng::with_seed(0);
    for ranks in machine.size([1, 2, 5], [1, 2, 8]) {
        let group = machine.connect(ranks, config());
        let sum = Staged::new(&group, &group.job(Bf16, 2, 264, 0));
        for (mode, _) in iproduct!(Mode::ALL, 0..3) {
            let mut parcel = |_| {
                let bytes = rng.usize(..1 << rng.clone().u32(..machine.size(18, 23)));
                let bytes = if rng.bool() { bytes / 16 * 16 } else { bytes };
                Parcel::new(&group, [(); 2].map(|()| rng.usize(..ranks)), bytes, rng)
            };
            let parcels = (0..8).map(&mut parcel).collect_vec();
            group.perform(mode, 3, |rank, _| post(rank, &parcels).and_then(|()| sum.launch(rank)));
            parcels.iter().for_each(Parcel::verify);
        }
        sum.verify();
    }
}

/// Programs that send before they receive, without a group, count on it. The sizes lie on both sides of
/// each change in the size of a chunk.
fn a_send_that_fits_the_links_ends_without_its_receive(machine: &Machine) {
    let (group, rng) = (machine.connect(2, config()), &mut Rng::with_seed(0));
    for kib in [1, 32, 33, 64, 128, 129, 192, 512] {
        let parcels = [[0, 1], [1, 0]].map(|ends| Parcel::new(&group, ends, kib << 10, rng));
        group.perform(Mode::Eager, 2, |rank, step| {
            post(rank, &parcels[(rank.index + step) % 2..][..1])
        });
        parcels.iter().for_each(Parcel::verify);
    }
}

/// Each takes one of a link's two slots, whatever its chunks.
fn two_short_sends_end_without_their_receives(machine: &Machine) {
    let (group, rng) = (machine.connect(2, config()), &mut Rng::with_seed(0));
    for kib in [1, 16, 17, 32, 64, 65, 128, 192] {
        let ends = [[0, 1], [0, 1], [1, 0], [1, 0]];
        let parcels = ends.map(|ends| Parcel::new(&group, ends, kib << 10, rng));
        group.perform(Mode::Eager, 4, |rank, step| {
            post(rank, &parcels[(2 * rank.index + step) % 4..][..1])
        });
        parcels.iter().for_each(Parcel::verify);
    }
}

fn a_ring_longer_than_the_links_ends(machine: &Machine) {
    let (group, rng) = (machine.connect(3, config()), &mut Rng::with_seed(0));
    let bytes = machine.size(2_200_000, 40_000_000);
    let parcels = [0, 1, 2].map(|rank| Parcel::new(&group, [rank, (rank + 1) % 3], bytes, rng));
    group.perform(Mode::Eager, 1, |rank, _| post(rank, &parcels));
    parcels.iter().for_each(Parcel::verify);
}

/// Rank 2 waits in a sum meanwhile. The sender has its messages in a graph, and the receiver one by one.
fn a_pair_needs_no_other_rank_and_no_common_grouping(machine: &Machine) {
    let (group, rng) = (machine.connect(3, config()), &mut Rng::with_seed(0));
    let ([sender, receiver, third], sum) = (
        [0, 1, 2].map(|index| &group.ranks[index]),
        Staged::new(&group, &group.job(Bf16, 2, 264, 0)),
    );
    let parcels = [70_000, 0, 5, 600, 600].map(|bytes| Parcel::new(&group, [0, 1], bytes, rng));
    let graph = sender.stream.capture(|| post(sender, &parcels)).unwrap();
    sum.launch(third).unwrap();
    // SAFETY: the parcels outlive the replay.
    unsafe { graph.launch(&sender.stream) }.unwrap();
    parcels.chunks(1).try_for_each(|parcel| post(receiver, parcel)).unwrap();
    parcels.iter().for_each(Parcel::verify);
    [sender, receiver].into_iter().try_for_each(|rank| sum.launch(rank)).unwrap();
    group.finish();
    sum.verify();
}

/// Every rank lists all its sends first, and more of them than the links hold.
fn more_messages_than_one_launch_holds_end(machine: &Machine) {
    let (group, rng) = (machine.connect(3, config()), &mut Rng::with_seed(0));
    let all = iproduct!(0..3, 0..3, 0..30).filter(|&(sender, _, index)| index < 10 * (1 + sender));
    let parcels =
        all.map(|(from, to, index)| Parcel::new(&group, [from, to], index, rng)).collect_vec();
    group.perform(Mode::Eager, 1, |rank, _| post(rank, &parcels));
    parcels.iter().for_each(Parcel::verify);
}

fn typed_collectives_put_each_part_in_its_place(machine: &Machine) {
    let group = machine.connect(3, config());
    let tensors = |rank: &Rank| {
        let input = rank.stream.upload(&[0, 1, 2, 3, 4, 5].map(|it| 10 * rank.index as i16 + it));
        let lengths = [6, 3 * (1 + rank.index), if rank.index == 1 { 18 } else { 0 }, 2];
        (input.unwrap(), lengths.map(|length| rank.stream.zeros::<i16>(length).unwrap()))
    };
    let mut tensors = group.ranks.iter().map(tensors).collect_vec();
    for (rank, (input, [even, uneven, gathered, part])) in group.ranks.iter().zip_eq(&mut tensors) {
        let new = || Transfer::new(&rank.communicator, &rank.stream);
        let wrong = new().all_to_all_uneven(&[2; 3], input, &[1; 3], part).launch();
        assert!(matches!(
            wrong,
            Err(Error::Length { tensor: "output", found: 2, expected: 3, .. })
        ));
        let first =
            new().all_to_all(input, even).gather(input, 1, gathered).scatter(input, 2, part);
        first.all_to_all_uneven(&[1, 2, 3], input, &[1 + rank.index; 3], uneven).launch().unwrap();
    }
    group.finish();
    let found = tensors[1].1.each_ref().map(|tensor| tensor.read().unwrap());
    let gathered = iproduct!(0..3, 0..6).map(|(rank, index)| 10 * rank + index).collect();
    assert_eq!(
        found,
        [vec![2, 3, 12, 13, 22, 23], vec![1, 2, 11, 12, 21, 22], gathered, vec![22, 23]]
    );
}
