"""Writes the references of the miniatures that take images, from transformers with its own
processor:

python -m tests.miniatures.make_vision [FAMILY...]
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)
from transformers.image_utils import load_image

from tests.miniatures import vision
from tests.miniatures.reference import rounded, write_reference

NEW_TOKENS = 18


def process(folder, messages):
    processor = Qwen3VLProcessor(
        image_processor=AutoImageProcessor.from_pretrained(folder),
        tokenizer=AutoTokenizer.from_pretrained(folder),
        video_processor=Qwen3VLVideoProcessor(),
        chat_template=vision.CHAT_TEMPLATE,
    )
    parts = [part for message in messages for part in message["content"] if "image_url" in part]
    images = [load_image(part["image_url"]["url"]) for part in parts]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=[text], images=images or None, return_tensors="pt")


def logprobs_after(model, inputs, generated):
    """Of every token that could follow each position."""
    more = torch.tensor([generated], dtype=torch.long)
    extended = dict(inputs) | {
        "input_ids": torch.cat([inputs["input_ids"], more], 1),
        "attention_mask": None,
        "mm_token_type_ids": torch.cat([inputs["mm_token_type_ids"], 0 * more], 1),
    }
    model.model.rope_deltas = None
    return model(**extended, use_cache=False).logits[0].float().log_softmax(-1)


def make_case(exact, coarse, inputs):
    """Placeholders are not generated, since transformers would take them for images."""
    placeholders = [exact.config.image_token_id, exact.config.video_token_id]
    output = exact.generate(
        **inputs, max_new_tokens=NEW_TOKENS, do_sample=False, suppress_tokens=placeholders
    )
    prompt, generated = output[0, :-NEW_TOKENS].tolist(), output[0, -NEW_TOKENS:].tolist()
    fp32, bf16 = (logprobs_after(model, inputs, generated[:-1]) for model in (exact, coarse))
    best = fp32[-NEW_TOKENS:].index_fill(1, torch.tensor(placeholders), -torch.inf).topk(2).values
    return {
        "prompt": prompt,
        "generated": generated,
        "margins": rounded(best[:, 0] - best[:, 1]),
        "fp32": rounded(fp32.gather(1, output[0, 1:, None])[:, 0]),
        "bf16": rounded(bf16.gather(1, output[0, 1:, None])[:, 0]),
    }


@torch.inference_mode()
def make(family, folder):
    vision.write_settings(folder, family)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    vision.write_json(vision.REFERENCES / f"{family}.shapes.json", shapes)
    vision.write_checkpoint(folder, family)
    exact, coarse = (
        AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).eval()
        for dtype in (torch.float32, torch.bfloat16)
    )
    cases = [make_case(exact, coarse, process(folder, chat)) for chat in vision.conversations()]
    write_reference(vision.REFERENCES / f"{family}.jsonl", cases)


if __name__ == "__main__":
    vision.REFERENCES.mkdir(exist_ok=True)
    for name in sys.argv[1:] or vision.FAMILIES:
        with tempfile.TemporaryDirectory() as temporary:
            make(name, Path(temporary))
