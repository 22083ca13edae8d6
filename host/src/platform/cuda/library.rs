//! How the driver's library gets into the process: linked with the feature `cuda`, or else opened
//! on first use with `cuda-dynamic`.

#![allow(non_snake_case, reason = "the names are those of cuda.h")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use crate::{Error, Result};

/// Declares `Library`. A symbol without a version suffix is the function's first revision.
macro_rules! exported_functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)*) => {
        /// The functions that are found by symbol. `cuGetProcAddress` finds all the others.
        #[derive(Debug)]
        pub(super) struct Library {
            $($name: unsafe extern "C" fn($($type),*) -> c_int,)*
        }

        #[cfg(feature = "cuda")]
        fn open() -> Result<Library, String> {
            unsafe extern "C" {
                $(fn $name($($argument: $type),*) -> c_int;)*
            }
            Ok(Library { $($name),* })
        }

        #[cfg(all(feature = "cuda-dynamic", not(feature = "cuda")))]
        fn open() -> Result<Library, String> {
            use std::error::Error;

            // SAFETY: the driver's initialisers demand nothing of the program.
            let library = unsafe { libloading::Library::new("libcuda.so.1") }.map_err(|error| {
                format!("cannot load the NVIDIA driver: {}", error.source().unwrap_or(&error))
            })?;
            // The driver has threads of its own, so it is never closed.
            let library = std::mem::ManuallyDrop::new(library);
            Ok(Library {$(
                // SAFETY: the declaration is the symbol's signature.
                $name: *unsafe { library.get(stringify!($name)) }.map_err(|_| {
                    concat!("the driver is too old: it lacks ", stringify!($name))
                })?,
            )*})
        }

        #[cfg(not(any(feature = "cuda", feature = "cuda-dynamic")))]
        fn open() -> Result<Library, String> {
            Err("allfuse was built without its `cuda-dynamic` or `cuda` feature".into())
        }
    };
}

exported_functions! {
    fn cuInit(flags: c_uint);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuGetErrorString(code: c_int, text: *mut *const c_char);
    fn cuGetProcAddress(name: *const c_char, function: *mut *mut c_void, version: c_int, flags: u64);
}

impl Library {
    /// Opens the library and initialises the driver, on first use.
    pub(super) fn get() -> Result<&'static Self> {
        static LIBRARY: LazyLock<Result<Library, String>> = LazyLock::new(|| {
            let library = open()?;
            // SAFETY: `cuInit` takes no pointer.
            let code = unsafe { (library.cuInit)(0) };
            library.check("cuInit", code).map_err(|error| error.to_string())?;
            Ok(library)
        });
        LIBRARY.as_ref().map_err(|reason| Error::UnsupportedDevice { reason: reason.clone() })
    }

    /// The newest CUDA version that the driver supports, as 1000 * major + 10 * minor.
    pub(super) fn version(&self) -> c_int {
        let mut version = 0;
        // SAFETY: writes one integer, and fails only for a null pointer.
        unsafe { (self.cuDriverGetVersion)(&mut version) };
        version
    }

    /// A function as it was in that CUDA version, or null if the driver lacks it.
    pub(super) fn look_up(&self, name_with_nul: &str, version: c_int) -> *mut c_void {
        let mut function = null_mut();
        // SAFETY: the name ends in a NUL. A failure leaves `function` null.
        unsafe {
            (self.cuGetProcAddress)(name_with_nul.as_ptr().cast(), &mut function, version, 0)
        };
        function
    }

    /// Turns a `CUresult` into our error.
    #[inline]
    pub(super) fn check(&self, operation: &'static str, code: c_int) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.error(operation, code)) }
    }

    #[cold]
    pub(super) fn error(&self, operation: &'static str, code: c_int) -> Error {
        let mut text = null();
        // SAFETY: the driver writes null or a pointer to a static string.
        let text = unsafe {
            (self.cuGetErrorString)(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        Error::Driver { operation, code, description: text.to_string_lossy().into_owned() }
    }
}
