//! A PTX entry point for each kernel of the catalog.

use super::ptx::Ptx;

macro_rules! entry {
    ($name:expr, $args:ty, $kernel:expr) => {
        const _: () = {
            #[unsafe(export_name = $name)]
            unsafe extern "ptx-kernel" fn entry(args: $args) {
                // SAFETY: the host launches it as the kernel's documentation demands.
                unsafe { $kernel(Ptx::new(), &args) }
            }
        };
    };
}

for_each_kernel!(entry);

/// `cargo xtask build-ptx` refuses a kernel that can get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: ends the kernel.
    unsafe { core::arch::asm!("trap;", options(noreturn)) }
}
