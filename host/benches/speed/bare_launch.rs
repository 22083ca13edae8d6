//! The least that any library pays: `cuLaunchKernelEx` on an empty kernel, with the grid, the
//! attributes and the size of arguments of one of ours.

use std::ffi::c_void;
use std::ptr::null_mut;

use allfuse::{Plan, Stream};
use allfuse_kernels::abi::args::Args;
use cust::context::Context;
use cust::device::Device;
use cust::module::Module;
use cust::sys::CUfunction;

const CLUSTER_DIMENSION: u32 = 4;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

/// `CUlaunchAttribute`: an id, padding and a union.
#[repr(C, align(8))]
struct Attribute([u32; 18]);

/// `CUlaunchConfig`.
#[repr(C)]
struct Config {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: *mut c_void,
    attributes: *const Attribute,
    attribute_count: u32,
}

unsafe extern "C" {
    fn cuLaunchKernelEx(
        config: &Config,
        function: CUfunction,
        parameters: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> i32;
}

pub struct BareLaunch {
    plan: Plan,
    function: CUfunction,
    attributes: [Attribute; 2],
    _module: Module,
    _context: Context,
}

impl BareLaunch {
    /// Makes the first GPU's primary context current, as it is in a program that uses that GPU.
    pub fn like(plan: Plan) -> Self {
        let context = Context::new(Device::get_device(0).unwrap()).unwrap();
        let ptx = format!(
            ".version 8.0\n.target sm_90\n.address_size 64\n\
             .visible .entry empty(.param .align 8 .b8 args[{}]) {{ ret; }}\n",
            size_of::<Args>()
        );
        let module = Module::from_ptx(ptx, &[]).unwrap();
        let function = module.get_function("empty").unwrap().to_raw();
        let attribute = |id, [x, y, z]: [u32; 3]| {
            Attribute(std::array::from_fn(|index| *[id, 0, x, y, z].get(index).unwrap_or(&0)))
        };
        let attributes = [
            attribute(PROGRAMMATIC_STREAM_SERIALIZATION, [1, 0, 0]),
            attribute(CLUSTER_DIMENSION, [plan.cluster_size() as u32, 1, 1]),
        ];
        Self { plan, function, attributes, _module: module, _context: context }
    }

    pub fn launch(&self, stream: &Stream) {
        let config = Config {
            grid: [self.plan.blocks() as u32, 1, 1],
            block: [self.plan.threads_per_block() as u32, 1, 1],
            shared_bytes: 0,
            stream: stream.raw().as_ptr(),
            attributes: self.attributes.as_ptr(),
            attribute_count: self.attributes.len() as u32,
        };
        let mut args = [0_u8; size_of::<Args>()];
        let mut parameters = [args.as_mut_ptr().cast()];
        // SAFETY: the kernel takes an `Args` and does nothing, and `config` outlives the call.
        let code = unsafe {
            cuLaunchKernelEx(&config, self.function, parameters.as_mut_ptr(), null_mut())
        };
        assert_eq!(code, 0, "cuLaunchKernelEx failed");
    }
}
