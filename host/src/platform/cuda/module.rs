//! Machine code that is loaded into a context for good. With the feature `cuda`, `cust` loads it.

use super::context::Context;
use super::driver::*;
use crate::Result;

#[cfg(feature = "cuda")]
pub(super) struct Module(std::mem::ManuallyDrop<cust::module::Module>);

#[cfg(not(feature = "cuda"))]
pub(super) struct Module(CUmodule);

// SAFETY: the driver lets any thread use a module.
unsafe impl Send for Module {}

#[cfg(feature = "cuda")]
impl Module {
    pub(super) fn load(context: &Context, cubin: &[u8]) -> Result<Self> {
        context.enter(|driver| match cust::module::Module::from_cubin(cubin, &[]) {
            Ok(module) => Ok(Self(std::mem::ManuallyDrop::new(module))),
            Err(code) => Err(driver.library.error("cuModuleLoadData", code as _)),
        })
    }

    /// The module's context, or a part of it, must be current.
    pub(super) fn function(&self, driver: &Driver, name: &str) -> Result<CUfunction> {
        let function = self.0.get_function(name).map(|function| function.to_raw().cast());
        function.map_err(|code| driver.library.error("cuModuleGetFunction", code as _))
    }
}

#[cfg(not(feature = "cuda"))]
impl Module {
    pub(super) fn load(context: &Context, cubin: &[u8]) -> Result<Self> {
        let image = cubin.as_ptr().cast();
        // SAFETY: the driver's own linker made the cubin, which is only read during the call.
        context.query(|driver, out| unsafe { driver.cuModuleLoadData(out, image) }).map(Self)
    }

    /// The module's context, or a part of it, must be current.
    pub(super) fn function(&self, driver: &Driver, name: &str) -> Result<CUfunction> {
        let name = format!("{name}\0");
        // SAFETY: the module is loaded, and the name ends in a NUL.
        output(|out| unsafe { driver.cuModuleGetFunction(out, self.0, name.as_ptr().cast()) })
    }
}
