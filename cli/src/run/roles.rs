//! Which of a file's tensors plays which role in the call, and the flags that set the norm's form.

use allfuse::fixture::{Operand, Part, Stages};
use allfuse_reference::{Format, Forms, Norm, Tensor};
use anyhow::{Result, ensure};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use strum::{Display, IntoStaticStr, VariantArray};

use super::names::list;
use super::rows::{Rows, check_row, check_type};
use crate::task::{Kind, Task};

/// A role's name is its flag, if it has one, and the default name of its tensor.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Display, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    Input,
    Residual,
    Weight,
    Bias,
    #[strum(serialize = "pre-weight")]
    PreWeight,
    #[strum(serialize = "norm-bias")]
    NormBias,
    ExpertRows,
    ExpertIndices,
    ExpertWeights,
    ValidRows,
    SharedExpert,
    SharedGate,
    Post,
    Comb,
    Pre,
    Gate,
}

/// The tensors that all ranks have in common: each one's role, its operand, and the stage that it needs.
const COMMON: [(Role, Operand, Stages); 5] = [
    (Role::Residual, Operand::ResidualIn, Stages::NORM),
    (Role::Weight, Operand::Weight, Stages::NORM),
    (Role::Bias, Operand::Bias, Stages::BIAS),
    (Role::PreWeight, Operand::PreWeight, Stages::PRE_NORM),
    (Role::NormBias, Operand::NormBias, Stages::LAYER_NORM),
];

impl Role {
    /// Whether a flag can name the role's tensor. Those of the experts and the streams have fixed names.
    pub fn has_flag(self) -> bool {
        matches!(self, Self::Input | Self::Gate) || COMMON.iter().any(|&(role, ..)| role == self)
    }

    /// Checks the type and shape of a common tensor. A row is as long as all of `widths` together.
    pub fn check(self, tensor: &TensorInfo, rows: &Rows, widths: &[usize]) -> Result<()> {
        let widest = if self == Self::Bias { rows.dtype } else { Dtype::F32 };
        check_type(tensor, &[widest, rows.dtype])?;
        if self == Self::Residual { rows.check_shape(tensor) } else { check_row(tensor, widths) }
    }

    /// Whether a tensor of this name may have been meant for the role.
    pub fn resembles(self, name: &str) -> bool {
        let synonyms: &[&str] = match self {
            Self::Input => &["x", "hidden"],
            Self::Residual => &["res", "resid", "skip", "shortcut"],
            Self::Weight => &["w", "gamma", "gain", "scale"],
            _ => &[],
        };
        let (name, own): (_, &str) = (name.to_lowercase(), self.into());
        let is_near =
            |word| synonyms.contains(&word) || strsim::osa_distance(word, own) <= own.len() / 4;
        name.contains(own) || name.split(|letter: char| !letter.is_alphabetic()).any(is_near)
    }

    /// Says how to choose among the `unread` tensors that resemble the role, if any does.
    pub fn suggest(self, unread: &[String]) -> Option<String> {
        let near: Vec<_> = unread.iter().filter(|name| self.resembles(name)).cloned().collect();
        (!near.is_empty()).then(|| format!("to use {}, name it with --{self}", list(&near)))
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Names {
    /// The name of each rank's input [default: input]
    #[arg(long, value_name = "NAME")]
    input: Option<String>,
    /// The name of the tensor that is added to the sum [default: residual, if there is one]
    #[arg(long, value_name = "NAME")]
    residual: Option<String>,
    /// The name of the norm's weight [default: weight, if there is one]
    #[arg(long, value_name = "NAME")]
    weight: Option<String>,
    /// Add this tensor [hidden] to the sum, once
    #[arg(long, value_name = "TENSOR")]
    bias: Option<String>,
    /// Normalise the sum with this weight [hidden] before the residual is added, as Gemma 2 does
    #[arg(long, value_name = "TENSOR")]
    pre_weight: Option<String>,
    /// Add this tensor [hidden] at the end of --norm layer
    #[arg(long, value_name = "TENSOR")]
    norm_bias: Option<String>,
    /// In place of `input` read `expert_rows` [ranks, rows, hidden], `expert_indices`
    /// [ranks, tokens, top_k], and any of `expert_weights`, `valid_rows`, `shared_expert` and
    /// `shared_gate`
    #[arg(long, conflicts_with = "input")]
    pub experts: bool,
    /// Hyper-connections: read `residual` [tokens, streams, hidden], and the F32 `post` [tokens, streams]
    /// and `comb` [tokens, streams, streams]. With `pre` [tokens, streams] a norm follows
    #[arg(long, conflicts_with_all = ["pre_weight", "multiplier", "residual_scale"])]
    pub streams: bool,
    /// In a split norm, multiply the input by the SiLU of this tensor, which has the input's shape
    #[arg(long, value_name = "TENSOR")]
    gate: Option<String>,
}

impl Names {
    /// The name that a flag gives to the role's tensor.
    pub fn given(&self, role: Role) -> Option<&str> {
        match role {
            Role::Input => self.input.as_deref(),
            Role::Residual => self.residual.as_deref(),
            Role::Weight => self.weight.as_deref(),
            Role::Bias => self.bias.as_deref(),
            Role::PreWeight => self.pre_weight.as_deref(),
            Role::NormBias => self.norm_bias.as_deref(),
            Role::Gate => self.gate.as_deref(),
            _ => None,
        }
    }

    /// The roles of the common tensors that a collective takes. Refuses a flag that names another.
    pub fn common_roles(&self, kind: Kind) -> Result<Vec<Role>> {
        let (collective, mut roles) = (kind.collective, Vec::new());
        for (role, operand, stage) in COMMON {
            let is_taken = kind.takes(stage | Stages::NORM) && kind.part(operand) != Part::Refused;
            let is_given = self.given(role).is_some();
            ensure!(is_taken || !is_given, "--collective {collective} takes no --{role}");
            roles.extend(is_taken.then_some(role));
        }
        Ok(roles)
    }

    /// Whether the tensor that has the role's own name may play it, although no flag says so.
    pub fn allows_default(&self, role: Role) -> bool {
        let is_on_request =
            COMMON.iter().any(|&(own, _, stage)| own == role && stage != Stages::NORM);
        !is_on_request && Role::VARIANTS.iter().all(|&other| self.given(other) != Some(role.into()))
    }
}

/// Gives a task the `common` tensors of the first file. If one of the norm's rows is f32, all are
/// widened, which changes no value.
pub fn add_common(task: &mut Task, common: impl Fn(Role) -> Option<Tensor>) {
    let mut rows = [Role::Weight, Role::PreWeight, Role::NormBias].map(&common);
    if rows.iter().flatten().any(|row| row.format() == Format::F32) {
        rows.iter_mut().flatten().for_each(|row| *row = row.to(Format::F32));
    }
    let [weight, pre_weight, bias] = rows;
    let (residual, forms) = (
        common(Role::Residual).filter(|_| task.streams.is_none()),
        Forms { pre_weight, bias, ..Forms::default() },
    );
    task.norm = weight.map(|weight| Norm { residual, forms, ..Norm::new(weight) });
    task.bias = common(Role::Bias);
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum NormKind {
    /// RMSNorm
    Rms,
    /// LayerNorm, with the population variance
    Layer,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct NormFlags {
    /// The norm that follows the add [default: rms]
    #[arg(long, value_enum)]
    norm: Option<NormKind>,
    /// Added to the mean square, or to the variance [default: 1e-5]
    #[arg(long, value_name = "E", allow_hyphen_values = true)]
    eps: Option<f32>,
    /// Added to each weight: 1 for Gemma [default: 0]
    #[arg(long, value_name = "B", allow_hyphen_values = true)]
    weight_bias: Option<f32>,
    /// Multiply the sum by this before the residual is added, as Granite does
    #[arg(long, value_name = "M", allow_hyphen_values = true)]
    multiplier: Option<f32>,
    /// Multiply the residual by this after the add, as Gemma 4 does
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    residual_scale: Option<f32>,
    /// Round before the weight too, as the Llama norm of Transformers does
    #[arg(long)]
    round_before_weight: bool,
}

impl NormFlags {
    pub fn apply(&self, Norm { eps, weight_bias, forms, .. }: &mut Norm) -> Result<()> {
        *eps = self.eps.unwrap_or(*eps);
        *weight_bias = self.weight_bias.unwrap_or(*weight_bias);
        (forms.multiplier, forms.residual_scale) = (self.multiplier, self.residual_scale);
        forms.is_layer_norm = self.norm == Some(NormKind::Layer);
        forms.rounds_before_weight = self.round_before_weight;
        ensure!(forms.is_layer_norm || forms.bias.is_none(), "--norm-bias is for --norm layer");
        let rounds_a_layer_norm = forms.is_layer_norm && forms.rounds_before_weight;
        ensure!(!rounds_a_layer_norm, "--round-before-weight is for --norm rms");
        Ok(())
    }

    /// The first of these flags that was given, to name where there is no norm.
    pub fn any_given(&self) -> Option<&'static str> {
        let flags = [
            ("--norm", self.norm.is_some()),
            ("--eps", self.eps.is_some()),
            ("--weight-bias", self.weight_bias.is_some()),
            ("--multiplier", self.multiplier.is_some()),
            ("--residual-scale", self.residual_scale.is_some()),
            ("--round-before-weight", self.round_before_weight),
        ];
        flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }
}
