"""Seeded checkpoints, and what transformers says of a checkpoint. Needs torch."""

import json
import math

import torch
from transformers import AutoConfig, AutoModelForCausalLM

LOGIT_SPREAD = 4


def seeded_tensor(name, shape, generator):
    """Values at which every step matters: sharp attention and logits, and no neutral norm."""
    noise = torch.randn(shape, generator=generator, device=generator.device)
    if name == "model.norm.weight":  # mixed signs, or a tied head would only repeat its input
        return (1 + 0.3 * noise) * noise.roll(1).sign()
    if name.endswith("norm.weight"):
        return 1 + 0.3 * noise
    if name.endswith("bias"):  # large ones in the residual would drown the input
        return (0.5 if name.endswith(("q_proj.bias", "k_proj.bias")) else 0.1) * noise
    gains = {"embed_tokens": LOGIT_SPREAD, "lm_head": LOGIT_SPREAD, "q_proj": 1.3, "k_proj": 1.3}
    return gains.get(name.split(".")[-2], 1) / math.sqrt(shape[-1]) * noise


def as_published(name, tensor):
    """transformers stacks a layer's experts, which checkpoints keep apart."""
    prefix, _, stack = name.partition(".experts.")
    if not stack:
        return {name: tensor}
    parts = stack.removesuffix("_proj").split("_")
    return {
        f"{prefix}.experts.{expert}.{part}_proj.weight": matrix.clone()
        for expert, matrices in enumerate(tensor)
        for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True)
    }


def seeded_weights(folder, seed, device="cpu"):
    """BF16 tensors for the config.json in `folder`, named and shaped by transformers."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    generator = torch.Generator(device).manual_seed(seed)
    weights = {}
    for name, parameter in model.named_parameters():
        weights |= as_published(
            name, seeded_tensor(name, parameter.shape, generator).bfloat16().cpu()
        )
    return weights


def separate_routes(weights, experts, seed):
    """Keeps each token's router logits apart, so that rounding never swaps two of its experts.

    One swap costs more than all other rounding, and would set the tolerance. So the first hidden
    dimensions hold evenly spaced values, in an order for each token; no layer writes to them, and
    each router reads them above all, in an order of its own.
    """
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in weights.items():
        if name.endswith("embed_tokens.weight"):
            orders = torch.rand(len(tensor), experts, generator=generator).argsort()
            tensor[:, :experts] = torch.linspace(-0.75, 0.75, experts)[orders]
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[:experts] = 0
        elif name.endswith(("o_proj.bias", "down_proj", "down_proj_bias")):  # outputs come last
            tensor[..., :experts] = 0
        elif name.endswith("post_attention_layernorm.weight"):
            tensor[:experts] = 1
        elif name.endswith(("mlp.gate.weight", "mlp.router.weight")):
            tensor *= 0.04
            tensor[range(experts), torch.randperm(experts, generator=generator)] = 3


def continue_greedily(model, prompt, count):
    tokens, cache, fresh = [], None, prompt
    for _ in range(count):
        output = model(torch.tensor([fresh], device=model.device), past_key_values=cache)
        cache, fresh = output.past_key_values, [int(output.logits[0, -1].argmax())]
        tokens += fresh
    return tokens


def score(model, tokens):
    """Each later token's log-probability, and the lead of the best token over the second."""
    ids = torch.tensor(tokens, device=model.device)
    logprobs = model(ids[None, :-1]).logits[0].float().log_softmax(-1)
    best = logprobs.topk(2).values
    return logprobs.gather(1, ids[1:, None])[:, 0], best[:, 0] - best[:, 1]


def rounded(values):
    return [round(value, 5) for value in values.tolist()]


@torch.inference_mode()
def make_reference(folder, prompts, new_tokens, device="cpu"):
    """For each prompt: its greedy continuation, and log-probabilities in FP32 and in BF16."""
    exact, coarse = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).eval()
        for dtype in (torch.float32, torch.bfloat16)
    )
    cases = []
    for prompt in prompts:
        generated = continue_greedily(exact, prompt, new_tokens)
        logprobs, margins = score(exact, prompt + generated)
        cases.append(
            {
                "prompt": prompt,
                "generated": generated,
                "margins": rounded(margins[-new_tokens:]),
                "fp32": rounded(logprobs),
                "bf16": rounded(score(coarse, prompt + generated)[0]),
            }
        )
    return cases


def write_reference(path, cases):
    path.write_text("".join(json.dumps(case, separators=(",", ":")) + "\n" for case in cases))
