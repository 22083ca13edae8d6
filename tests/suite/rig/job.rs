//! A problem, and how to make the call that solves it.

use std::fmt;
use std::time::Duration;

use allfuse::{Call, DeviceAddress, Plan, Release, RmsNorm, Shape, Strategy};
use allfuse_reference::{Format, Norm, Problem, Tensor};

use super::dtype;

/// A buffer that a job can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Input,
    Residual,
    Weight,
    Total,
    Normed,
}

/// Where an output goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Own,
    OverInput,
    OverResidual,
    /// Only the residual can be left out.
    Nowhere,
}

#[derive(Clone)]
pub struct Job {
    pub problem: Problem,
    pub strategy: Strategy,
    pub plan: Option<Plan>,
    pub pdl: bool,
    pub release: Release,
    /// Where the sum goes, or the new residual in a fused call.
    pub total: Place,
    pub normed: Place,
    /// Whether tensors lie between guard bytes, or fill their allocations for a memory checker.
    pub guarded: bool,
    /// Whether the input lies in registered memory.
    pub registered: bool,
    /// A rank that comes to the call this much after the others.
    pub straggler: Option<(usize, Duration)>,
}

impl Job {
    pub fn new(problem: Problem) -> Self {
        Self {
            problem,
            strategy: Strategy::Auto,
            plan: None,
            pdl: true,
            release: Release::Early,
            total: Place::Own,
            normed: Place::Own,
            guarded: true,
            registered: false,
            straggler: None,
        }
    }

    /// A plain all-reduce in which each rank sends its one value in every element.
    pub fn of_constants(format: Format, tokens: usize, hidden: usize, values: &[f32]) -> Self {
        let input = |&value| Tensor::from_values(format, vec![value; tokens * hidden]);
        Self::new(Problem { hidden, inputs: values.iter().map(input).collect(), norm: None })
    }

    /// Adds a norm whose weights are 1, without a residual.
    pub fn with_unit_norm(mut self) -> Self {
        let ones = Tensor::from_values(self.problem.format(), vec![1.0; self.problem.hidden]);
        self.problem.norm = Some(Norm::new(ones));
        self
    }

    pub fn with_norm(mut self, change: impl FnOnce(&mut Norm)) -> Self {
        change(self.problem.norm.as_mut().expect("a fused job"));
        self
    }

    pub fn plain(self) -> Self {
        Self { problem: self.problem.plain(), ..self }
    }

    pub fn using(&self, strategy: Strategy) -> Self {
        Self { strategy, ..self.clone() }
    }

    /// The call on buffers at these addresses.
    pub fn call(&self, address: impl Fn(Role) -> DeviceAddress) -> Call {
        let [total, normed] = self.destinations().map(|role| role.map(&address));
        let Some(values) = &self.problem.norm else {
            return self.configure(Call::all_reduce(
                self.shape(),
                address(Role::Input),
                total.unwrap(),
            ));
        };
        let norm = RmsNorm::new(address(Role::Weight), normed.unwrap());
        let norm = norm.eps(values.eps).weight_bias(values.weight_bias);
        let residual = values.residual.as_ref().map(|_| address(Role::Residual));
        let norm = residual.into_iter().fold(norm, RmsNorm::residual_in);
        let norm = total.into_iter().fold(norm, RmsNorm::residual_out);
        self.configure(Call::fused(self.shape(), address(Role::Input), norm))
    }

    /// The buffers that take the sum or residual, and the normalised rows.
    pub(super) fn destinations(&self) -> [Option<Role>; 2] {
        let role = |place, own| match place {
            Place::Own => Some(own),
            Place::OverInput => Some(Role::Input),
            Place::OverResidual => Some(Role::Residual),
            Place::Nowhere => None,
        };
        let normed = self.problem.norm.as_ref().and(role(self.normed, Role::Normed));
        [role(self.total, Role::Total), normed]
    }

    /// The call with this job's strategy or plan, and its way of launching.
    pub fn configure(&self, call: Call) -> Call {
        let call = call.strategy(self.strategy).pdl(self.pdl).release(self.release);
        self.plan.into_iter().fold(call, Call::plan)
    }

    /// This fused job, and each simpler pattern on the same input.
    pub fn patterns(&self) -> [Self; 4] {
        let no_residual = self.clone().with_norm(|norm| norm.residual = None);
        let norm_only = Self { total: Place::Nowhere, ..no_residual.clone() };
        [self.clone(), no_residual, norm_only, self.clone().plain()]
    }

    pub fn shape(&self) -> Shape {
        Shape::new(self.problem.tokens(), self.problem.hidden, dtype(self.problem.format()))
    }
}

/// Prints everything but the tensors' values.
impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { problem, strategy, plan, pdl, release, total, normed, straggler, .. } = self;
        write!(f, "{} ranks, {}, sum to {total:?}", problem.inputs.len(), self.shape())?;
        if let Some(Norm { residual, eps, weight_bias, .. }) = &problem.norm {
            let residual = residual.is_some();
            write!(f, ", norm to {normed:?} (residual {residual}, eps {eps}, bias {weight_bias})")?;
        }
        write!(f, ", {strategy}, plan {plan:?}, PDL {pdl}, {release:?}, straggler {straggler:?}")
    }
}
