//! Faults of real machines that an emulated GPU can be given.

/// What is wrong with an emulated GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Defect {
    /// Its stores reach its peers, but it reads zeros from their GPUs' memory.
    LosesPeerReads {
        /// Reads of a peer's memory fail from this offset on.
        from: usize,
    },
    /// A kernel whose peers' workspaces lie on their GPUs never ends.
    WedgesOnPeerAccess,
    /// Its driver loads kernels only once none runs, and blocks launches meanwhile, as CUDA's does.
    WaitsToLoad,
    /// Its driver fails when asked how many clusters of one size are resident.
    FailsOccupancyQuery {
        /// The cluster size for which the query fails.
        cluster_size: u32,
    },
}
