//! NVIDIA's own NCCL, if `ALLFUSE_NCCL` names it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::error::{Code, Error, Result};
use crate::settings;

pub(crate) struct Nvidia(Library);

/// Calls a function of NVIDIA's library that returns an `ncclResult_t`, with arguments of its C types.
macro_rules! call {
    ($nvidia:expr, $name:ident($($argument:expr),*)) => {
        $nvidia
            .function::<unsafe extern "C" fn($($crate::nvidia::call!(@type $argument)),*) -> std::ffi::c_int>(stringify!($name))
            .and_then(|function| $crate::nvidia::check(stringify!($name), function($($argument),*)))
    };
    (@type $argument:expr) => { _ };
}

pub(crate) use call;

/// `None` if the variable is not set, or names this very library.
pub(crate) fn library() -> Result<Option<&'static Nvidia>> {
    static LOADED: LazyLock<Result<Option<Nvidia>>> = LazyLock::new(load);
    LOADED.as_ref().map(Option::as_ref).map_err(Error::clone)
}

/// As [`library`], for functions that come after a set-up has reported any failure to load it.
pub(crate) fn loaded() -> Option<&'static Nvidia> {
    library().ok().flatten()
}

fn load() -> Result<Option<Nvidia>> {
    let Some(path) = settings::nvidias_library() else { return Ok(None) };
    // Both libraries export the same names, and NVIDIA's must find its own.
    let flags = RTLD_NOW | RTLD_LOCAL | libc::RTLD_DEEPBIND;
    // SAFETY: the user has named the library, and loading NCCL only sets up its own state.
    let opened = unsafe { Library::open(Some(&path), flags) };
    let nvidia = Nvidia(opened.map_err(|cause| {
        let cause =
            std::error::Error::source(&cause).map_or(cause.to_string(), ToString::to_string);
        Error::usage(format!("ALLFUSE_NCCL names {path:?}, which cannot be loaded: {cause}"))
    })?);
    nvidia.check_allocator()?;
    // SAFETY: the mark is a function with no arguments.
    let mark = unsafe { nvidia.function::<extern "C" fn() -> usize>("allfuse_nccl_instance") };
    Ok((!mark.is_ok_and(|theirs| theirs() == instance())).then_some(nvidia))
}

/// Tells loaded copies of this library apart, so that none forwards to itself.
#[unsafe(no_mangle)]
extern "C" fn allfuse_nccl_instance() -> usize {
    instance()
}

fn instance() -> usize {
    static MARK: u8 = 0;
    (&raw const MARK).addr()
}

impl Nvidia {
    /// With `RTLD_DEEPBIND` the library frees through libc, also what libc has had from a replaced allocator.
    fn check_allocator(&self) -> Result<()> {
        // A program that takes the address of `free` would seem to have replaced that.
        let (name, process) = ("posix_memalign", Self(Library::this()));
        // SAFETY: the addresses are only compared.
        let [theirs, ours] =
            [self, &process].map(|it| unsafe { it.function::<*const c_void>(name) }.ok());
        if theirs != ours {
            let cause = "ALLFUSE_NCCL cannot be used where libc's allocator is replaced, as by a preloaded jemalloc";
            return Err(Error::usage(cause));
        }
        Ok(())
    }

    /// The library's own reason for its last error.
    fn last_error(&self) -> Option<String> {
        // SAFETY: the function has that signature, ignores its argument, and returns a C string.
        let text = unsafe {
            let get =
                self.function::<unsafe extern "C" fn(usize) -> *const c_char>("ncclGetLastError");
            CStr::from_ptr(get.ok()?(0).as_ref()?)
        };
        Some(text.to_string_lossy().into_owned()).filter(|text| !text.is_empty())
    }

    /// # Safety
    /// `F` is the type of a pointer to that function.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        let lacks = |_| Error::usage(format!("the library that ALLFUSE_NCCL names has no {name}"));
        // SAFETY: the caller's promise. The library is never unloaded.
        unsafe { self.0.get::<F>(name) }.map(|function| *function).map_err(lacks)
    }
}

/// Turns the result of NVIDIA's `function` into ours.
pub(crate) fn check(function: &str, result: c_int) -> Result<()> {
    match Code::of(result) {
        Code::Success => Ok(()),
        Code::InProgress => Err(Error::in_progress()),
        code => {
            let reason =
                loaded().and_then(Nvidia::last_error).unwrap_or_else(|| format!("code {result}"));
            Err(Error::new(code, format!("NVIDIA's {function} has failed: {reason}")))
        }
    }
}
