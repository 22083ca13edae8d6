"""Compares `allfuse run` with models of one layer in Transformers: see docs/patterns.md."""

from unittest import mock

import torch
import transformers
from program import run, run_files

RANKS, TOKENS, HIDDEN = 2, 64, 4096
LLAMA, GEMMA, LAYER = "--round-before-weight", "--weight-bias 1", "--norm layer"
# A model, its flags, and what it keeps in f32.
CASES = [
    ("llama", "", ""),
    ("llama", LLAMA, ""),
    ("qwen3", LLAMA, ""),
    ("gemma2", GEMMA, ""),
    ("gemma3_text", GEMMA, ""),
    ("gemma4_text", "--residual-scale 0.625", ""),
    ("glm4", LLAMA, ""),
    ("granite", f"{LLAMA} --multiplier 0.22", ""),
    ("minicpm3", f"{LLAMA} --multiplier 1.4", ""),
    ("starcoder2", LAYER, ""),
    ("phi", LAYER, ""),
    ("cohere", LAYER, ""),
    ("olmo2", "", ""),
    ("olmo2", "", "weights"),
    ("cohere", LAYER, "weights"),
    ("llama", "", "residual"),
    ("gemma3_text", GEMMA, "residual"),
]
EXTRAS = {
    "gemma4_text": {"hidden_size_per_layer_input": 0},
    "deepseek_v4": {"n_routed_experts": 8, "num_key_value_heads": 1},
    "mamba2": {"expand": 1, "num_heads": 32, "n_groups": 1},
}


def build(name, dtype):
    usual = dict(
        hidden_size=HIDDEN, num_hidden_layers=1, num_attention_heads=32, num_key_value_heads=32,
        head_dim=128, intermediate_size=64, vocab_size=8, pad_token_id=0, bos_token_id=1, eos_token_id=2,
        residual_multiplier=0.22, scale_depth=1.4,
        num_experts=16, moe_intermediate_size=64, shared_expert_intermediate_size=64,
    )
    config = transformers.AutoConfig.for_model(name, **usual | EXTRAS.get(name, {}))
    model = transformers.AutoModel.from_config(config, dtype=dtype).eval()
    for path, values in model.named_parameters():
        if "norm" in path or "bias" in path:
            values += torch.randn(values.shape) / 4
    return model


def compare_norm(name, flags, wide, dtype):
    """The layer's attention gives zeros and its MLP the ranks' sum, so the rest is what is fused."""
    stream = torch.float32 if wide == "residual" else dtype
    model, tensors = build(name, stream), {"input": torch.randn(RANKS, TOKENS, HIDDEN).to(dtype)}
    layer, last = model.layers[0], getattr(model, "norm", None) or model.final_layernorm
    before = getattr(layer, "post_feedforward_layernorm", getattr(layer, "post_mlp_layernorm", None))
    if wide == "weights":
        for norm in filter(None, [last, before]):
            norm.weight.data = norm.weight.float() + torch.randn(HIDDEN) / 64
    bias = getattr([it for it in layer.mlp.children() if isinstance(it, torch.nn.Linear)][-1], "bias")
    total = tensors["input"].float().sum(0).to(stream) + (0 if bias is None else bias)
    optional = {"bias": bias, "pre-weight": before and before.weight, "norm-bias": getattr(last, "bias", None)}
    for flag, tensor in optional.items():
        if tensor is not None:
            flags, tensors[flag] = f"{flags} --{flag} {flag}", tensor
    getattr(layer, "layer_scalar", torch.empty(0)).fill_(0.625)
    seen = {}
    layer.self_attn.register_forward_hook(lambda _, __, out: (torch.zeros_like(out[0]), *out[1:]))
    layer.mlp.register_forward_hook(lambda *_: total[None])
    layer.register_forward_hook(lambda _, args, out: seen.update(read=args[0][0], written=out[0]))
    normed = model(inputs_embeds=torch.randn(1, TOKENS, HIDDEN).to(stream)).last_hidden_state[0]
    eps = getattr(last, "eps", None) or last.variance_epsilon
    ours = run(f"{flags} --eps {eps}", weight=last.weight, residual=seen["read"], **tensors)
    return distance(ours["residual"][0], seen["written"]), distance(ours["normed"][0], normed.to(dtype))


def compare_split_norm(dtype):
    norm, queries = build("olmo2", dtype).layers[0].self_attn.q_norm, torch.randn(TOKENS, HIDDEN).to(dtype)
    flags = f"--collective split-norm --eps {norm.variance_epsilon}"
    ours = run(flags, input=torch.stack(queries.chunk(RANKS, 1)), weight=norm.weight)
    return distance(torch.cat(list(ours["normed"]), 1), norm(queries))


def compare_unequal_widths(dtype):
    """Five ranks cannot have equal shares of 32 heads."""
    norm, queries = build("minimax_m2", dtype).layers[0].self_attn.q_norm, torch.randn(TOKENS, HIDDEN).to(dtype)
    files = [{"input": own} for own in queries.split([128 * heads for heads in [7, 7, 6, 6, 6]], 1)]
    files[0]["weight"] = norm.weight
    ours = run_files(f"--collective split-norm {LLAMA} --eps {norm.variance_epsilon}", files)
    return distance(ours["normed"], norm(queries))


def compare_gate(dtype):
    norm, (x, z) = build("mamba2", dtype).layers[0].mixer.norm, torch.randn(2, TOKENS, HIDDEN).to(dtype)
    flags = f"--collective split-norm --gate z {LLAMA} --eps {norm.variance_epsilon}"
    ours = run(flags, input=torch.stack(x.chunk(RANKS, 1)), z=torch.stack(z.chunk(RANKS, 1)), weight=norm.weight)
    return distance(torch.cat(list(ours["normed"]), 1), norm(x, z))


def compare_streams(dtype, layer_dtype):
    """The layer's attention gives the ranks' sum, and its MLP sees the norm. Both sides get the layer's coefficients."""
    layer, seen = build("deepseek_v4", layer_dtype).layers[0], {}
    inputs, streams = torch.randn(RANKS, TOKENS, HIDDEN).to(dtype), torch.randn(TOKENS, 4, HIDDEN).to(dtype)
    layer.self_attn.forward = lambda **_: (inputs.float().sum(0).to(dtype).to(layer_dtype)[None], None)
    layer.mlp.forward = lambda normed, **_: seen.setdefault("normed", normed)
    layer.attn_hc.register_forward_hook(lambda _, __, out: seen.update(post=out[0][0], comb=out[1][0]))
    layer.ffn_hc.register_forward_pre_hook(lambda _, args: seen.update(streams=args[0][0]))
    # The layer does not return `pre`, which is its third sigmoid.
    with mock.patch("torch.sigmoid", wraps=torch.sigmoid) as sigmoid:
        layer(streams.to(layer_dtype)[None])
    pre, norm = sigmoid.call_args_list[2].args[0][0].sigmoid() + layer.ffn_hc.hc_eps, layer.post_attention_layernorm
    ours = run(
        f"--streams --eps {norm.variance_epsilon}",
        input=inputs, residual=streams, post=seen["post"], comb=seen["comb"], pre=pre, weight=norm.weight,
    )
    residual = distance(ours["residual"][0].flatten(0, 1), seen["streams"].flatten(0, 1).to(dtype))
    return f"residual {residual}; normed {distance(ours['normed'][0], seen['normed'][0].to(dtype))}"


def compare_experts(dtype):
    """With the routed experts' sum as one row, which leaves only the gate; then with each one's row."""
    block, x = build("qwen2_moe", dtype).layers[0].mlp, torch.randn(TOKENS, HIDDEN).to(dtype)
    _, weights, chosen = block.gate(x)
    ones, shared, gate = torch.ones(TOKENS, 1, dtype=dtype), block.shared_expert(x), block.shared_expert_gate(x)
    each = torch.stack([block.experts(x, slot, ones) for slot in chosen.split(1, 1)], 1)
    for rows, factors in [(block.experts(x, chosen, weights), ones), (each.flatten(0, 1), weights)]:
        indices = torch.arange(len(rows), dtype=torch.int32).view(1, TOKENS, -1)
        ours = run(
            "--experts", expert_rows=rows[None], expert_indices=indices, expert_weights=factors.float()[None],
            shared_expert=shared[None], shared_gate=gate.T,
        )
        yield distance(ours["sum"][0], block(x[None])[0])


def distance(ours, theirs):
    """Terms may cancel, so an element below its row's root mean square is measured in ulps of that."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    epsilon, ours, theirs = torch.finfo(ours.dtype).eps, ours.double(), theirs.double()
    size = theirs.abs().maximum(theirs.square().mean(1, keepdim=True).sqrt())
    ulps = (ours - theirs).abs() / (size.log2().floor().exp2() * epsilon)
    return f"{(ours == theirs).double().mean():9.4%} equal, {ulps.max():.2f} ulp"


torch.set_grad_enabled(False)
print(f"PyTorch {torch.__version__}, Transformers {transformers.__version__}")
for dtype in [torch.bfloat16, torch.float16]:
    torch.manual_seed(0)
    print(f"\n{dtype}")
    for name, flags, wide in CASES:
        residual, normed = compare_norm(name, flags, wide, dtype)
        print(f"{name:12} {flags:40} {wide and 'f32':3} {wide:8} residual {residual}; normed {normed}")
    print("olmo2, split norm of the queries:", compare_split_norm(dtype))
    print("minimax_m2, the same on five ranks:", compare_unequal_widths(dtype))
    print("mamba2, split norm with a gate:", compare_gate(dtype))
    for layer_dtype in [dtype, torch.float32]:
        print(f"deepseek_v4 in {layer_dtype}:", compare_streams(dtype, layer_dtype))
    print("qwen2_moe, the gate: {}; the whole block: {}".format(*compare_experts(dtype)))
