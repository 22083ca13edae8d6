//! Looks for a GPU. It asks the driver itself: were it to ask allfuse, a bug there could have the
//! tests ignored.

use std::ffi::c_int;
use std::path::Path;

use libloading::Library;

const OLDEST_DRIVER: c_int = 12040;
const OLDEST_MAJOR: c_int = 8;
const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_int = 75;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=CUDA_VISIBLE_DEVICES");
    // These change when a driver is installed or loaded. A missing one would rebuild every time.
    for path in ["/etc/ld.so.cache", "/dev/nvidiactl"] {
        if Path::new(path).exists() {
            println!("cargo::rerun-if-changed={path}");
        }
    }
    let why = obstacle().unwrap_or(Some("there is no NVIDIA driver"));
    println!("cargo::rustc-env=WHY_NO_GPU={}", why.unwrap_or_default());
}

fn obstacle() -> Result<Option<&'static str>, libloading::Error> {
    type Init = unsafe extern "C" fn(u32) -> c_int;
    type Version = unsafe extern "C" fn(&mut c_int) -> c_int;
    type Device = unsafe extern "C" fn(&mut c_int, c_int) -> c_int;
    type Attribute = unsafe extern "C" fn(&mut c_int, c_int, c_int) -> c_int;

    let (mut version, mut gpu, mut major) = (0, 0, 0);
    // SAFETY: the signatures are those of cuda.h. The driver has threads, so it is never closed.
    unsafe {
        let driver = Box::leak(Box::new(Library::new("libcuda.so.1")?));
        if driver.get::<Init>("cuInit")?(0) != 0
            || driver.get::<Device>("cuDeviceGet")?(&mut gpu, 0) != 0
        {
            return Ok(Some("the driver finds none"));
        }
        driver.get::<Version>("cuDriverGetVersion")?(&mut version);
        let which = CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
        driver.get::<Attribute>("cuDeviceGetAttribute")?(&mut major, which, gpu);
    }
    let is_too_old = version < OLDEST_DRIVER || major < OLDEST_MAJOR;
    Ok(is_too_old.then_some("this one, or its driver, is too old"))
}
