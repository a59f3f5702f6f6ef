"""The handlers that turn a text into a dense or a sparse vector."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from surehand.core.errors import InvalidInput, SetupError
from surehand.core.tasks import serves
from surehand.models.catalog import recognise_sentence_transformers
from surehand.models.huggingface.tasks import architecture_of
from surehand.models.sentence_transformers.base import (
    Prompting,
    SentenceModel,
    TokenizedText,
    note_prompting,
)


class DenseModel(SentenceModel):
    """Takes a text, and has a `SentenceTransformer` for `embed` to run."""

    examples: Sequence[Any] = ("A warm, sharp and very funny film.",)
    _class_name = "SentenceTransformer"

    def preprocess(self, text: str) -> str:
        return TokenizedText(self._clip(text))

    def _probe(self, texts: list[str]) -> Any:
        return self.model.encode(texts, show_progress_bar=False)


def embed(
    handler: DenseModel,
    texts: list[str],
    normalize_embeddings: bool,
    truncate_dim: int | None = None,
    task: str | None = None,
    prompt: str | None = None,
    prompt_name: str | None = None,
) -> list[Any]:
    """Return the vectors that `encode` would, from the kept tokens where they can be used."""
    note_prompting(texts, Prompting(task, prompt, prompt_name))
    if features := handler._features(texts, task, prompt, prompt_name):
        from torch.nn.functional import normalize

        vectors = handler.model(features)["sentence_embedding"]
        vectors = vectors[:, : truncate_dim or handler.model.truncate_dim]
        vectors = normalize(vectors) if normalize_embeddings else vectors
        return list(vectors.float().cpu().numpy())
    return handler._run(
        getattr(handler.model, f"encode_{task}" if task else "encode"),
        texts,
        normalize_embeddings=normalize_embeddings,
        truncate_dim=truncate_dim,
        **handler._prompt(prompt, prompt_name),
    )


@serves("embeddings")
class Embedder(DenseModel):
    """An item is a text, and its answer is the vector that `encode` gives."""

    def cost(self, text: Any, prompt: str | None = None) -> int:
        return self._count(text, prompt, text)

    def predict(
        self,
        texts: list[str],
        task: Literal["query", "document"] | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
    ) -> list[Any]:
        if truncate_dim is not None and truncate_dim < 1:
            raise InvalidInput(f"truncate_dim must be 1 or more, not {truncate_dim}")
        return embed(self, texts, normalize_embeddings, truncate_dim, task, prompt, prompt_name)


class SparseVector(TypedDict):
    indices: list[int]
    values: list[float]


class SparseEmbedder(SentenceModel):
    """An item is a text. Its answer holds the non-zero entries of `SparseEncoder`'s vector."""

    examples: Sequence[Any] = ("A warm, sharp and very funny film.",)
    _class_name = "SparseEncoder"

    def load(self, model_dir: Path, device: str) -> Any:
        self._check_options()
        # The library makes SPLADE of a masked language model, and adds random layers to any other.
        is_splade = architecture_of(model_dir).endswith("ForMaskedLM")
        if recognise_sentence_transformers(model_dir) != "SparseEmbedder" and not is_splade:
            raise SetupError(f"{model_dir} is no sparse encoder, so its vectors would be random.")
        return super().load(model_dir, device)

    def preprocess(self, text: str) -> str:
        return self._clip(text)

    def cost(self, text: Any, prompt: str | None = None) -> int:
        return self._count(text, prompt, text)

    def predict(
        self,
        texts: list[str],
        task: Literal["query", "document"] | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        max_active_dims: int | None = None,
    ) -> list[SparseVector]:
        if max_active_dims is not None and max_active_dims < 1:
            raise InvalidInput(f"max_active_dims must be 1 or more, not {max_active_dims}")
        vectors = self._run(
            getattr(self.model, f"encode_{task}" if task else "encode"),
            texts,
            convert_to_tensor=False,
            max_active_dims=max_active_dims,
            **self._prompt(prompt, prompt_name),
        )
        return [
            SparseVector(indices=vector.indices()[0].tolist(), values=vector.values().tolist())
            for vector in (each.coalesce() for each in vectors)
        ]

    def _probe(self, texts: list[str]) -> Any:
        return self.model.encode(texts, convert_to_sparse_tensor=False, show_progress_bar=False)
