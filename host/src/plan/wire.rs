//! Whether plans compress what they send.

use allfuse_kernels::abi::needs::Needs;

use super::{Link, Module, Variant, Work};
use crate::DType;

/// Whether data is compressed on its way to other ranks. It never changes a result's bits.
///
/// bf16 takes 12 bits an element where nearly all exponents of 256 neighbours lie close together, as
/// those of activations do. Any other data travels as it is, but for the addends of a call with
/// [`int8_wire`](crate::Call::int8_wire). An all-gather or a broadcast tries its bytes as bf16, but
/// only if that is demanded.
/// A fused all-reduce compresses rows of up to 32,768 elements. The
/// [copy engines](crate::Config::copy_engines) compress nothing.
#[derive(Clone, Copy, Debug, Default, strum::Display, PartialEq, Eq, Hash)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Wire {
    /// Each plan compresses if that should be faster: through host memory, all but short inputs.
    #[default]
    Auto,
    /// No plan compresses.
    Raw,
    /// Every call compresses if its data can be, on any link.
    Lossless,
}

/// A link, and how the user wants data to cross it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub link: Link,
    pub wire: Wire,
    pub has_copy_engines: bool,
}

impl Route {
    /// The module's kernels that are loaded, in the table's order.
    pub(crate) fn variants(self, module: Module) -> impl Iterator<Item = Variant> + Clone {
        let is_loaded = move |variant: &Variant| match (self.wire, variant.needs().compresses) {
            _ if variant.is_copied() => self.has_copy_engines,
            (_, false) => self.link.carries(variant.kernel()),
            (Wire::Raw, true) => false,
            (Wire::Lossless, true) => true,
            (Wire::Auto, true) => {
                self.link.is_slow()
                    && (module.has_int8_wire() || self.link.carries(variant.kernel()))
            }
        };
        Variant::of(module).filter(is_loaded)
    }
}

impl Work {
    /// How much of [`bytes`](Self::bytes) crosses the link on a path, if the data compresses.
    pub(super) fn wire_bytes(&self, needs: Needs) -> u64 {
        let (dtype, has_int8_wire) = (self.module.dtype, self.module.has_int8_wire());
        let lossless = if has_int8_wire && dtype != DType::Bf16 { 16 } else { 12 };
        let addends = if has_int8_wire { 16 / dtype.bytes() as u64 } else { lossless };
        // Moved bytes may be of any type, and those of most types do not compress.
        let shrinks = needs.compresses && !needs.moves_bytes();
        let sixteenths = match (shrinks, needs.has_second_hop) {
            (false, _) => 16,
            (true, false) => addends,
            (true, true) => (addends + lossless) / 2,
        };
        self.bytes() * sixteenths / 16
    }

    /// The time that a path spends on coding INT8, in hops.
    pub(super) fn coding_hops(&self, needs: Needs) -> u64 {
        (needs.compresses && self.module.has_int8_wire()).into()
    }

    /// The hops that a path is charged for the risk that its data does not compress. Each stage then
    /// takes a second trip, which counts double so that short calls never risk it.
    pub(super) fn risked_hops(&self, needs: Needs) -> u64 {
        let is_at_risk = needs.compresses && !self.module.has_int8_wire();
        if is_at_risk { 2 * (1 + u64::from(needs.has_second_hop)) } else { 0 }
    }
}
