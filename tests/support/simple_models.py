"""Tiny real SimpleTransformers models, saved as training saves them, and the library's answers."""

import json
import random
import tempfile
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

from surehand.core.engine.discovery import HandlerFile
from surehand.testing import RequestError

_TEXT = (
    "the markets closed higher on friday after a long week of rain and wind in london "
    "ada lovelace wrote her notes while the home team won its final match who what where"
)
WORDS = _TEXT.split()
_WRAPPERS = {
    "ClassificationModel": "classification",
    "MultiLabelClassificationModel": "classification",
    "NERModel": "ner",
    "QuestionAnsweringModel": "question_answering",
    "T5Model": "t5",
    "Seq2SeqModel": "seq2seq",
    "LanguageGenerationModel": "language_generation",
    "RepresentationModel": "language_representation",
}
_LAYERS = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
# Large random weights, so that answers differ from one text to the next.
_ENCODER = {**_LAYERS, "intermediate_size": 32, "initializer_range": 0.3}
_SIZES = {
    "bert": _ENCODER,
    "roberta": {**_ENCODER, "max_position_embeddings": 514},
    "distilbert": {**_LAYERS, "hidden_dim": 32, "initializer_range": 0.6},
    "electra": {**_ENCODER, "embedding_size": 16},
    "mobilebert": {**_ENCODER, "embedding_size": 8, "intra_bottleneck_size": 8}
    | {"initializer_range": 0.3, "num_feedforward_networks": 1, "classifier_activation": True},
    "xlnet": {"n_layer": 1, "n_head": 2, "d_model": 16, "d_head": 8, "d_inner": 32}
    | {"initializer_range": 0.6},
    "t5": {"num_layers": 1, "num_heads": 2, "d_model": 16, "d_kv": 8, "d_ff": 32}
    | {"decoder_start_token_id": 0, "initializer_factor": 5.0},
    "bart": {"encoder_layers": 1, "decoder_layers": 1, "d_model": 16, "init_std": 0.6}
    | {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "max_position_embeddings": 64},
    "gpt2": {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 128, "initializer_range": 0.6}
    | {"bos_token_id": 0, "eos_token_id": 5},
}
_SCRATCH = tempfile.TemporaryDirectory(prefix="simple-models-")


def sentences(*lengths, seed=0):
    """A text of each length, in words."""
    choose = random.Random(seed).choices
    return [" ".join(choose(WORDS, k=length)) for length in lengths]


def _write_vocabulary(architecture, folder):
    if architecture in ("roberta", "bart", "gpt2"):
        from tokenizers import ByteLevelBPETokenizer

        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>"]
        pieces = ByteLevelBPETokenizer()
        pieces.train_from_iterator(
            sentences(500), vocab_size=330, special_tokens=special, show_progress=False
        )
        pieces.save_model(str(folder))
    elif architecture in ("t5", "xlnet"):
        from transformers import T5Tokenizer, XLNetTokenizer

        if architecture == "t5":
            cls, special = T5Tokenizer, ["<pad>", "</s>", "<unk>"]
        else:
            cls, special = XLNetTokenizer, ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>"]
        pieces = dict.fromkeys([*special, *(f"▁{word}" for word in WORDS), *f"▁{_TEXT}"])
        extra = {"extra_ids": 0} if architecture == "t5" else {}
        cls(vocab=[(piece, -1.0) for piece in pieces], **extra).save_pretrained(folder)
    else:
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        vocabulary = [*special, *sorted(set(WORDS)), "##s", "##ing", ".", "?"]
        (folder / "vocab.txt").write_text("\n".join(vocabulary))


def pretrained(architecture, head="", **config):
    """A plain transformers folder, such as training starts from."""
    import torch
    import transformers

    folder = Path(tempfile.mkdtemp(dir=_SCRATCH.name))
    _write_vocabulary(architecture, folder)
    settings = transformers.AutoConfig.for_model(architecture, **_SIZES[architecture] | config)
    settings.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.save_pretrained(folder)
    settings.vocab_size = len(tokenizer)
    torch.manual_seed(0)
    network = getattr(transformers, f"AutoModel{head}").from_config(settings)
    if architecture == "mobilebert":
        # It looks one token ahead, but cannot see a pad token whose embedding is still zero.
        network.get_input_embeddings().weight.data[tokenizer.pad_token_id].normal_()
    network.save_pretrained(folder)
    return folder


def open_wrapper(name, model_type, folder, args=(), **keywords):
    cls = getattr(import_module(f"simpletransformers.{_WRAPPERS[name]}"), name)
    keywords.update(args={"silent": True, "process_count": 1, **dict(args)}, use_cuda=False)
    if name == "Seq2SeqModel":
        kind = "encoder_decoder_type" if model_type == "bart" else "encoder_type"
        return cls(**{kind: model_type}, encoder_decoder_name=str(folder), **keywords)
    return cls(model_type, str(folder), **keywords)


def save(wrapper):
    folder = Path(tempfile.mkdtemp(dir=_SCRATCH.name))
    if hasattr(wrapper, "save_model"):
        wrapper.save_model(str(folder), model=wrapper.model)
    else:
        wrapper.model.save_pretrained(folder)
        wrapper.tokenizer.save_pretrained(folder)
        wrapper.args.save(folder)
    return folder


def trained(name, model_type, start, keywords=(), **args):
    """The wrapper as a person reopens it, and its folder. Its new head is random but repeatable."""
    args = {"max_seq_length": 32, "manual_seed": 1, **args}
    wrapper = open_wrapper(name, model_type, start, args, **dict(keywords))
    if hasattr(wrapper, "num_labels"):
        _balance(wrapper)
    folder = save(wrapper)
    return open_wrapper(name, model_type, folder), folder


def _balance(wrapper):
    """A random head gives every text one label. Centre and spread its logits, so that it cannot."""
    import torch

    network = wrapper.model.eval()
    *_, head = (each for each in network.modules() if isinstance(each, torch.nn.Linear))
    texts = sentences(*[40] * 64, seed=2)
    with torch.no_grad():
        batch = wrapper.tokenizer(texts, max_length=30, truncation=True, return_tensors="pt")
        logits = network(**batch)[0].flatten(end_dim=-2)
        head.bias.sub_(logits.mean(0)).div_(logits.std(0))
        head.weight.div_(logits.std(0)[:, None])


def classifier(architecture="bert", num_labels=2, name="ClassificationModel", **args):
    return trained(name, architecture, _encoder(architecture), {"num_labels": num_labels}, **args)


def tagger(architecture="bert"):
    labels = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    return trained("NERModel", architecture, _encoder(architecture), {"labels": labels})


@cache
def _encoder(architecture):
    return pretrained(architecture)


def change_saved_args(folder, **changes):
    path = folder / "model_args.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@contextmanager
def one_thread():
    """Limits torch to one thread, so that the library's process pool cannot hang after a fork."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def predict_alone(wrapper, items, **keywords):
    """The wrapper's own `predict`, with each item in a pass of its own."""
    wrapper.args.eval_batch_size = 1
    with one_thread():
        return wrapper.predict(items, **keywords)


def handler_in(file_name):
    return HandlerFile(Path(__file__).resolve().parents[2] / "handlers" / file_name)()


def assert_refused(client, item, reason, **parameters):
    with pytest.raises(RequestError, match=reason) as refusal:
        client.predict([item], **parameters)
    assert refusal.value.status == 400


BAD_TEXTS = [
    ("", "empty"),
    (" \n", "empty"),
    ("ada \ud800", "surrogate"),
    (None, "expected"),
    (7, "expected"),
]
