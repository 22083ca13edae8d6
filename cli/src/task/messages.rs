//! One rank's messages in an exchange.

use allfuse::{Communicator, DeviceAddress, Messages};
use allfuse_reference::collectives::share;
use allfuse_reference::messages::Exchange;

use super::Task;

impl Task {
    /// The messages of an exchange of `tokens` rows, from the tensor at `input` to that at `output`.
    pub(super) fn messages(
        &self,
        exchange: Exchange,
        communicator: &Communicator,
        tokens: usize,
        [input, output]: [DeviceAddress; 2],
    ) -> Messages {
        let (rank, ranks, root) = (communicator.rank(), self.ranks(), self.kind.root.unwrap_or(0));
        let (none, row_bytes) = (communicator.messages(), self.widths[0]);
        let shares =
            Vec::from_iter((0..ranks).map(|rank| share(tokens, ranks, rank).len() * row_bytes));
        let (bytes, own) = (tokens * row_bytes, shares[rank]);
        match exchange {
            Exchange::SendReceive => none.send((rank + 1) % ranks, input, bytes).receive(
                (rank + ranks - 1) % ranks,
                output,
                bytes,
            ),
            Exchange::AllToAll => none.all_to_all_uneven(&shares, input, &vec![own; ranks], output),
            Exchange::Gather => none.gather(bytes, root, input, output),
            Exchange::Scatter if tokens.is_multiple_of(ranks) => {
                none.scatter(own, root, input, output)
            }
            Exchange::Scatter => {
                let send = |messages: Messages, peer| {
                    let start = share(tokens, ranks, peer).start * row_bytes;
                    messages.send(peer, input + start as u64, shares[peer])
                };
                (0..ranks).filter(|_| rank == root).fold(none, send).receive(root, output, own)
            }
        }
    }
}
