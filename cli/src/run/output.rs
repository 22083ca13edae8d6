//! The results as a safetensors file.

use allfuse_reference::Quantizer::{self, *};
use anyhow::Result;
use itertools::chain;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::input::Dumped;
use crate::task::{Along, Holds, Output, Spread, Written, file_type};

/// The file that holds what every rank has `written`.
pub fn encode(dumped: &Dumped, written: &[Written]) -> Result<Vec<u8>> {
    let outputs = dumped.task.outputs().into_iter();
    let tensors =
        Vec::from_iter(outputs.map(|output| (output.name, tensor(dumped, output, written))));
    let mut views = Vec::new();
    for (name, (dtype, shape, bytes)) in &tensors {
        views.push((name, TensorView::new(*dtype, shape.clone(), bytes)?));
    }
    Ok(safetensors::serialize(views, None)?)
}

/// An output's type, shape and bytes in the file.
fn tensor(dumped: &Dumped, output: Output, written: &[Written]) -> (Dtype, Vec<usize>, Vec<u8>) {
    let &Dumped { ref task, dtype, width } = dumped;
    let (ranks, tokens) = (task.ranks(), task.tokens);
    let stacked = || Vec::from_iter(written.iter().map(|own| &own[output.operand])).concat();
    // Rows of unequal widths cannot be stacked, so they are joined.
    let is_joined = output.spread == Spread::Columns && !task.has_equal_widths();
    let (leading, mut bytes) = match output.spread {
        _ if is_joined => (vec![], task.whole(output, written, 0)),
        Spread::Copied | Spread::Columns | Spread::Sent => (vec![ranks], stacked()),
        Spread::Stacked => (vec![ranks, ranks], stacked()),
        Spread::Shares | Spread::Root => (vec![], task.whole(output, written, 0)),
    };
    let (dtype, shape) = match output.holds {
        Holds::Elements if task.kind.picks_column() => (dtype, vec![tokens]),
        Holds::Elements if is_joined => (dtype, vec![tokens, task.widths.iter().sum()]),
        Holds::Elements if task.kind.scatters_columns() => (dtype, vec![tokens, width / ranks]),
        Holds::Elements if task.kind.along == Some(Along::Columns) => {
            (dtype, vec![tokens, ranks * width])
        }
        Holds::Elements => (dtype, vec![tokens, width]),
        Holds::Residual(format) => {
            let streams = task.streams.iter().map(|streams| streams.count);
            (file_type(format), chain!([tokens], streams, [width]).collect())
        }
        Holds::Indices => (Dtype::U32, vec![tokens]),
        Holds::Quantized(quantizer) => quantized_layouts(quantizer, tokens, width, 0).0,
        Holds::Scales(quantizer) => {
            // The call writes no static scale, so the file gets the one that was given.
            if let Static(scale) = quantizer {
                bytes = scale.to_le_bytes().repeat(ranks);
            }
            quantized_layouts(quantizer, tokens, width, bytes.len() / ranks).1
        }
    };
    (dtype, [leading, shape].concat(), bytes)
}

/// The type and shape of one rank's quantised values, and of its scales. Scales with padding are flat.
fn quantized_layouts(
    quantizer: Quantizer,
    tokens: usize,
    hidden: usize,
    scale_bytes: usize,
) -> ((Dtype, Vec<usize>), (Dtype, Vec<usize>)) {
    let by_group = vec![tokens, hidden / quantizer.group_size(hidden)];
    let (fp8, fp4) =
        ((Dtype::F8_E4M3, vec![tokens, hidden]), (Dtype::U8, vec![tokens, hidden / 2]));
    match quantizer {
        PerToken | Bounded(_) => (fp8, (Dtype::F32, vec![tokens])),
        PerGroup(_) | PowersOfTwo(_) => (fp8, (Dtype::F32, by_group)),
        Static(_) | Columns(_) | PowerOfTwoColumns(_) => (fp8, (Dtype::F32, vec![scale_bytes / 4])),
        Packed(_) | Mxfp8Swizzled => (fp8, (Dtype::U8, vec![scale_bytes])),
        Nvfp4(_) => (fp4, (Dtype::F8_E4M3, by_group)),
        Swizzled(_) | Swizzled8x4(_) => (fp4, (Dtype::F8_E4M3, vec![scale_bytes])),
        Mxfp8 => (fp8, (Dtype::U8, by_group)),
        Mxfp4 => (fp4, (Dtype::U8, by_group)),
        Mxfp4Swizzled => (fp4, (Dtype::U8, vec![scale_bytes])),
        Int8 => ((Dtype::I8, vec![tokens, hidden]), (Dtype::F32, vec![tokens])),
    }
}
