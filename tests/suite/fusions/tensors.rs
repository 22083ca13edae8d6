//! A fusion's tensors on every rank's device, between guards, and the check of what a call did.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::time::Duration;

use allfuse::{Call, DeviceAddress, Input, Result, RmsNorm, Shape, Strides};
use allfuse_reference::{Fusion, Outputs, QuantizedBytes, Quantizer, Tensor};

use super::calls::{self, pattern, quantization};
use super::layout::{Case, Place, Placed, STRIDED};
use crate::rig::{Buffers, Download, GUARD_BYTES, Group, Home, POISON, Rank, aside, dtype};

/// Fills gaps. It is a huge number in every type, and not what a fault leaves.
pub const FILLER: u8 = 0x7b;
const OUTPUTS: [&str; 4] = ["total", "normed", "quantized", "scales"];

pub type Results = (Outputs, QuantizedBytes);
type ByName<T> = BTreeMap<&'static str, T>;

pub struct Tensors {
    case: Placed,
    omitted: Option<&'static str>,
    ranks: Vec<OnRank>,
}

struct OnRank {
    views: ByName<View>,
    buffers: Buffers<&'static str>,
}

/// Where a tensor lies, in bytes. One that can have no stride is a single row.
#[derive(Clone, Copy)]
struct View {
    /// The name of the tensor between whose guards this one lies.
    home: &'static str,
    start: usize,
    rows: usize,
    row: usize,
    stride: usize,
}

impl View {
    fn rows(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.rows)
            .map(move |row| self.start + row * self.stride)
            .map(move |at| at..at + self.row)
    }

    /// These bytes between guards, with gaps after their rows.
    fn image(self, bytes: &[u8]) -> Vec<u8> {
        let end = self.start + self.rows * self.stride;
        let mut image = vec![POISON; (end + GUARD_BYTES).next_multiple_of(16)];
        image[self.start..end].fill(FILLER);
        for (index, row) in self.rows().enumerate() {
            image[row].copy_from_slice(&bytes[index * self.row..][..self.row]);
        }
        image
    }
}

impl Tensors {
    pub fn new(group: &Group, case: &impl Case) -> Self {
        let mut tensors = aside(case.fusion().problem.inputs[0].len(), || {
            let bare =
                Self { case: case.laid_out(case.layout()), omitted: None, ranks: Vec::new() };
            Self { ranks: (0..group.size()).map(|rank| bare.lay_out(rank)).collect(), ..bare }
        });
        group.ranks.iter().for_each(|rank| tensors.ranks[rank.index].buffers.upload(rank));
        tensors
    }

    /// Undoes a call whose outputs have been read. Reading has shown that it wrote no other buffer.
    pub fn restore_outputs(&mut self) {
        for OnRank { views, buffers } in &mut self.ranks {
            buffers.restore(OUTPUTS.iter().filter_map(|name| Some(views.get(name)?.home)));
        }
    }

    /// Leaves an output out of the call, so it must stay as it is.
    pub fn without(self, output: &'static str) -> Self {
        Self { omitted: Some(output), ..self }
    }

    pub fn shape(&self) -> Shape {
        let problem = &self.case.fusion.problem;
        Shape::new(problem.tokens(), problem.hidden, dtype(problem.format()))
    }

    /// The address and size of a tensor with its guards, which is a whole number of packs.
    pub fn guarded(&self, rank: usize, name: &str) -> (DeviceAddress, usize) {
        let OnRank { views, buffers } = &self.ranks[rank];
        (buffers.address(views[name].home), buffers.bytes(views[name].home))
    }

    pub fn poison(&mut self, name: &str) {
        self.ranks.iter_mut().for_each(|rank| rank.buffers.poison(rank.views[name].home));
    }

    /// Queues a kernel that lets the next one start, and later copies a twin's tensor over this one.
    pub fn copy_late(&self, twin: &Self, rank: &Rank, name: &str) -> Result<()> {
        let [(from, _), (to, bytes)] = [twin, self].map(|set| set.guarded(rank.index, name));
        rank.copy_late(from, to, bytes, Duration::from_millis(1))
    }

    pub fn has(&self, name: &str) -> bool {
        self.ranks[0].views.contains_key(name)
    }

    pub fn call(&self, rank: usize) -> Call {
        self.call_with(rank, &[])
    }

    /// The call with some tensors at other addresses.
    pub fn call_with(&self, rank: usize, moved: &[(&str, DeviceAddress)]) -> Call {
        self.call_by(rank, moved, Call::fused)
    }

    /// As `call_with`, but a call that has a norm is made by another constructor.
    pub fn call_by(
        &self,
        rank: usize,
        moved: &[(&str, DeviceAddress)],
        with_norm: impl Fn(Shape, Input, RmsNorm) -> Call,
    ) -> Call {
        let find = |name: &str| match moved.iter().find(|(moved, _)| *moved == name) {
            Some(&(_, address)) => Some(address),
            None if self.omitted == Some(name) => None,
            None => self.has(name).then(|| self.address(rank, name)),
        };
        let input = calls::input(&self.case.fusion, rank, &find);
        let streams = calls::streams(&self.case.fusion, &find);
        let call = match (calls::norm(&self.case.fusion, &find), streams) {
            (None, None) => Call::all_reduce(self.shape(), input, find("total").unwrap()),
            (None, Some(streams)) => Call::hyper_connected(self.shape(), input, streams),
            (Some(norm), _) => with_norm(self.shape(), input, norm),
        };
        let call = self.case.layout.gaps.map_or(call, |_| call.strides(self.strides(rank)));
        let call = if self.case.fusion.has_int8_wire { call.int8_wire() } else { call };
        find("bias").into_iter().fold(call, Call::bias)
    }

    pub fn address(&self, rank: usize, name: &str) -> DeviceAddress {
        self.address_of_row(rank, name, 0)
    }

    pub fn address_of_row(&self, rank: usize, name: &str, row: usize) -> DeviceAddress {
        let View { start, stride, .. } = self.ranks[rank].views[name];
        self.guarded(rank, name).0 + (start + row * stride) as u64
    }

    /// Returns the outputs, which must match the reference with the same bits on every rank.
    pub fn verify(&self) -> Results {
        let (fusion, results @ (outputs, bytes)) = (&self.case.fusion, &self.read(0));
        let check = || fusion.solve().check(outputs).and(fusion.check_quantized(outputs, bytes));
        let verdict = aside(self.elements(), check);
        verdict.unwrap_or_else(|mismatch| panic!("{}: {mismatch}", self.describe()));
        self.assert_gave(results, "the automatic plan");
        results.clone()
    }

    pub fn assert_gave(&self, (outputs, bytes): &Results, how: impl Display) {
        for rank in 0..self.ranks.len() {
            let (found, found_bytes) = self.read(rank);
            let is_same = found.same_bits(outputs) && found_bytes == *bytes;
            assert!(is_same, "{}: rank {rank} differs with {how}", self.describe());
        }
    }

    /// Returns one rank's outputs. Every other byte must be as it was staged.
    pub fn read(&self, rank: usize) -> Results {
        let found = self.ranks[rank].buffers.download();
        aside(self.elements(), || self.outputs_in(rank, found))
    }

    fn outputs_in(&self, rank: usize, mut found: Download) -> Results {
        let (OnRank { views, buffers }, mut written) = (&self.ranks[rank], ByName::new());
        for name in OUTPUTS.into_iter().filter(|&name| self.omitted != Some(name)) {
            let Some(view) = views.get(name) else { continue };
            written.insert(name, buffers.take_output(&mut found, view.home, view.rows()));
        }
        if let Some(name) = buffers.stray_write(&found) {
            panic!("{}: a stray write at {name}", self.describe());
        }
        let mut tensor = |name, format| Some(Tensor::from_bytes(format, written.remove(name)?));
        let problem = &self.case.fusion.problem;
        let total = tensor("total", problem.total_format());
        let normed = tensor("normed", problem.format());
        let [values, scales] =
            ["quantized", "scales"].map(|it| written.remove(it).unwrap_or_default());
        (Outputs { total, normed }, QuantizedBytes { values, scales })
    }

    pub fn describe(&self) -> String {
        let (ranks, Placed { fusion, layout }) = (self.ranks.len(), &self.case);
        let (shape, pattern) = (self.shape(), pattern(&self.case));
        format!("{ranks} ranks, {shape}, {pattern}, {:?}, {layout:?}", fusion.quantizer)
    }

    /// The strides of the tensors that have gaps. The others keep their defaults.
    fn strides(&self, rank: usize) -> Strides {
        let problem = &self.case.fusion.problem;
        let (element, sum) = (problem.format().bytes(), problem.total_format().bytes());
        let has_residual = problem.norm.is_some() || self.case.fusion.streams.is_some();
        let total = if has_residual { Strides::residual_out } else { Strides::output };
        let setters: [(_, _, fn(_, _) -> _); STRIDED.len()] = [
            ("input", element, Strides::input),
            ("shared", element, Strides::shared_expert),
            ("residual", sum, Strides::residual_in),
            ("total", sum, total),
            ("normed", element, Strides::output),
            ("quantized", 1, Strides::quantized),
        ];
        setters.into_iter().fold(Strides::default(), |strides, (name, size, set)| {
            let view = self.ranks[rank].views.get(name).filter(|view| view.stride != view.row);
            view.map_or(strides, |view| set(strides, view.stride / size))
        })
    }

    fn is_registered(&self, name: &str) -> bool {
        self.case.layout.registered && name == "input"
    }

    /// A rank's tensors, which are yet to be uploaded.
    fn lay_out(&self, rank: usize) -> OnRank {
        let contents = self.contents(rank);
        let views = self.views(&contents);
        let part = |(&name, bytes): (&&'static str, &Vec<u8>)| {
            let home = if self.is_registered(name) { Home::Registered } else { Home::Any };
            (views[name].home == name).then(|| (name, home, views[name].image(bytes)))
        };
        OnRank { buffers: Buffers::new(contents.iter().filter_map(part)), views }
    }

    fn views(&self, contents: &ByName<Vec<u8>>) -> ByName<View> {
        let Placed { fusion, layout } = &self.case;
        let addend = if fusion.experts.is_empty() { "input" } else { "shared" };
        let mut moves = match fusion.problem.norm {
            Some(_) => vec![("total", "residual"), ("normed", addend)],
            None if fusion.streams.is_some() => vec![("total", "residual")],
            None => vec![("total", addend)],
        };
        moves.retain(|(_, over)| layout.place != Place::Apart && contents.contains_key(over));
        let is_shared =
            |name| layout.place == Place::Between && moves.iter().any(|it| it.1 == name);
        let view = |(&name, bytes): (&&'static str, &Vec<u8>)| {
            // A registered input starts a page.
            let start = if self.is_registered(name) { 0 } else { GUARD_BYTES };
            let whole = View { home: name, start, rows: 1, row: bytes.len(), stride: bytes.len() };
            let Some(index) = STRIDED.iter().position(|&it| it == name) else {
                return (name, whole);
            };
            let (row, gap) = (self.row_bytes(name), layout.gaps.map_or(0, |gaps| 16 * gaps[index]));
            let stride = if gap == 0 { row } else { row.next_multiple_of(16) + gap };
            let stride = stride + if is_shared(name) { row } else { 0 };
            (name, View { rows: bytes.len() / row, row, stride, ..whole })
        };
        let mut views: ByName<_> = contents.iter().map(view).collect();
        for &(output, over) in &moves {
            let start = views[over].start + if is_shared(over) { views[over].row } else { 0 };
            views.insert(output, View { start, ..views[over] });
        }
        views
    }

    fn elements(&self) -> usize {
        self.shape().tokens * self.shape().hidden
    }

    fn row_bytes(&self, name: &str) -> usize {
        let Fusion { problem, streams, quantizer, .. } = &self.case.fusion;
        let streams = streams.as_ref().map_or(1, |streams| streams.count);
        match (name, quantizer) {
            ("quantized", &Some(by)) => {
                quantization(by).value_bytes(Shape::new(1, problem.hidden, self.shape().dtype))
            }
            ("residual" | "total", _) => streams * problem.hidden * problem.total_format().bytes(),
            _ => problem.hidden * problem.format().bytes(),
        }
    }

    /// What each of a rank's tensors holds before the call, without its gaps.
    fn contents(&self, rank: usize) -> ByName<Vec<u8>> {
        let Fusion { problem, experts, bias, streams, quantizer, .. } = &self.case.fusion;
        let (norm, experts, streams) = (problem.norm.as_ref(), experts.get(rank), streams.as_ref());
        let residual = norm.and_then(|norm| norm.residual.as_ref());
        let bytes = |tensor: Option<&Tensor>| tensor.map(|tensor| tensor.bytes().to_vec());
        let unwritten = |bytes| vec![self.case.layout.stale; bytes];
        let rows = |name| unwritten(problem.tokens() * self.row_bytes(name));
        let indices = experts.and_then(|experts| experts.indices.as_ref());
        let valid_rows = experts.and_then(|experts| experts.valid_rows);
        let quantization = quantizer.map(quantization);
        let contents = [
            ("input", bytes(Some(experts.map_or(&problem.inputs[rank], |experts| &experts.rows)))),
            ("indices", indices.map(|all| all.iter().flat_map(|row| row.to_le_bytes()).collect())),
            ("valid_rows", valid_rows.map(|count| count.to_le_bytes().into())),
            ("weights", bytes(experts.and_then(|experts| experts.weights.as_ref()))),
            ("shared", bytes(experts.and_then(|experts| experts.shared.as_ref()))),
            ("gate", bytes(experts.and_then(|experts| experts.gate.as_ref()))),
            ("bias", bytes(bias.as_ref())),
            ("weight", bytes(norm.map(|norm| &norm.weight))),
            ("pre_weight", bytes(norm.and_then(|norm| norm.forms.pre_weight.as_ref()))),
            ("norm_bias", bytes(norm.and_then(|norm| norm.forms.bias.as_ref()))),
            ("residual", bytes(residual.or(streams.map(|streams| &streams.residual)))),
            ("post", bytes(streams.map(|streams| &streams.post))),
            ("comb", bytes(streams.map(|streams| &streams.comb))),
            ("pre", bytes(streams.and_then(|streams| streams.pre.as_ref()))),
            ("scale", quantizer.and_then(Quantizer::given_scale).map(|s| s.to_le_bytes().into())),
            ("normed", norm.map(|_| rows("normed"))),
            ("total", Some(rows("total"))),
            ("quantized", quantization.map(|_| rows("quantized"))),
            ("scales", quantization.map(|kind| unwritten(kind.scale_bytes(self.shape())))),
        ];
        contents.into_iter().filter_map(|(name, bytes)| Some((name, bytes?))).collect()
    }
}
