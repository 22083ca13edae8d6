"""Gives the quantised outputs of `allfuse run` to PyTorch's GEMMs on a Hopper GPU: see docs/patterns.md."""

import torch
from program import run
from torch.nn.functional import ScalingType, scaled_mm

TOKENS, HIDDEN, GROUP = 128, 1024, 128


def check(flags, times_transpose):
    """Tokens and groups differ in magnitude, so a scale in the wrong place would show."""
    torch.manual_seed(0)
    weight = torch.randn(HIDDEN) * torch.randint(-2, 3, [HIDDEN // GROUP]).exp2().repeat_interleave(GROUP)
    rows = torch.randn(2, TOKENS, HIDDEN) * torch.randn(TOKENS, HIDDEN // GROUP).exp().repeat_interleave(GROUP, 1)
    ours = run(f"--quant {flags}", "cuda", input=rows.bfloat16(), weight=weight.bfloat16())
    y, values, scales = (ours[name][0].cuda() for name in ["normed", "quantized", "scales"])
    exact = y.float() @ y.float().T
    error = (times_transpose(values, scales) - exact).norm() / exact.norm()
    print(f"{flags:42} a relative error of {error:.2%}")
    assert error < 0.05


def fp8(values, left, right, kind):
    return scaled_mm(values, values.T, left, kind, right, kind, output_dtype=torch.bfloat16).float()


def by_token(values, scales):
    return fp8(values, scales[:, None], scales[None], ScalingType.RowWise)


def by_group(values, scales):
    columns = scales.as_strided([TOKENS, HIDDEN // GROUP], [1, TOKENS])
    return fp8(values, columns, columns, ScalingType.BlockWise1x128)


print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
check("fp8-token", by_token)
check("int8-token", lambda values, scales: torch._int_mm(values, values.T) * scales[:, None] * scales[None])
check("fp8-group-columns", by_group)
check("fp8-group-columns --power-of-two-scales", by_group)
