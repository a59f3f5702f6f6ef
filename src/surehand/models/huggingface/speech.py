"""The AnyPipeline reader for speech recognition, whose parameters depend on the kind of model."""

from __future__ import annotations

import json
from contextlib import nullcontext
from typing import Any

from surehand.core.errors import InvalidInput
from surehand.models.huggingface.languages import check_language
from surehand.models.huggingface.pipeline_items import AudioReader, PipelineInput

WHISPER = "seq2seq_whisper"
# These are the values of `return_timestamps`, by the pipeline's name for a kind of model.
_TIMESTAMPS: dict[str, list[Any]] = {
    WHISPER: [True, "word"],
    "ctc": ["word", "char"],
    "ctc_with_lm": ["word"],
    "tdt": ["word", "char"],
}
_LANGUAGE_PARAMETERS = ("language", "task", "return_language")


class SpeechReader(AudioReader):
    may_reuse = False
    """Whether calls may use `reusing_encodings`."""

    def unused_parameters(self) -> set[str]:
        unused = set() if self._languages() else set(_LANGUAGE_PARAMETERS)
        return unused if self._timestamps() else {*unused, "return_timestamps"}

    def check(self, given: dict[str, Any]) -> None:
        if "language" in given:
            check_language("language", given["language"].lower(), self._languages())
        if given.get("return_timestamps", False) not in (False, *self._timestamps()):
            wanted = " or ".join(map(json.dumps, self._timestamps()))
            raise InvalidInput(f"for this model, return_timestamps must be {wanted}")

    def read(self, item: Any) -> PipelineInput:
        call = super().read(item)
        # Whisper needs timestamps to transcribe beyond its first window.
        is_whisper = self._pipeline.type == WHISPER
        is_long = is_whisper and len(call.argument) > self._pipeline.feature_extractor.n_samples
        return call._replace(keywords={"return_timestamps": True}) if is_long else call

    def run(self, call: PipelineInput, parameters: dict[str, Any]) -> Any:
        from surehand.models.huggingface.whisper_reuse import reusing_encodings

        parameters = dict(parameters)
        for name in parameters.keys() & {"language", "task"}:
            generation = parameters.get("generate_kwargs", {})
            parameters["generate_kwargs"] = {**generation, name: parameters.pop(name)}
        # The pipeline refuses False for a CTC model, and for a long sound.
        declines_timestamps = parameters.get("return_timestamps") is False
        if declines_timestamps:
            del parameters["return_timestamps"]
        config = self._pipeline.model.config
        attention = config._attn_implementation
        may_reuse = self.may_reuse and not self._names_a_cache(parameters)
        try:
            with reusing_encodings(self._pipeline.model) if may_reuse else nullcontext():
                answer = super().run(call, parameters)
        finally:
            # To time words, Whisper switches to a slower attention, and never switches back.
            if config._attn_implementation != attention:
                config._attn_implementation = attention
        if declines_timestamps and not parameters.get("return_language"):
            answer.pop("chunks", None)
        return answer

    def _names_a_cache(self, parameters: dict[str, Any]) -> bool:
        """With a static cache, `generate` compiles the model, so its layers must not change."""
        saved = vars(self._pipeline.model.generation_config)
        places = (parameters, parameters.get("generate_kwargs", {}), saved)
        return any(place.get("cache_implementation") for place in places)

    def _timestamps(self) -> list[Any]:
        if self._pipeline.type != WHISPER:
            return _TIMESTAMPS.get(self._pipeline.type, [])
        can_time_words = hasattr(self._pipeline.model.generation_config, "alignment_heads")
        return _TIMESTAMPS[WHISPER] if can_time_words else [True]

    def _languages(self) -> set[str]:
        """Return the codes and English names of the languages that a Whisper model knows."""
        config = getattr(self._pipeline.model, "generation_config", None)
        if self._pipeline.type != WHISPER or not getattr(config, "is_multilingual", True):
            return set()
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        tokens = getattr(config, "lang_to_id", {})
        known = [each for each in TO_LANGUAGE_CODE.items() if f"<|{each[1]}|>" in tokens]
        return {word for name_and_code in known for word in name_and_code}
