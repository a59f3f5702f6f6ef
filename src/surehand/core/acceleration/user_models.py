"""`surehand.accelerate`, through which a user's own handler gets the speed settings."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, TypeVar, overload

import torch
from torch.utils import _pytree as pytree

from surehand.core.acceleration.accelerate import CallArguments, accelerate_for, in_eval_mode
from surehand.core.acceleration.encoders import optimise_encoder
from surehand.core.acceleration.plan import current_plan, is_loading, needs_preparing
from surehand.core.errors import SetupError
from surehand.core.logs import logger

_Wrapper = TypeVar("_Wrapper")

# The other wrappers read the outputs at padded positions, or generate.
_WRAPPERS = ("ClassificationModel", "MultiLabelClassificationModel", "NERModel")
_SAMPLE_LENGTH = 32


@overload
def accelerate(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> torch.nn.Module: ...
@overload
def accelerate(module: _Wrapper, /) -> _Wrapper: ...
def accelerate(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return the model in the configured `runtime` and `precision`. Call this inside `load`.

    `accelerate(encoder, tokenizer)` and `accelerate(wrapper)` give a transformers encoder or a
    SimpleTransformers wrapper the fast path of the ready-made handlers, in place.

    For any other torch module, the other arguments are an example of a call: a batch of two or more
    realistic items. With the default settings, or if the answers would be wrong, this returns that
    module itself.
    """
    if not is_loading():
        logger.warning("accelerate was called outside a server's load, so it has no settings.")
    if not isinstance(module, torch.nn.Module):
        _accelerate_wrapper(module)
    elif len(args) == 1 and _is_from(args[0], "transformers", "PreTrainedTokenizerBase"):
        _accelerate_encoder(module, args[0])
    else:
        return accelerate_for(module, _example_calls(module, (args, kwargs)))
    return module


def _is_from(value: Any, library: str, *names: str) -> bool:
    """Like `isinstance`, with any class of the library if no name is given. It imports nothing."""
    return any(
        cls.__module__.startswith(f"{library}.") and (not names or cls.__name__ in names)
        for cls in type(value).__mro__
    )


def _accelerate_wrapper(wrapper: Any) -> None:
    if not _is_from(wrapper, "simpletransformers"):
        raise SetupError(
            "accelerate takes a torch module or a SimpleTransformers wrapper, "
            f"not a {type(wrapper).__name__}."
        )
    if not _is_from(wrapper, "simpletransformers", *_WRAPPERS):
        raise SetupError(
            f"accelerate takes SimpleTransformers' {', '.join(_WRAPPERS)}, and not a "
            f"{type(wrapper).__name__}. Subclass the ready-made handler for that wrapper."
        )
    if wrapper.args.dynamic_quantize or wrapper.args.onnx:
        raise SetupError(
            "accelerate needs a wrapper without dynamic_quantize and onnx. Turn those off, and set "
            "precision or runtime instead."
        )
    optimise_encoder(wrapper.model, wrapper.tokenizer, _SAMPLE_LENGTH)


def _accelerate_encoder(network: Any, tokenizer: Any) -> None:
    if not _is_from(network, "transformers", "PreTrainedModel") or network.can_generate():
        raise SetupError(
            f"With a tokenizer, accelerate takes a transformers encoder, and not a "
            f"{type(network).__name__}. Pass the encoder itself, or an example of a call."
        )
    optimise_encoder(network, tokenizer, _SAMPLE_LENGTH)


def _example_calls(module: torch.nn.Module, example: CallArguments) -> list[CallArguments]:
    if not any(map(torch.is_tensor, pytree.tree_leaves(example))):
        raise SetupError(
            "accelerate needs an example of a call, as in accelerate(module, batch), or the "
            "tokenizer of a transformers encoder."
        )
    calls = [example]
    if needs_preparing(current_plan().settings):
        # A trace can hard-code the example's batch size, so check a batch of one item too.
        first = pytree.tree_map_only(torch.Tensor, lambda t: t[:1] if t.ndim else t, example)
        with suppress(Exception), torch.no_grad():
            in_eval_mode(module)(*first[0], **first[1])
            calls.append(first)
    return calls
