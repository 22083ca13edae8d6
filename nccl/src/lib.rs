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
//! Ranks must be on one host. All-reduce, reduce and reduce-scatter take f16, bf16 and f32, and
//! all-gather and broadcast any type. A call gives up after `ALLFUSE_TIMEOUT` seconds, 600 by
//! default. With `ALLFUSE_DEVICE=cpu` it runs on an emulated GPU. **On real hardware it has run only
//! among ranks that share a GPU.**

mod abi;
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
mod settings;
mod streams;
mod wait;
