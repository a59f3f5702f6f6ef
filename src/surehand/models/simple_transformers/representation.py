"""The handler for SimpleTransformers' `RepresentationModel`, which turns texts into vectors."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from surehand.core.engine.stepper import usage_of
from surehand.core.errors import InvalidInput, SetupError
from surehand.core.tasks import serves
from surehand.models.huggingface.tasks import architecture_of
from surehand.models.huggingface.text import Tokens, tokens_read
from surehand.models.simple_transformers.wrapper import WrappedModel


@serves("embeddings")
class SimpleRepresentation(WrappedModel):
    """Answers with a vector: by default the mean over the text's own tokens, never its padding.

    `combine_strategy` may also be "concat", a token's index, or null for a vector for each token.
    """

    examples: Sequence[Any] = ("Markets closed higher on Friday.",)
    _wrapper_class = "language_representation.RepresentationModel"

    def _check_folder(self, model_dir: Path, model_type: str) -> None:
        # The wrapper's networks use BERT's names for their weights, so no other checkpoint loads.
        if model_type != "bert" and not architecture_of(model_dir).endswith("TextRepresentation"):
            raise SetupError(
                f"RepresentationModel cannot read the weights of a {model_type} model, so the "
                "vectors would be random. Serve this folder with surehand.Embedder."
            )

    def preprocess(self, text: str) -> Tokens:
        return self._tokenize(text)

    def predict(self, batch: list[Tokens]) -> list[Any]:
        vectors = self.model.model(**self._pad(batch)).float().cpu()
        return [rows[: len(tokens["input_ids"])] for rows, tokens in zip(vectors, batch)]

    def postprocess(
        self, vectors: Any, combine_strategy: Literal["mean", "concat"] | int | None = "mean"
    ) -> Any:
        if combine_strategy == "mean":
            vectors = vectors.mean(0)
        elif combine_strategy == "concat":
            vectors = vectors.flatten()
        elif combine_strategy is not None:
            if not -len(vectors) <= combine_strategy < len(vectors):
                raise InvalidInput(f"there is no token {combine_strategy} in {len(vectors)}")
            vectors = vectors[combine_strategy]
        return vectors.numpy()


usage_of.register(SimpleRepresentation, tokens_read)
