//! The named comparisons. A suite does nothing but change the defaults of the other flags.

use clap::{Command, ValueEnum};

#[derive(Clone, Copy, ValueEnum)]
pub enum Suite {
    /// SGLang, FlashInfer and NCCL
    Peers,
    /// Through host memory: against a bare exchange, llama.cpp and the link's rate
    Host,
    /// A prefill's block on both transports: its GEMMs alone, with the call in turn, and in two bands
    Block,
    /// allfuse's sm_80 code against its sm_90 code, with PDL off
    Sm80,
    /// All-gather, reduce-scatter, broadcast and argmax against NCCL, and the sharded norm
    Collectives,
    /// The forms that models ask for against the fused call, and against SGLang's sandwich norm
    Forms,
    /// A late rank: the call, the work beside it and an abort, on both transports and beside NCCL
    Late,
}

/// A suite, a flag, and the flag's default in that suite. `peers` uses the flags' own defaults.
const DEFAULTS: [(&str, &str, &str); 29] = [
    (
        "host",
        "sides",
        "host,host-tuned,host-raw,host-int8,flagged,link-write,link-read,link-both,llama",
    ),
    ("host", "inputs", "real"),
    ("host", "ranks", "2,4"),
    ("host", "hidden", "4096"),
    ("host", "setting", "alone"),
    ("host", "pattern", "fused"),
    ("block", "sides", "allfuse,host,link-both,llama"),
    ("block", "inputs", "real"),
    ("block", "ranks", "2"),
    ("block", "hidden", "4096"),
    ("block", "tokens", "512,2048,8192"),
    ("block", "setting", "alone,block,block-in-turn,block-in-bands"),
    ("block", "pattern", "fused"),
    ("sm80", "sides", "sm80,sm90"),
    ("sm80", "pattern", "fused"),
    ("collectives", "sides", "allfuse,nccl-plain,nccl-window"),
    ("collectives", "setting", "alone"),
    ("collectives", "pattern", "fused,all-gather,reduce-scatter,broadcast,sharded-norm,argmax"),
    ("forms", "sides", "allfuse,sglang"),
    ("forms", "hidden", "7168"),
    ("forms", "tokens", "1,4,16"),
    ("forms", "setting", "layer"),
    ("forms", "pattern", FORMS),
    ("late", "sides", "allfuse,host,nccl"),
    ("late", "ranks", "2"),
    ("late", "hidden", "4096"),
    ("late", "tokens", "1,16,256,2048"),
    ("late", "setting", LATE),
    ("late", "pattern", "fused,plain"),
];

const LATE: &str = "in-step,late-3ms,late-30ms,beside-kernels,beside-upload,beside-download,abort";

/// The forms that models ask for, after the two calls that they are compared with.
const FORMS: &str = "fused,moe-finalize,valid-rows,shared-gate,f32-weights,f32-residual,\
    pre-norm,multiplier,layer-norm,round-before-weight,bias,strides,fp8-token-bounded,\
    fp8-group-columns,fp8-group-power-of-two,nvfp4-swizzled,nvfp4-8x4,mxfp8,mxfp8-swizzled,mxfp4,\
    mxfp4-swizzled,int8-token,hyper-connections";

pub fn with_defaults(command: Command) -> Command {
    DEFAULTS.into_iter().fold(command, |command, (suite, flag, default)| {
        command.mut_arg(flag, |flag| flag.default_value_if("suite", suite, default))
    })
}
