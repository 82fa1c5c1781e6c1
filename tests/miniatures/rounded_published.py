"""What a published model predicts in FP32 when only what is quantised is rounded. Needs torch."""

from functools import partial

import torch
from transformers import AttentionInterface, AutoModelForCausalLM

from tests.miniatures.layouts import fp8_when_converted
from tests.miniatures.make_quantised import round_activations, round_cached
from tests.miniatures.reference import score


def load_with_cache(folder, cache):
    """Under scales of 1, and for one whole sequence at a time."""

    def attend(_module, queries, keys, values, _mask, scaling, **_options):
        keys, values = (round_cached(part.bfloat16(), cache, 1) for part in (keys, values))
        mixed = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=scaling, enable_gqa=True
        )
        return mixed.transpose(1, 2), None

    AttentionInterface.register(f"{cache}_cache", attend)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation=f"{cache}_cache"
    ).eval()


@torch.inference_mode()
def likeliest_tokens(folder, cache, prompts, count):
    """For each prompt and each token but its last: the likeliest next ids, with their logprobs."""
    model = load_with_cache(folder, cache)
    answers = []
    for prompt in prompts:
        hidden = model.model(torch.tensor([prompt[:-1]]), use_cache=False).last_hidden_state[0]
        rows = []
        for part in hidden.split(256):
            logprobs, ids = model.lm_head(part).log_softmax(-1).topk(count)
            rows += map(dict, map(zip, ids.tolist(), logprobs.tolist()))
        answers.append(rows)
    return answers


def multiply_in_fp8(weight, values):
    return round_activations(values.bfloat16(), "per-token", None) @ weight.T


@torch.inference_mode()
def perplexity_in_fp8(folder, prompts):
    """With weights and activations as --quantization fp8 has them. The model has no biases."""
    model = load_with_cache(folder, "bfloat16")
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            _, weight = fp8_when_converted(module.weight.detach().numpy(), None)
            module.forward = partial(multiply_in_fp8, torch.from_numpy(weight))
    return torch.cat([score(model, prompt)[0] for prompt in prompts]).mean().neg().exp().item()
