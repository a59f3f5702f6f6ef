"""Checks a request's generation parameters, and turns them into the arguments of `generate`."""

from __future__ import annotations

from typing import Any

from surehand.core.errors import InvalidInput
from surehand.models.base import check_range

MAX_NEW_TOKENS = 1024
MAX_SEQUENCES = 8
_LOWEST_TEMPERATURE = 1e-5  # Dividing by less could overflow, and the result is greedy anyway.
_RANGES = {
    "num_beams": (1, MAX_SEQUENCES),
    "num_return_sequences": (1, MAX_SEQUENCES),
    "repetition_penalty": (0.01, 100),
    "seed": (-(2**63), 2**64 - 1),
    "temperature": (0, 100),
    "top_k": (0, 1_000_000),
    "top_p": (0, 1),
}


def check_generation_parameters(**parameters: Any) -> dict[str, Any]:
    """Check the range of each parameter that is not None, and return those parameters."""
    given = {name: value for name, value in parameters.items() if value is not None}
    return {name: check_range(name, value, *_RANGES[name]) for name, value in given.items()}


def check_sequences(count: int, beams: int, do_sample: bool) -> None:
    if count > beams and (beams > 1 or not do_sample):
        raise InvalidInput(
            "num_return_sequences needs as many beams, or one beam with do_sample and a "
            "temperature above 0"
        )


def is_greedy(temperature: float | None) -> bool:
    return temperature is not None and temperature < _LOWEST_TEMPERATURE


def generate_settings(
    num_beams: int,
    num_return_sequences: int = 1,
    repetition_penalty: float | None = None,
    do_sample: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
) -> dict[str, Any]:
    sampling = check_generation_parameters(temperature=temperature, top_k=top_k, top_p=top_p)
    do_sample = do_sample and not is_greedy(temperature)
    check_sequences(num_return_sequences, num_beams, do_sample)
    return {
        "do_sample": do_sample,
        "num_beams": num_beams,
        "num_return_sequences": num_return_sequences,
        **check_generation_parameters(repetition_penalty=repetition_penalty),
        **(sampling if do_sample else {}),
    }
