//! Clients: processes in which `libnccl.so` is our library.

use std::ffi::{CStr, c_void};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::ptr::null_mut;

pub use cudarc::nccl::sys::ncclDataType_t::*;
pub use cudarc::nccl::sys::ncclRedOp_t::*;
pub use cudarc::nccl::sys::ncclResult_t::*;
pub use cudarc::nccl::sys::*;

const IS_CLIENT: &str = "ALLFUSE_TEST_IS_CLIENT";

/// The library lies beside this test's binary.
pub fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("liballfuse_nccl.so")
}

/// Runs `body` in a client with these variables, and returns its standard error.
///
/// The client is this test again, which exits here.
pub fn in_a_client(variables: &[(&str, &str)], body: impl FnOnce()) -> String {
    if std::env::var_os(IS_CLIENT).is_some() {
        body();
        eprintln!("{IS_CLIENT}");
        std::process::exit(0);
    }
    let path = std::any::type_name_of_val(&body).split("::");
    let test = Vec::from_iter(path.skip(1).take(2)).join("::");
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(library(), folder.path().join("libnccl.so")).unwrap();
    let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = [folder.path().into()].into_iter().chain(std::env::split_paths(&inherited));
    let mut client = Command::new(std::env::current_exe().unwrap());
    client
        .args(["--exact", &test, "--nocapture", "--include-ignored"])
        .env(IS_CLIENT, "")
        .env_remove("NCCL_DEBUG");
    client.env("LD_LIBRARY_PATH", std::env::join_paths(folders).unwrap());
    client.envs([("ALLFUSE_DEVICE", "cpu"), ("ALLFUSE_TIMEOUT", "120")]);
    finish(client.envs(variables.iter().copied()))
}

/// In a client, runs the same client again through `launcher`, with one more variable.
pub fn another_client(launcher: &[&str], variable: &str, value: &str) -> Child {
    let mut client = Command::new("env");
    client.args(launcher).arg(std::env::current_exe().unwrap()).args(std::env::args().skip(1));
    client.env(variable, value).stdout(Stdio::null()).spawn().unwrap()
}

fn finish(client: &mut Command) -> String {
    let output = client.output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    // A client that matched no test would succeed too.
    assert!(output.status.success() && errors.contains(IS_CLIENT), "{}\n{errors}", output.status);
    errors.replace(&format!("{IS_CLIENT}\n"), "")
}

/// A handle that can go to another thread.
#[derive(Clone, Copy)]
pub struct Comm(usize);

impl Comm {
    pub const NULL: Self = Self(0);

    pub fn raw(self) -> ncclComm_t {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// The handle that `make` writes.
    pub fn made_by(make: impl FnOnce(&mut ncclComm_t) -> ncclResult_t) -> Self {
        Self(answer(std::ptr::dangling_mut(), make).expose_provenance())
    }

    pub fn all(ranks: usize) -> Vec<Self> {
        let mut comms = vec![null_mut(); ranks];
        ok(unsafe { ncclCommInitAll(comms.as_mut_ptr(), ranks as i32, null_mut()) });
        comms.into_iter().map(|comm| Self(comm.expose_provenance())).collect()
    }

    /// The communicator's rank, and the number of ranks.
    pub fn rank_and_size(self) -> (i32, i32) {
        let rank = answer(-1, |rank| unsafe { ncclCommUserRank(self.raw(), rank) });
        (rank, answer(-1, |count| unsafe { ncclCommCount(self.raw(), count) }))
    }

    pub fn async_error(self) -> ncclResult_t {
        answer(ncclInProgress, |error| unsafe { ncclCommGetAsyncError(self.raw(), error) })
    }

    /// What a non-blocking communicator reports once it is no longer busy.
    pub fn settle(self) -> ncclResult_t {
        while self.async_error() == ncclInProgress {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        self.async_error()
    }

    /// The handle that `make` writes, whose set-up goes on in the background.
    pub fn begun_by(make: impl FnOnce(&mut ncclComm_t) -> ncclResult_t) -> Self {
        let mut comm = null_mut();
        assert_eq!(make(&mut comm), ncclInProgress);
        Self(comm.expose_provenance())
    }

    /// Sums in place. In a group, `values` must stay where they are until its end.
    pub fn sum(self, values: &mut [f32]) -> ncclResult_t {
        let (at, count) = (at(values), values.len());
        unsafe { ncclAllReduce(at, at, count, ncclFloat32, ncclSum, self.raw(), STREAM) }
    }
}

/// No stream at all, which the emulator must not touch.
pub const STREAM: cudaStream_t = std::ptr::without_provenance_mut(0xdead);

pub fn at<T>(values: &mut [T]) -> *mut c_void {
    values.as_mut_ptr().cast()
}

pub fn unique_id() -> ncclUniqueId {
    cudarc::nccl::result::get_uniqueid().unwrap()
}

/// What a call that succeeds writes over `initial`.
pub fn answer<T>(mut initial: T, call: impl FnOnce(&mut T) -> ncclResult_t) -> T {
    ok(call(&mut initial));
    initial
}

#[track_caller]
pub fn ok(result: ncclResult_t) {
    assert_eq!(result, ncclSuccess, "{}", last_error());
}

#[track_caller]
pub fn fails(result: ncclResult_t, expected: ncclResult_t, words: &str) {
    let message = last_error();
    assert!(result == expected && message.contains(words), "{result:?}: {message}");
}

fn last_error() -> String {
    unsafe { CStr::from_ptr(ncclGetLastError(null_mut())) }.to_str().unwrap().into()
}

/// What the group's end returns.
pub fn group(calls: impl FnOnce()) -> ncclResult_t {
    ok(unsafe { ncclGroupStart() });
    calls();
    unsafe { ncclGroupEnd() }
}

/// Runs each rank on a thread.
pub fn on_threads(ranks: usize, work: impl Fn(usize) + Sync) {
    let work = &work;
    std::thread::scope(|scope| (0..ranks).for_each(|rank| _ = scope.spawn(move || work(rank))));
}
