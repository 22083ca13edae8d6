//! allfuse behind NCCL's C ABI, for programs that should not change. It has no Rust API.
//!
//! ```sh
//! cargo build --release -p allfuse-nccl
//! mkdir lib
//! cp target/release/liballfuse_nccl.so lib/libnccl.so.2
//! ln -s libnccl.so.2 lib/libnccl.so
//! LD_LIBRARY_PATH=$PWD/lib LD_PRELOAD=libnccl.so.2 your-program
//! ```
//!
//! It serves the ranks of one host. `ALLFUSE_NCCL` names NVIDIA's library, which then serves the
//! communicators that span hosts. A call gives up after `ALLFUSE_TIMEOUT` seconds, 600 by
//! default. With `ALLFUSE_DEVICE=cpu` it runs on an emulated GPU. **On real hardware it has run only
//! among ranks that share a GPU.**

mod abi;
mod adopt;
mod backend;
mod comm;
mod connect;
mod error;
mod group;
mod handles;
mod launch;
mod lifetime;
mod lockstep;
mod log;
mod nvidia;
mod settings;
mod streams;
mod wait;
