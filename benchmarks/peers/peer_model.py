"""The model code that every peer runs, so that peers differ only in their server."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from typing import Any, Callable

Model = Callable[[list[str], int], list[Any]]
"""Takes texts and a batch size, and gives an answer for each text."""

WAIT_MS = 1  # For a batch to fill. A crowd's queue is never empty, so more only slows a lone call.
TIMEOUT_S = 600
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
        self._model = load(setup)
        self._batch_size = setup.batch_size

    def answer(self, bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A reply for each request. Their texts share batches, in the order of arrival."""
        texts = [text for body in bodies for text in body["instances"]]
        answers = iter(self._model(texts, self._batch_size))
        return [{"predictions": [next(answers) for _ in body["instances"]]} for body in bodies]


def load(setup: Setup) -> Model:
    return {"classifier": _classifier, "embedder": _embedder, "no-op": _no_op}[setup.task](setup)


def _no_op(setup: Setup) -> Model:
    return lambda texts, _: [len(text) for text in texts]


def _embedder(setup: Setup) -> Model:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(setup.folder, device=setup.device)
    return lambda texts, size: model.encode(
        texts, batch_size=size, show_progress_bar=False
    ).tolist()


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
    # Left alone, ONNX Runtime counts the host's cores, not those that this process may use.
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(setup.onnx_file, options, providers=[provider])
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: torch.from_numpy(
        session.run(None, {name: inputs[name].numpy() for name in names})[0]
    )
