"""Drives a generator's stepper as the engine does, and says what `generate` gives alone."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from support.huggingface_models import edit_json, text_model, tokenizer
from surehand import TextGenerator, TextToText
from surehand.core.engine.stepper import stepper_of
from surehand.core.pieces import Done
from surehand.testing import Client

_SEQ2SEQ = {
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 16),
    "init_std": 0.5,
    "decoder_start_token_id": 3,
}
SIZES = {
    "LlamaForCausalLM": {"num_hidden_layers": 2, "num_key_value_heads": 1},
    "GPT2LMHeadModel": {},
    "MistralForCausalLM": {"num_hidden_layers": 2, "num_key_value_heads": 1, "sliding_window": 5},
    "T5ForConditionalGeneration": {"initializer_factor": 2.0, "tie_word_embeddings": False},
    "MarianMTModel": _SEQ2SEQ,
    "BartForConditionalGeneration": {},
    "M2M100ForConditionalGeneration": _SEQ2SEQ,
}


_WIDE_HEADS = {"hidden_size": 32, "head_dim": 16, "num_hidden_layers": 2, "num_key_value_heads": 1}
_NEAR = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6}
_DEEP_T5 = {"num_hidden_layers": 2, "num_decoder_layers": 2, "initializer_factor": 1.5, **_NEAR}
ONNX_SIZES = {
    "LlamaForCausalLM": {
        **_WIDE_HEADS,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 100.0},
    },
    "MistralForCausalLM": {**_WIDE_HEADS, "sliding_window": None, "hidden_act": "gelu"},
    "Qwen2ForCausalLM": _WIDE_HEADS,
    "Qwen3ForCausalLM": _WIDE_HEADS,
    "T5ForConditionalGeneration": {**_DEEP_T5, "tie_word_embeddings": True},
    "MT5ForConditionalGeneration": {**_DEEP_T5, "d_kv": 8, "d_ff": 16, "decoder_start_token_id": 0},
}
"""What makes a tiny model of each architecture fit for ONNX Runtime."""


def load(architecture, cls=None, sizes=None, words=None, settings=None, **generation):
    """A handler, in torch unless given `settings`. `generation` goes into its saved config."""
    is_decoder = "LM" in architecture
    words = words or tokenizer(framed=not is_decoder)
    folder = Path(text_model(architecture, words, **SIZES.get(architecture, {}) | (sizes or {})))
    edit_json(folder / "generation_config.json", _from_model_config=False, **generation)
    settings = {"runtime": "eager"} if settings is None else settings
    return Client(cls or (TextGenerator if is_decoder else TextToText), folder, **settings).handler


def alone(handler, text, **parameters):
    """The tokens that `generate` returns for this text."""
    ids = torch.tensor([handler.preprocess(text).tokens["input_ids"]])
    mask = torch.ones_like(ids)
    return handler.model.generate(ids, attention_mask=mask, **parameters)[0].tolist()


@dataclass(eq=False)
class Item:
    state: object
    pieces: list = field(default_factory=list)
    end: object = None

    @property
    def tokens(self):
        if isinstance(self.end, Exception):
            raise self.end
        return self.end.answer.sequences[0]


class Steps:
    def __init__(self, handler):
        self.handler, self.stepper, self.running = handler, stepper_of(handler), []

    def start(self, text, **parameters):
        assert self.stepper.takes(parameters)
        item = Item(self.stepper.start(self.handler.preprocess(text), parameters))
        self.running.append(item)
        return item

    def step(self, items=None):
        items = items or list(self.running)
        for item, result in zip(items, self.stepper.step([each.state for each in items])):
            piece = result
            if isinstance(result, (Done, Exception)):
                item.end, piece = result, getattr(result, "piece", None)
                self.leave(item)
            if piece is not None:
                item.pieces.append(piece)

    def leave(self, item):
        self.running.remove(item)
        self.stepper.release(item.state)

    def finish(self):
        for _ in range(1000):
            if not self.running:
                return
            self.step()
        raise AssertionError("the items never end")

    def run(self, text, **parameters):
        item = self.start(text, **parameters)
        self.finish()
        return item
