"""transformers models and PEFT adapters, compared with pipelines."""

import base64
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

from conformance.case import LONG_TEXT, Case
from support import huggingface_models as tiny
from support.huggingface_models import POSITIONS, TEXTS
from support.items import b64

FEW_TOKENS = {"max_new_tokens": 4}
PICTURES = [b64(tiny.picture(*size)) for size in ((40, 30), (64, 48, "L", "JPEG"), (33, 70))]
IMAGES = {"items": PICTURES, "overlong": [b64(tiny.picture(1500, 8))], "empty": [""]}
QUESTIONS = {
    "items": [{"question": "who sang?", "context": f"{text} and a singer"} for text in TEXTS],
    "overlong": [
        {"question": "who?", "context": " ".join(TEXTS * 5)},
        {"question": LONG_TEXT, "context": "ada"},
    ],
    "empty": [{"question": "", "context": "ada"}, {"question": "who?", "context": ""}],
}
_PICKLE = "pytorch_model.bin"
_TAGS = {"id2label": dict(enumerate(["O", "B-PER", "I-PER", "B-LOC"]))}


def text(architecture, claimed=None, **settings):
    """With `claimed`, the tokenizer says that the model takes that many tokens."""
    return lambda _: tiny.text_model(
        architecture, claimed and tiny.tokenizer(limit=claimed), **settings
    )


def pipeline(task, ask=lambda run, item: run(item), limit=POSITIONS):
    def library(folder):
        run = transformers.pipeline(task, str(folder), device="cpu")
        if run.tokenizer is not None:
            run.tokenizer.model_max_length = limit
        return lambda item: ask(run, item)

    return library


def opened(item):
    return tiny.opened(base64.b64decode(item))


def _as_pickle(save):
    """Older releases of transformers saved a pickle."""

    def converted(root):
        weights = Path(save(root), "model.safetensors")
        torch.save(safetensors.torch.load(weights.read_bytes()), weights.with_name(_PICKLE))
        weights.unlink()
        return weights.parent

    return converted


def _classify(run, item):
    return run([item], truncation=True)[0]


def _continue(run, item):
    room = POSITIONS - len(run.tokenizer(item).input_ids)
    return run(item, do_sample=False, max_new_tokens=min(room, FEW_TOKENS["max_new_tokens"]))


def _rewriter(folder):
    """transformers 5 has no pipeline for these models."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    words = transformers.AutoTokenizer.from_pretrained(folder)

    def rewrite(item):
        tokens = words(item, truncation=True, max_length=POSITIONS, return_tensors="pt")
        (row,) = model.generate(**tokens, **FEW_TOKENS)
        return {"generated_text": words.decode(row, skip_special_tokens=True)}

    return rewrite


def _listener(root):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"abcdefghijklmnopqrstuvwxyz"]
    (root / "vocab.json").write_text(json.dumps({each: i for i, each in enumerate(letters)}))
    convolutions = {"conv_dim": [8, 8], "conv_stride": [8, 8], "conv_kernel": [8, 8]}
    return tiny.save(
        transformers.Wav2Vec2ForCTC,
        transformers.Wav2Vec2Config(**tiny.sizes(**convolutions)),
        transformers.Wav2Vec2FeatureExtractor(),
        transformers.Wav2Vec2CTCTokenizer(str(root / "vocab.json")),
    )


def _sound(samples):
    noise = np.random.default_rng(samples).integers(-9000, 9000, samples, np.int16)
    return b64(tiny.wav(noise.tobytes()))


def _transcribe(run, item):
    import soundfile

    return run(soundfile.read(io.BytesIO(base64.b64decode(item)), dtype="float32")[0])


def _lora(architecture, task, beside_base=False):
    def save(root):
        import peft

        base = shutil.move(tiny.text_model(architecture), root / "base")
        model = getattr(transformers, architecture).from_pretrained(base)
        config = peft.LoraConfig(task_type=task, r=4, lora_alpha=32, init_lora_weights=False)
        folder = base if beside_base else root / "adapter"
        peft.get_peft_model(model, config).save_pretrained(folder)
        return folder

    return save


def _tuned(head, task, ask):
    def library(folder):
        import peft

        merged = getattr(peft, f"AutoPeftModel{head}").from_pretrained(folder).merge_and_unload()
        words = transformers.AutoTokenizer.from_pretrained(folder.parent / "base")
        run = transformers.pipeline(task, merged, tokenizer=words, device="cpu")
        return lambda item: ask(run, item)

    return library


_PLAIN = {
    "classifier": Case(
        "TextClassifier",
        text("BertForSequenceClassification", num_labels=3),
        pipeline("text-classification", _classify),
        items=[*TEXTS, {"text": "a good film", "text_pair": "it was not"}],
        overlong=[LONG_TEXT, {"text": LONG_TEXT, "text_pair": LONG_TEXT}],
    ),
    "tagger": Case(
        "TokenClassifier",
        text("BertForTokenClassification", **_TAGS),
        pipeline("token-classification"),
    ),
    "generator": Case(
        "TextGenerator",
        text("GPT2LMHeadModel"),
        pipeline("text-generation", _continue),
        parameters=FEW_TOKENS,
    ),
    "t5": Case(
        "TextToText",
        text("T5ForConditionalGeneration", initializer_factor=5.0),
        _rewriter,
        parameters=FEW_TOKENS,
    ),
    "image-classifier": Case(
        "ImageClassifier",
        lambda _: tiny.vision_model("ViTForImageClassification", num_labels=7),
        pipeline("image-classification", lambda run, item: run(opened(item))),
        **IMAGES,
    ),
    "speech": Case(
        "AnyPipeline",
        _listener,
        pipeline("automatic-speech-recognition", _transcribe),
        items=[_sound(4000), _sound(7000)],
        overlong=[_sound(16_000 * 61)],
        empty=["", _sound(0), _sound(3)],
        unused="masked_spec_embed",
    ),
}
# RoBERTa numbers its positions from after the padding token's id, so it takes fewer than it has.
_CLAIMING_TOO_MUCH = {
    "roberta-classifier": Case(
        "TextClassifier",
        text("RobertaForSequenceClassification", claimed=512),
        pipeline("text-classification", _classify, POSITIONS - 1),
    ),
    "roberta-tagger": Case(
        "TokenClassifier",
        text("RobertaForTokenClassification", claimed=POSITIONS, **_TAGS),
        pipeline("token-classification", limit=POSITIONS - 1),
    ),
    "roberta-fill-mask": Case(
        "AnyPipeline",
        text("RobertaForMaskedLM", claimed=512),
        pipeline("fill-mask"),
        items=["a [MASK] film", "[MASK] was not good but [MASK] was long"],
        overlong=[f"[MASK]{' film' * (POSITIONS - extra)}" for extra in (4, 3, 2, -600)],
    ),
    "gpt2": Case(
        "TextGenerator",
        text("GPT2LMHeadModel", claimed=512),
        pipeline("text-generation", _continue),
        overlong=["film " * (POSITIONS - extra) for extra in (6, 2, 0, -600)],
        parameters=FEW_TOKENS,
    ),
    "bart": Case(
        "TextToText",
        text("BartForConditionalGeneration", 512),
        _rewriter,
        parameters=FEW_TOKENS,
        unused="final_logits_bias",
    ),
}
_ADAPTERS = {
    "lora-alone": Case(
        "TextGenerator",
        _lora("LlamaForCausalLM", "CAUSAL_LM"),
        _tuned("ForCausalLM", "text-generation", _continue),
        parameters=FEW_TOKENS,
    ),
    "lora-beside-its-base": Case(
        "TextClassifier",
        _lora("BertForSequenceClassification", "SEQ_CLS", beside_base=True),
        _tuned("ForSequenceClassification", "text-classification", _classify),
        unused="^classifier",  # The adapter has a head of its own.
    ),
}
CASES = {
    **_PLAIN,
    "pickled-classifier": replace(
        _PLAIN["classifier"], save=_as_pickle(_PLAIN["classifier"].save), is_packed=False
    ),
    **{name: replace(case, is_packed=False) for name, case in _CLAIMING_TOO_MUCH.items()},
    **{
        name: replace(case, environment="sentence-transformers") for name, case in _ADAPTERS.items()
    },
    **{
        f"{name}-on-4": replace(case, environment="transformers4", is_packed=False)
        for name, case in (_PLAIN | _CLAIMING_TOO_MUCH).items()
    },
    # Only transformers 4 has this pipeline.
    "answerer": Case(
        "QuestionAnswerer",
        text("BertForQuestionAnswering"),
        pipeline("question-answering", lambda run, item: run(**item)),
        environment="transformers4",
        **QUESTIONS,
    ),
    "roberta-answerer": Case(
        "QuestionAnswerer",
        text("RobertaForQuestionAnswering", claimed=512),
        pipeline("question-answering", lambda run, item: run(**item), POSITIONS - 1),
        environment="transformers4",
        is_packed=False,
        **QUESTIONS,
    ),
}
