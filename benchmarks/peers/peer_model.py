"""The model code that every peer runs, so that peers differ only in their server."""

from __future__ import annotations

import base64
import io
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Callable

Model = Callable[[list[str], int], list[Any]]
"""Takes items and a batch size, and gives an answer for each. An image is a text in base64."""

WAIT_MS = 1  # For a batch to fill. A crowd's queue is never empty, so more only slows a lone call.
TIMEOUT_S = 600
QUERY = "is the film funny and well acted?"
SORTED_TASKS = ("embedder", "reranker")
"""Their libraries sort texts by length, so they need no search for a batch size."""
_CHARACTERS_A_BATCH = 1000  # With padding. A CPU gains nothing from more; a GPU gets 32 times this.
_PASSAGE_CHARACTERS = 350
_TOP_LABELS = 5
_VARIABLE = "BENCH_PEER"


@dataclass(frozen=True)
class Setup:
    task: str
    folder: str = ""
    device: str = "cpu"
    runtime: str = "eager"
    precision: str = "float32"
    onnx_file: str = ""
    batch_size: int = 32
    library: str = ""
    """A key of `_LIBRARIES`, or empty for the task's own library in torch."""

    @property
    def requests_together(self) -> int:
        """Half of the crowd, so that one batch gathers while another runs."""
        return max(32, self.batch_size)

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> Setup:
        return cls(**json.loads(os.environ[_VARIABLE]))


class Predictor:
    def __init__(self, setup: Setup) -> None:
        self.model = load(setup)
        self._setup = setup

    def answer(self, bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A reply for each request. Their items share batches."""
        items = [item for body in bodies for item in body["instances"]]
        answers = iter(self.predict(items))
        return [{"predictions": [next(answers) for _ in body["instances"]]} for body in bodies]

    def predict(self, items: list[str]) -> list[Any]:
        setup = self._setup
        if setup.task in SORTED_TASKS:
            return self._predict_sorted(items)
        # One passage keeps a CPU busy, so a batch of them would only add padding.
        pads_to_longest = setup.task == "classifier" and setup.device == "cpu"
        is_long = pads_to_longest and max(map(len, items)) > _PASSAGE_CHARACTERS
        return self.model(items, 1 if is_long else setup.batch_size)

    def _predict_sorted(self, texts: list[str]) -> list[Any]:
        budget = _CHARACTERS_A_BATCH * (1 if self._setup.device == "cpu" else 32)
        answers = {}
        for batch in sorted_batches(texts, budget):
            answers.update(zip(batch, self.model([texts[index] for index in batch], len(batch))))
        return [answers[index] for index in range(len(texts))]


def sorted_batches(texts: list[str], budget: int) -> Iterator[list[int]]:
    """Indices, longest text first, in batches of at most `budget` characters with padding."""
    waiting = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    while waiting:
        size = max(1, budget // max(1, len(texts[waiting[0]])))
        yield waiting[:size]
        del waiting[:size]


def load(setup: Setup) -> Model:
    return (_LIBRARIES[setup.library] if setup.library else _TASKS[setup.task])(setup)


def _threads() -> int:
    """Left alone, ONNX Runtime counts the host's cores, not those that this process may use."""
    return len(os.sched_getaffinity(0))


def _no_op(setup: Setup) -> Model:
    return lambda texts, _: [len(text) for text in texts]


def _sentence_transformers(setup: Setup, **backend: Any) -> Model:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    quiet = {"show_progress_bar": False}
    if setup.task == "embedder":
        embedder = SentenceTransformer(setup.folder, device=setup.device, **backend)
        return lambda texts, size: embedder.encode(texts, batch_size=size, **quiet).tolist()
    reranker = CrossEncoder(setup.folder, device=setup.device, **backend)
    return lambda texts, size: reranker.predict(
        [(QUERY, text) for text in texts], batch_size=size, **quiet
    ).tolist()


def _sentence_transformers_on_onnx(setup: Setup) -> Model:
    import onnxruntime
    import torch

    torch.set_num_threads(1)  # torch only pools here, and its idle threads would spin.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _threads()
    arguments = {"provider": "CPUExecutionProvider", "session_options": options, "export": False}
    return _sentence_transformers(setup, backend="onnx", model_kwargs=arguments)


def _fastembed(setup: Setup) -> Model:
    """Every embedder in the benchmark takes the mean of its tokens, and normalises it."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from fastembed.rerank.cross_encoder import TextCrossEncoder

    # fastembed requires a source, but reads only `specific_model_path`.
    files = {"sources": ModelSource(hf="local"), "model_file": "model.onnx"}
    arguments = {"threads": _threads(), "specific_model_path": setup.folder}
    if setup.task == "reranker":
        TextCrossEncoder.add_custom_model("local", **files)
        reranker = TextCrossEncoder("local", **arguments)
        return lambda texts, size: list(reranker.rerank(QUERY, texts, size))
    width = json.loads(Path(setup.folder, "config.json").read_text())["hidden_size"]
    TextEmbedding.add_custom_model("local", PoolingType.MEAN, True, dim=width, **files)
    embedder = TextEmbedding("local", **arguments)
    return lambda texts, size: [vector.tolist() for vector in embedder.embed(texts, size)]


def _simple_classifier(setup: Setup) -> Model:
    import datasets
    from scipy.special import softmax
    from simpletransformers.classification import ClassificationModel

    datasets.disable_progress_bars()
    model_type = json.loads(Path(setup.folder, "config.json").read_text())["model_type"]
    # The process pool would be started again for every call.
    args = {"silent": True, "use_multiprocessing_for_evaluation": False, "fp16": False}
    wrapper = ClassificationModel(
        model_type, setup.folder, args=args, use_cuda=setup.device != "cpu"
    )

    def classify(texts: list[str], size: int) -> list[Any]:
        wrapper.args.eval_batch_size = size
        labels, logits = wrapper.predict(texts)
        scores = softmax(logits, axis=-1).max(-1).tolist()
        return [{"label": str(label), "score": score} for label, score in zip(labels, scores)]

    return classify


def _image_classifier(setup: Setup) -> Model:
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    processor = AutoImageProcessor.from_pretrained(setup.folder)
    model = AutoModelForImageClassification.from_pretrained(setup.folder).to(setup.device)
    labels = model.config.id2label

    @torch.inference_mode()
    def classify(images: list[str], size: int) -> list[Any]:
        answers = []
        for start in range(0, len(images), size):
            files = (io.BytesIO(base64.b64decode(each)) for each in images[start : start + size])
            batch = [Image.open(file).convert("RGB") for file in files]
            pixels = processor(images=batch, return_tensors="pt").to(setup.device)
            best = model(**pixels).logits.softmax(-1).topk(min(_TOP_LABELS, len(labels)))
            answers += [
                [{"label": labels[index], "score": score} for index, score in zip(*row)]
                for row in zip(best.indices.tolist(), best.values.tolist())
            ]
        return answers

    return classify


def _classifier(setup: Setup) -> Model:
    import torch
    from transformers import AutoConfig, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(setup.folder)
    labels = AutoConfig.from_pretrained(setup.folder).id2label
    logits_of = _onnx_logits(setup) if setup.runtime == "onnx" else _torch_logits(setup)

    @torch.inference_mode()
    def classify(texts: list[str], size: int) -> list[Any]:
        answers = []
        for start in range(0, len(texts), size):
            batch = texts[start : start + size]
            inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
            scores, indices = logits_of(inputs).float().softmax(-1).max(-1)
            answers += [
                {"label": labels[index], "score": score}
                for index, score in zip(indices.tolist(), scores.tolist())
            ]
        return answers

    return classify


def _torch_logits(setup: Setup) -> Callable[[Any], Any]:
    import torch
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(setup.folder).to(setup.device)
    if setup.precision == "int8":
        model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    else:
        model = model.to(getattr(torch, setup.precision))
    if setup.runtime == "compile":
        model = torch.compile(model, dynamic=True)
    return lambda inputs: model(**inputs.to(setup.device)).logits


def _onnx_logits(setup: Setup) -> Callable[[Any], Any]:
    import onnxruntime
    import torch

    provider = "CPUExecutionProvider" if setup.device == "cpu" else "CUDAExecutionProvider"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _threads()
    session = onnxruntime.InferenceSession(setup.onnx_file, options, providers=[provider])
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: torch.from_numpy(
        session.run(None, {name: inputs[name].numpy() for name in names})[0]
    )


_TASKS = {
    "classifier": _classifier,
    "embedder": _sentence_transformers,
    "reranker": _sentence_transformers,
    "image classifier": _image_classifier,
    "simple classifier": _simple_classifier,
    "no-op": _no_op,
}
_LIBRARIES = {"fastembed": _fastembed, "sentence-transformers": _sentence_transformers_on_onnx}
