//! One black-box suite for both back ends, on the public API and an independent reference.
//!
//! A test is a function of a [`Machine`](rig::Machine). `everywhere!` runs it on an emulated GPU
//! with and without multicast, and on a real one, so `-- ::gpu` or `-- ::cpu` selects a back end.

/// Declares the tests `NAME::cpu_multicast`, `NAME::cpu_unicast` and `NAME::gpu` for each function.
/// An attribute before a name, such as `#[ignore]`, goes on the two CPU tests.
macro_rules! everywhere {
    ($($(#[$on_cpu:meta])* $name:ident),* $(,)?) => {$(
        mod $name {
            use crate::rig::Machine;

            #[test]
            $(#[$on_cpu])*
            fn cpu_multicast() {
                super::$name(&Machine::cpu(true));
            }

            #[test]
            $(#[$on_cpu])*
            fn cpu_unicast() {
                super::$name(&Machine::cpu(false));
            }

            #[gpu_test::gpu_test]
            fn gpu() {
                super::$name(&Machine::gpu());
            }
        }
    )*};
}

/// Declares `NAME::cpu` and `NAME::gpu`, for a test whose subject is the same with and without
/// multicast: a refusal, or a kernel that never broadcasts.
macro_rules! on_both_back_ends {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use crate::rig::Machine;

            #[test]
            fn cpu() {
                super::$name(&Machine::cpu(false));
            }

            #[gpu_test::gpu_test]
            fn gpu() {
                super::$name(&Machine::gpu());
            }
        }
    )*};
}

/// Also declares `elsewhere::NAME::{cpu, gpu}_{sm_80, host_memory}`: with an older generation's code,
/// and with the other transport.
macro_rules! elsewhere {
    ($($name:ident),* $(,)?) => {
        mod elsewhere {$(
            mod $name {
                elsewhere!(@demanding $name, cpu_sm_80, gpu_sm_80, SM_80);
                elsewhere!(@demanding $name, cpu_host_memory, gpu_host_memory, HOST_MEMORY);
            }
        )*}
    };
    (@demanding $name:ident, $cpu:ident, $gpu:ident, $demands:ident) => {
        #[test]
        fn $cpu() {
            let machine = crate::rig::Machine::cpu(false);
            super::super::$name(&machine.demanding(crate::rig::Demands::$demands));
        }

        #[gpu_test::gpu_test]
        fn $gpu() {
            let machine = crate::rig::Machine::gpu();
            super::super::$name(&machine.demanding(crate::rig::Demands::$demands));
        }
    };
}

mod aliasing;
mod busy;
mod collectives;
mod deployment;
mod faults;
mod fusions;
mod generations;
mod halves;
mod host_memory;
mod lifecycle;
mod lifetime;
mod loader;
mod messages;
mod numerics;
mod ordering;
mod plans;
mod properties;
mod refusals;
mod registered;
mod rig;
mod sample;
mod sentinels;
mod shapes;
mod soak;
mod tuning;
mod typed;
mod typed_stages;
mod unaligned;
mod worlds;
