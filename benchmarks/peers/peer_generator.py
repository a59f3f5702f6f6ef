"""Greedy generation as it is usually written: one padded call of `generate` for each batch."""

from __future__ import annotations

from typing import Callable

import torch
import transformers


def load(folder: str, precision: str = "float32") -> Callable[[list[str], int], list[str]]:
    is_decoder = not transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    kind = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModelForSeq2SeqLM
    model = kind.from_pretrained(folder, dtype="float32" if precision == "int8" else precision)
    if precision == "int8":
        # These layers' inputs have a few huge channels, which int8 rounds worst.
        layers = {
            name: torch.ao.quantization.per_channel_dynamic_qconfig
            for name, layer in model.named_modules()
            if isinstance(layer, torch.nn.Linear) and not name.endswith((".wo", ".down_proj"))
        }
        model = torch.ao.quantization.quantize_dynamic(model, layers)
    side = "left" if is_decoder else "right"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)

    @torch.inference_mode()
    def generate(prompts: list[str], new_tokens: int) -> list[str]:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        rows = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
        start = inputs["input_ids"].shape[1] if is_decoder else 0
        return tokenizer.batch_decode(
            rows[:, start:], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    return generate
