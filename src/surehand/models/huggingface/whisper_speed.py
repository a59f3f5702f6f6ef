"""Runs Whisper in int8 or in CTranslate2, under transformers' own pipeline."""

from __future__ import annotations

from typing import Any

from surehand.core.acceleration.plan import after_load
from surehand.models.huggingface.generator_speed import convert, converted_from

_PLAIN_ARGUMENTS = {
    *("input_features", "attention_mask", "generation_config"),
    *("language", "task", "max_new_tokens", "num_beams"),
}
# CTranslate2 would not apply these settings of the generation config, unless they are as here.
_PLAIN_SETTINGS = {
    **dict.fromkeys(("do_sample", "return_timestamps", "bad_words_ids", "sequence_bias"), 0),
    **dict.fromkeys(("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "stop_strings"), 0),
    **dict.fromkeys(("repetition_penalty", "length_penalty", "num_return_sequences"), 1),
}


def speed_up_whisper(pipeline: Any) -> None:
    network = pipeline.model

    def probe() -> dict[str, Any]:
        import torch

        extractor, config = pipeline.feature_extractor, network.generation_config
        sweep = torch.linspace(0, 60, extractor.sampling_rate).square().sin().numpy() / 4
        sound = extractor(sweep, sampling_rate=extractor.sampling_rate, return_tensors="pt")
        start = [config.decoder_start_token_id, config.no_timestamps_token_id]
        return {"input_features": sound.input_features, "decoder_input_ids": torch.tensor([start])}

    def finish() -> None:
        convert(network, pipeline.tokenizer, probe)
        if converted := converted_from(network):
            network.generate = _Generate(converted, network)

    after_load(finish)


class _Generate:
    """Whisper's `generate`. Only one window with no timestamps runs in CTranslate2."""

    def __init__(self, converted: Any, network: Any) -> None:
        self._converted, self.__wrapped__ = converted, network.generate
        self._saved = network.generation_config
        self._frames = 2 * network.config.max_source_positions
        self._positions = network.config.max_target_positions

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        import torch

        given = {name: value for name, value in kwargs.items() if value is not None}
        config, features = given.get("generation_config", self._saved), given.get("input_features")
        is_window = features is not None and features.shape[::2] == (1, self._frames)
        if args or not is_window or given.keys() - _PLAIN_ARGUMENTS or not _is_plain(config):
            return self.__wrapped__(*args, **kwargs)
        encoded = self._converted.encode(features)
        prompt = self._prompt(config, encoded, given)
        if prompt is None:
            return self.__wrapped__(**kwargs)
        wanted = given.get("max_new_tokens") or config.max_new_tokens or config.max_length
        limit = min(wanted or self._positions, self._positions - len(prompt))
        # CTranslate2 makes at most half as many tokens as `max_length`.
        result = self._converted.transcribe(
            encoded,
            prompt,
            beam_size=given.get("num_beams") or config.num_beams or 1,
            max_length=max(2 * limit, limit + len(prompt)),
            suppress_tokens=config.suppress_tokens or [],
            suppress_blank=bool(config.begin_suppress_tokens),
        )
        return torch.tensor([result.sequences_ids[0][:limit]], dtype=torch.long)

    def _prompt(self, config: Any, encoded: Any, given: dict[str, Any]) -> list[int] | None:
        """Return the tokens that start the text, or None if only transformers can tell them."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        start, end = config.decoder_start_token_id, config.no_timestamps_token_id
        language = given.get("language") or getattr(config, "language", None)
        task = given.get("task") or getattr(config, "task", None)
        if not getattr(config, "is_multilingual", True):
            return None if language or task else [start, end]
        tasks, languages = getattr(config, "task_to_id", {}), getattr(config, "lang_to_id", {})
        forced = [list(each) for each in getattr(config, "forced_decoder_ids", None) or ()]
        usual = [[1, None], [2, tasks.get("transcribe")]]
        if not (language or task) and forced not in (usual, [*usual, [3, end]]):
            return None
        if isinstance(language, str):
            code = TO_LANGUAGE_CODE.get(language.lower(), language.lower().strip("<|>"))
            token = languages.get(f"<|{code}|>")
        elif language is None and self._converted.model.is_multilingual:
            token = languages.get(self._converted.model.detect_language(encoded)[0][0][0])
        else:
            return None
        prompt: list[Any] = [start, token, tasks.get(task or "transcribe"), end]
        return None if None in prompt else prompt


def _is_plain(config: Any) -> bool:
    return all((getattr(config, name, None) or own) == own for name, own in _PLAIN_SETTINGS.items())
