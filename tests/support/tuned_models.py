"""Tiny PEFT adapters, SetFit classifiers and sparse encoders, saved by their own libraries."""

import tempfile
from pathlib import Path

import torch
import transformers

from support.huggingface_models import TEXTS, text_model

_SCRATCH = tempfile.TemporaryDirectory()


def new_folder():
    return Path(tempfile.mkdtemp(dir=_SCRATCH.name))


def lora(base, architecture, task_type=None, folder=None, config=(), **settings):
    """The folder of an adapter for `base`, and the tuned network as it was in training."""
    import peft

    torch.manual_seed(1)
    network = getattr(transformers, architecture).from_pretrained(base, **dict(config))
    settings = {"r": 2, "lora_alpha": 8, "init_lora_weights": False, **settings}
    tuned = peft.get_peft_model(network, peft.LoraConfig(task_type=task_type, **settings))
    for name, weight in tuned.named_parameters():
        if weight.requires_grad and "lora_" not in name:
            weight.data.normal_(std=0.5)
    folder = folder or new_folder()
    tuned.save_pretrained(folder)
    return Path(folder), tuned.eval().get_base_model()


def sentence_model():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(text_model("BertModel"), device="cpu")


def setfit(targets=(0, 1, 2, 0, 1), labels=("bad", "fair", "good"), **settings):
    """The folder of a SetFit model whose head was fitted to `targets`, one for each of TEXTS."""
    from setfit import SetFitModel

    body, folder = new_folder(), new_folder()
    sentence_model().save(str(body))
    torch.manual_seed(0)
    model = SetFitModel.from_pretrained(str(body), labels=labels and list(labels), **settings)
    if not model.has_differentiable_head:
        model.fit(TEXTS, list(targets), num_epochs=1)
    model.save_pretrained(str(folder))
    return folder


def sparse_encoder():
    from sentence_transformers import SparseEncoder

    folder = new_folder()
    SparseEncoder(text_model("BertForMaskedLM"), device="cpu").save(str(folder))
    return folder
