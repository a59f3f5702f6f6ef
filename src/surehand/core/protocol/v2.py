"""The Open Inference Protocol, apart from how it travels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Callable, TypeVar

from surehand.core.errors import InvalidInput, quote, suggest
from surehand.core.protocol.columns import outputs_of
from surehand.core.protocol.limits import check_count
from surehand.core.protocol.messages import DecodedRequest
from surehand.core.protocol.tensors import Tensor, items_of
from surehand.core.schema.signature import Interface
from surehand.core.settings import Settings

# What tritonclient, MLServer's codecs and KServe's clients put in "parameters" by themselves.
_CLIENT_PARAMETERS = frozenset(
    {"binary_data_output", "content_type", "headers", "priority", "timeout"}
    | {"sequence_id", "sequence_start", "sequence_end", "triton_enable_empty_final_response"}
)
_Reply = TypeVar("_Reply")


@dataclass(frozen=True)
class ModelMetadata:
    """What the wire formats need to know of the model that they serve."""

    name: str
    settings: Settings
    interface: Interface


def decode_tensors(
    inputs: Sequence[Tensor],
    parameters: Mapping[str, Any],
    wanted: Sequence[str],
    model: ModelMetadata,
    write: Callable[[list[Tensor]], _Reply],
) -> DecodedRequest[_Reply]:
    check_count("outputs", len(wanted))
    check_count("parameters", len(parameters))
    ignored = _CLIENT_PARAMETERS - model.interface.parameters

    def reply(answers: list[Any]) -> _Reply:
        outputs = {each.name: each for each in outputs_of(answers, model.interface.outputs)}
        for name in wanted:
            if name not in outputs and answers:
                raise InvalidInput(f"unknown output {quote(name)}. {suggest(name, outputs)}")
        return write(
            [outputs[name] for name in dict.fromkeys(wanted or outputs) if name in outputs]
        )

    return DecodedRequest(
        items_of(inputs, model.settings),
        {name: value for name, value in parameters.items() if name not in ignored},
        "rows[{}]",
        reply,
    )
