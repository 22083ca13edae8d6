"""Measures what the INT8 wire does to SmolLM2's perplexity: see docs/patterns.md."""

import argparse
from pathlib import Path

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, STEPS, WINDOW = 32, 90, 512


def over_int8_wire(addend: Tensor) -> Tensor:
    """Follows reference/src/int8_wire.rs, for rows of whole groups."""
    groups = addend.float().unflatten(-1, (-1, GROUP))
    largest = groups.abs().amax(-1, keepdim=True)
    # The scale has 16 bits, so it loses the low 15 of an f32 that has no sign.
    amax = (largest.view(torch.int32) >> 15 << 15).view(torch.float32)
    steps = (groups / amax * STEPS).clamp(-STEPS, STEPS).round()
    # The wire carries integers, which have no negative zero.
    steps = steps.where(amax > 0, 0).to(torch.int8).float()
    rounded = (steps * (1 / STEPS) * amax).where(largest.isfinite(), torch.nan)
    return rounded.flatten(-2).to(addend.dtype)


class Sharded(torch.nn.Module):
    """A linear layer without a bias, split over ranks along its input."""

    def __init__(self, weight: Tensor, ranks: int, has_wire: bool) -> None:
        super().__init__()
        # A GPU accumulates in f32 too, and many CPUs multiply bf16 slowly.
        self.shards = weight.float().tensor_split(ranks, -1)
        self.has_wire = has_wire

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(x.float().tensor_split(len(self.shards), -1), self.shards)
        addends = [linear(own, shard).bfloat16() for own, shard in pairs]
        if self.has_wire:
            addends = [over_int8_wire(addend) for addend in addends]
        # Tensor.sum would choose its own order, and allfuse adds in rank order.
        return sum(addends[1:], start=addends[0].float()).bfloat16()


def losses(windows: Tensor, ranks: int, has_wire: bool) -> Tensor:
    """Each window's mean loss. Its first token is only read."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.bfloat16
    )
    for path, layer in list(model.named_modules()):
        if path.endswith(("o_proj", "down_proj")):
            model.set_submodule(path, Sharded(layer.weight, ranks, has_wire))
        elif isinstance(layer, torch.nn.Linear):
            model.set_submodule(path, Sharded(layer.weight, 1, False))

    def loss(window: Tensor) -> Tensor:
        logits = model(window[None, :-1], use_cache=False).logits[0]
        return cross_entropy(logits.float(), window[1:])

    return torch.stack([loss(window) for window in windows]).double()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--tokens", type=int, default=16384, help="the most to predict")
    args = parser.parse_args()
    if min(args.ranks) < 1:
        parser.error("--ranks must be positive")
    try:
        text = args.text.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    count = min(args.tokens, len(tokens) - 1) // WINDOW
    if count < 2:
        parser.error(f"a standard error needs {2 * WINDOW} tokens to predict")
    windows = tokens.unfold(0, WINDOW + 1, WINDOW)[:count]

    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    print(f"PyTorch {torch.__version__}, Transformers {transformers.__version__}")
    print(f"{MODEL}, {count * WINDOW} tokens in {count} windows")
    for ranks in args.ranks:
        exact, lossy = losses(windows, ranks, False), losses(windows, ranks, True)
        without, with_wire = exact.mean().exp(), lossy.mean().exp()
        # A window's tokens are not independent, so the pairs are whole windows.
        # Perplexity is the exponential of the loss, so this error is a relative one.
        relative_error = (lossy - exact).std() / count**0.5
        print(
            f"{ranks} ranks: {without:.3f} without the wire, {with_wire:.3f} with it, "
            f"a difference of {with_wire - without:+.3f} "
            f"with a standard error of {with_wire * relative_error:.3f}"
        )


if __name__ == "__main__":
    main()
