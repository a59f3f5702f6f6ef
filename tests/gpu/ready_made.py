"""A tiny model and a request for each ready-made handler, and ways to watch one run."""

import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Callable, NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import surehand
from support import simple_models
from support.huggingface_models import TEXTS, picture, text_model, vision_model
from surehand.testing import Client

_SCRATCH = tempfile.TemporaryDirectory()
# Larger weights would magnify rounding until half precision fell back to float32.
MILD = {"initializer_range": 0.1}


class Case(NamedTuple):
    save: Callable
    items: Callable = lambda: TEXTS
    parameters: tuple = ()
    library: str = "transformers"


def _sentence_model():
    from sentence_transformers import SentenceTransformer

    folder = tempfile.mkdtemp(dir=_SCRATCH.name)
    SentenceTransformer(text_model("BertModel", **MILD), device="cpu").save(folder)
    return folder


def _torch_module(is_exported):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    folder, example = Path(tempfile.mkdtemp(dir=_SCRATCH.name)), (torch.ones(2, 3),)
    if is_exported:
        shapes = [{0: torch.export.Dim("rows", max=1024)}]
        program = torch.export.export(module, example, dynamic_shapes=shapes)
        torch.export.save(program, folder / "model.pt2")
    else:
        torch.jit.script(module).save(folder / "model.pt")
    return folder


def _text(architecture, **settings):
    return partial(text_model, architecture, **MILD | settings)


def _simple(make, *arguments, **keywords):
    return Case(
        lambda: make(*arguments, **keywords)[1],
        partial(simple_models.sentences, 2, 9, 20),
        library="simpletransformers",
    )


def _trained(name, architecture, head=""):
    return simple_models.trained(name, architecture, simple_models.pretrained(architecture, head))


def _vectors():
    return [[index, 0.5, -1.0] for index in range(5)]


_FEW_TOKENS = (("max_new_tokens", 3),)
CASES = {
    "TextClassifier": Case(_text("BertForSequenceClassification")),
    "TokenClassifier": Case(_text("BertForTokenClassification")),
    "QuestionAnswerer": Case(
        _text("BertForQuestionAnswering"),
        lambda: [{"question": "who?", "context": text} for text in TEXTS],
    ),
    "TextGenerator": Case(_text("GPT2LMHeadModel"), parameters=_FEW_TOKENS),
    "TextToText": Case(_text("T5ForConditionalGeneration"), parameters=_FEW_TOKENS),
    "AnyPipeline": Case(_text("BertForMaskedLM"), lambda: ["a [MASK] film", "[MASK] sang"]),
    "Embedder": Case(_sentence_model),
    "Reranker": Case(
        _text("BertForSequenceClassification", num_labels=1),
        lambda: [["who sang?", text] for text in TEXTS],
    ),
    "TorchModule-exported": Case(partial(_torch_module, True), _vectors),
    "TorchModule-scripted": Case(partial(_torch_module, False), _vectors),
    "ImageClassifier": Case(
        partial(vision_model, "ViTForImageClassification", **MILD),
        lambda: [picture(), picture(50)],
        library="PIL",
    ),
    "SimpleClassifier": _simple(simple_models.classifier),
    "SimpleMultiLabel": _simple(simple_models.classifier, name="MultiLabelClassificationModel"),
    "SimpleNER": _simple(simple_models.tagger),
    "SimpleT5": _simple(_trained, "T5Model", "t5", "ForSeq2SeqLM"),
    "SimpleSeq2Seq": _simple(_trained, "Seq2SeqModel", "bart", "ForSeq2SeqLM"),
    "SimpleRepresentation": _simple(_trained, "RepresentationModel", "bert"),
}


@cache
def folder_of(name):
    pytest.importorskip(CASES[name].library)
    return CASES[name].save()


def load(name, device, **settings):
    handler = getattr(surehand, name.partition("-")[0])
    return Client(handler, folder_of(name), device=device, **settings)


def ask(client, name):
    return client.predict(CASES[name].items(), **dict(CASES[name].parameters))


@cache
def answers_on_the_cpu(name):
    return ask(load(name, "cpu", precision="float32"), name)


def leaves(value):
    if not isinstance(value, (dict, list)):
        return [value]
    parts = value.values() if isinstance(value, dict) else value
    return [leaf for part in parts for leaf in leaves(part)]


class LinearLayers(TorchDispatchMode):
    """Records the device and the type in which each linear layer runs inside the block."""

    def __init__(self):
        super().__init__()
        self.devices, self.dtypes = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        if "linear" in str(operator) or "addmm" in str(operator):
            self.devices.add(str(output.device))
            self.dtypes.add(output.dtype)
        return output
