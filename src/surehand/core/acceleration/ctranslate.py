"""Converts a loaded generator or Whisper to CTranslate2, and checks the result's answers."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from surehand.core.acceleration.backends import unsupported_reason
from surehand.core.acceleration.decoder_kernels import cpu_has_vnni
from surehand.core.acceleration.decoders import Inputs, logits_of
from surehand.core.acceleration.plan import current_plan
from surehand.core.acceleration.precision import is_quantised
from surehand.core.acceleration.prepared import REFERENCES, prepared_folder
from surehand.core.acceleration.references import (
    TOLERANCES,
    check_error,
    describe_failure,
    relative_error,
)
from surehand.core.acceleration.rotation import rotate_hidden_states
from surehand.core.errors import SetupError

_MODEL = "ctranslate2"
_CHECKED_STEPS = 4
_SAME_WEIGHTS_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Converted:
    """A CTranslate2 `Generator`, `Translator` or `Whisper`, which takes token ids."""

    model: Any
    vocabulary: list[str]
    start: list[int]
    """The token that every answer of an encoder-decoder starts with. Otherwise it is empty."""

    def decode(self, prompt: list[int], limit: int, ends: list[int], **options: Any) -> Any:
        """Make up to `limit` tokens for one prompt. The options are CTranslate2's."""
        batch = [[self.vocabulary[token] for token in prompt]]
        options |= {"beam_size": 1, "end_token": ends, "return_end_token": True}
        if hasattr(self.model, "generate_batch"):
            options |= {"max_length": limit, "include_prompt_in_result": False}
            return self.model.generate_batch(batch, **options)[0]
        # By default, a long source would be cut, and an empty answer forbidden.
        lengths = {"max_input_length": 0, "min_decoding_length": 0, "max_decoding_length": limit}
        return self.model.translate_batch(batch, **lengths, **options)[0]

    def transcribe(self, features: torch.Tensor, prompt: list[int], **options: Any) -> Any:
        return self.model.generate(features, [prompt], **options)[0]

    def encode(self, features: torch.Tensor) -> Any:
        from ctranslate2 import StorageView

        return self.model.encode(StorageView.from_array(features.float().contiguous().numpy()))


def to_ctranslate2(network: Any, tokenizer: Any, probe: Inputs) -> Converted | None:
    """Return the converted model, or None after a fall-back. `probe` is a batch of one."""
    plan = current_plan()
    problem = unsupported_reason(plan.settings, plan.device)
    if plan.keeps and not find_spec("ctranslate2"):
        raise SetupError(f"Cannot prepare {plan}: {problem}.")
    if is_quantised(network):
        problem = "the checkpoint is already quantised"
    # `pack` prepares the model even if this machine cannot run it, since another may serve it.
    if plan.keeps or not problem:
        prepare = partial(_prepare, network, tokenizer, probe)
        try:
            with prepared_folder(prepare, partial(_matches_weights, network, probe)) as folder:
                if not problem:
                    return _verified(_load(folder / _MODEL, network, probe), network, probe)
        except Exception as error:
            problem = describe_failure(error)
    plan.fall_back(str(problem))
    return None


def _precision() -> str:
    return current_plan().settings.precision.replace("native", "float32")


def _prepare(network: Any, tokenizer: Any, probe: Inputs, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    class FromMemory(TransformersConverter):  # type: ignore[misc]
        """Takes the loaded network, which may have an adapter or a subclass's changes."""

        def load_model(self, *_: Any, **__: Any) -> Any:
            clone = copy.deepcopy(network).cpu().float()  # The converter quantises in place.
            if _precision() == "int8":
                rotate_hidden_states(clone)
            return clone

        def load_tokenizer(self, *_: Any, **__: Any) -> Any:
            return tokenizer

    if not type(network).__module__.startswith("transformers."):
        raise ValueError("CTranslate2 cannot convert a model that has code of its own")
    network.config.to_json_file(folder / "config.json", use_diff=False)
    try:
        spec = FromMemory(str(folder))._load()  # `convert` would save it before it can be changed.
    except ValueError as error:
        if "No conversion is registered" not in str(error):
            raise
        raise ValueError(f"CTranslate2 does not convert {type(network).__name__}") from None
    finally:
        (folder / "config.json").unlink()
    spec.validate()
    spec.optimize(_precision())
    if not cpu_has_vnni():
        _to_seven_bits(spec.variables())
    (folder / _MODEL).mkdir()
    spec.save(str(folder / _MODEL))
    torch.save(logits_of(network, probe)[-1].clone(), folder / REFERENCES)


def _to_seven_bits(variables: Mapping[str, Any]) -> None:
    """Without VNNI, x86 adds pairs of products in 16 bits, which eight-bit weights overflow."""
    for name, weight in variables.items():
        if getattr(weight, "dtype", None) == "int8" and f"{name}_scale" in variables:
            weight.numpy()[:] = np.rint(weight.numpy() / 2)
            variables[f"{name}_scale"].numpy()[:] /= 2


def _matches_weights(network: Any, probe: Inputs, folder: Path) -> bool:
    saved = torch.load(folder / REFERENCES, weights_only=True)
    return relative_error([logits_of(network, probe)[-1]], [saved]) <= _SAME_WEIGHTS_TOLERANCE


def _load(folder: Path, network: Any, probe: Inputs) -> Converted:
    import ctranslate2

    kind = ctranslate2.Translator if network.config.is_encoder_decoder else ctranslate2.Generator
    kind = ctranslate2.models.Whisper if "input_features" in probe else kind
    model = kind(str(folder), compute_type=_precision(), intra_threads=torch.get_num_threads())
    vocabulary = json.loads(min(folder.glob("*vocabulary.json")).read_bytes())
    start = probe["decoder_input_ids"][0, :1].tolist() if network.config.is_encoder_decoder else []
    return Converted(model, vocabulary, start)


def _verified(converted: Converted, network: Any, probe: Inputs) -> Converted:
    """Let CTranslate2 decode a few tokens, and compare its logits with float32's for them."""
    name = "decoder_input_ids" if network.config.is_encoder_decoder else "input_ids"
    start = probe[name][0].tolist()
    if "input_features" in probe:
        tokens, logits = _whisper_steps(converted, probe, start)
    else:
        start = converted.start or start
        tokens, logits = _text_steps(converted, probe)
    expected = logits_of(network, {**probe, name: torch.tensor([start + tokens])})
    expected = expected[len(start) - 1 :][: len(logits), : logits.shape[1]]
    # CTranslate2 gives a token that it forbids the lowest number that there is.
    is_allowed = (logits > torch.finfo(logits.dtype).min).all(0)
    logits, expected = logits[:, is_allowed], expected[:, is_allowed]
    # Adding one number to all logits changes no answer, and int8 does that to some models.
    logits, expected = (each - each.mean(-1, True) for each in (logits, expected))
    check_error(relative_error([logits], [expected]), TOLERANCES[_precision()])
    return converted


def _text_steps(converted: Converted, probe: Inputs) -> tuple[list[int], torch.Tensor]:
    tokens, rows = [], []

    def record(step: Any) -> bool:
        tokens.append(step.token_id)
        rows.append(np.array(step.logits).ravel())
        return False

    prompt = probe["input_ids"][0].tolist()
    converted.decode(prompt, _CHECKED_STEPS, [], callback=record, return_logits_vocab=True)
    return tokens, torch.from_numpy(np.stack(rows))


def _whisper_steps(
    converted: Converted, probe: Mapping[str, Any], start: list[int]
) -> tuple[list[int], torch.Tensor]:
    result = converted.transcribe(
        converted.encode(probe["input_features"]),
        start,
        beam_size=1,
        max_length=2 * (len(start) + _CHECKED_STEPS),
        return_logits_vocab=True,
    )
    rows = [np.array(each).ravel() for each in result.logits[0]]
    return result.sequences_ids[0], torch.from_numpy(np.stack(rows))
