"""From a classifier's logits to its labels, as the pipelines do it."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from surehand.core.errors import InvalidInput

Activation = Literal["softmax", "sigmoid", "none"]


class Label(TypedDict):
    label: str
    score: float


def scores_of(rows: list[Any], config: Any, activation: Activation | None) -> list[list[float]]:
    import torch

    logits = torch.stack(rows).float()
    activation = activation or _usual_activation(config)
    if activation != "none":
        logits = logits.softmax(-1) if activation == "softmax" else logits.sigmoid()
    return logits.tolist()


def _usual_activation(config: Any) -> Activation:
    if config.problem_type == "regression":
        return "none"
    is_independent = config.problem_type == "multi_label_classification"
    return "sigmoid" if is_independent or config.num_labels == 1 else "softmax"


def check_label_count(top_k: int | None) -> None:
    if top_k is not None and top_k < 1:
        raise InvalidInput("top_k must be 1 or more, or null for every label")


def best_labels(scores: list[float], config: Any, top_k: int | None) -> list[Label]:
    check_label_count(top_k)
    ranked = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    names = config.id2label
    return [Label(label=str(names[index]), score=scores[index]) for index in ranked[:top_k]]
