//! Loading and launching kernels.

use std::collections::HashMap;
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use allfuse_kernels::abi::Constants;
use allfuse_kernels::abi::kernel::runs_in_clusters;
use parking_lot::Mutex;

use super::context::Context;
use super::driver::*;
use super::module::Module;
use super::ptx;
use crate::platform::{Arguments, Entry, Kernel, LaunchShape};
use crate::{RawStream, Result};

/// The kernels of one context. They stay loaded until it ends, because loading and unloading wait for
/// all its running kernels.
#[derive(Default)]
pub(super) struct Kernels(Mutex<HashMap<Entry, Module>>);

impl Kernels {
    pub(super) fn are_loaded(&self, entries: &[Entry]) -> bool {
        let loaded = self.0.lock();
        entries.iter().all(|entry| loaded.contains_key(entry))
    }

    pub(super) fn load(
        &self,
        context: &Arc<Context>,
        entries: &[Entry],
    ) -> Result<Vec<Box<dyn Kernel>>> {
        let cubins = ptx::compile_all(context, entries)?;
        let mut loaded = self.0.lock();
        for (entry, cubin) in entries.iter().zip(cubins) {
            if !loaded.contains_key(entry) {
                loaded.insert(entry.clone(), Module::load(context.whole(), &cubin)?);
            }
        }
        let function = |entry| Ok(Box::new(Function::load(context, entry, &loaded[entry])?) as _);
        entries.iter().map(function).collect()
    }
}

struct Function {
    raw: CUfunction,
    /// The context that the kernel runs in: its module's, or a green part of that one.
    context: Arc<Context>,
    constants: Constants,
}

impl Function {
    fn load(context: &Arc<Context>, entry: &Entry, module: &Module) -> Result<Self> {
        context.enter(|driver| {
            let raw = module.function(driver, &entry.name)?;
            // A lazy load at the first launch would wait for kernels that are waiting for this one.
            // SAFETY: the function's module is loaded.
            unsafe { driver.cuFuncLoad(raw) }?;
            Ok(Self { raw, context: Arc::clone(context), constants: entry.constants })
        })
    }

    fn resident_blocks(&self, block_threads: u32) -> Result<u32> {
        let (function, threads) = (self.raw, block_threads as i32);
        // SAFETY: writes one integer.
        let per_sm = self.context.query(|driver, out| unsafe {
            driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(out, function, threads, 0)
        })?;
        Ok(per_sm as u32 * self.context.sm_count()?)
    }
}

// SAFETY: the driver lets any thread use a function's handle.
unsafe impl Send for Function {}
// SAFETY: a function does not change once it is loaded, and the driver serialises its launches.
unsafe impl Sync for Function {}

impl Kernel for Function {
    fn resident_clusters(&self, cluster_size: u32, block_threads: u32) -> Result<u32> {
        if !self.constants.generation.has_clusters() {
            return Ok(self.resident_blocks(block_threads)? / cluster_size);
        }
        let shape = LaunchShape { clusters: 1, cluster_size, block_threads, pdl: false };
        let mut attributes = [cluster_attribute(cluster_size)];
        let config = launch_config(shape, null_mut(), &mut attributes);
        // SAFETY: the configuration and its attributes outlive the call.
        let clusters = self.context.query(|driver, out| unsafe {
            driver.cuOccupancyMaxActiveClusters(out, self.raw, &config)
        })?;
        Ok(clusters as u32)
    }

    unsafe fn launch(
        &self,
        shape: LaunchShape,
        args: &dyn Arguments,
        stream: RawStream,
    ) -> Result<()> {
        let pdl = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        let mut attributes =
            [attribute(pdl, [shape.pdl.into(), 0, 0]), cluster_attribute(shape.cluster_size)];
        let used = usize::from(self.constants.generation.has_dependent_launch())
            + usize::from(runs_in_clusters(self.constants));
        let config = launch_config(shape, stream.as_ptr().cast(), &mut attributes[..used]);
        let mut parameters = [from_ref(args).cast_mut().cast()];
        // SAFETY: the caller's promise. The driver copies the configuration and the parameter.
        self.context.enter_to_launch(|driver| unsafe {
            driver.cuLaunchKernelEx(&config, self.raw, parameters.as_mut_ptr(), null_mut())
        })
    }
}

fn cluster_attribute(cluster_size: u32) -> CUlaunchAttribute {
    attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, [cluster_size, 1, 1])
}

fn attribute(id: u32, words: [u32; 3]) -> CUlaunchAttribute {
    let mut value = [0; 16];
    value[..3].copy_from_slice(&words);
    CUlaunchAttribute { id, pad: 0, value }
}

fn launch_config(
    shape: LaunchShape,
    stream: CUstream,
    attributes: &mut [CUlaunchAttribute],
) -> CUlaunchConfig {
    CUlaunchConfig {
        gridDimX: shape.cluster_size,
        gridDimY: shape.clusters,
        gridDimZ: 1,
        blockDimX: shape.block_threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        hStream: stream,
        numAttrs: attributes.len() as u32,
        attrs: attributes.as_mut_ptr(),
    }
}
