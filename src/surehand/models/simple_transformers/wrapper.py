"""The base classes that load a SimpleTransformers wrapper, such as `NERModel`, for serving."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from surehand.core.acceleration.plan import current_plan
from surehand.core.errors import InvalidInput, SetupError, quote, suggest
from surehand.core.logs import logger
from surehand.models.base import read_json, require
from surehand.models.catalog import ARGS_FILE
from surehand.models.huggingface.positions import within_positions
from surehand.models.huggingface.pretrained import Pretrained, check_tokenizer, loading
from surehand.models.huggingface.tasks import architecture_of
from surehand.models.huggingface.text import (
    EncoderModel,
    TextModel,
    Tokens,
    check_unicode,
    embedding_rows,
)

# A folder keeps the args that it was trained with. These override the ones that are wrong for
# serving.
_SERVING_ARGS = {
    "silent": True,
    "no_cache": True,
    "use_cached_eval_features": False,
    "use_multiprocessed_decoding": False,
    "n_gpu": 1,
    "thread_count": None,
    "manual_seed": None,
    "wandb_project": None,
    # These three name the model that training began from, which the wrapper would download.
    "tokenizer_name": None,
    "config_name": None,
    "base_marian_model_name": None,
}
_NEEDS_MORE_THAN_TEXT = ("layoutlm", "layoutlmv2", "eet5", "rag-token", "rag-sequence")

# SimpleTransformers pads every text to max_seq_length. These architectures answer the same without
# that padding. Others may not: MobileBERT looks at the next token, and BigBird's attention depends
# on the length. This is a list, and not `padding_is_safe`, because one short input permanently
# switches BigBird to another kind of attention.
_IGNORES_PADDING = {
    *("albert", "bert", "camembert", "deberta", "distilbert", "electra", "flaubert", "longformer"),
    *("modernbert", "mpnet", "rembert", "roberta", "squeezebert", "xlm", "xlm-roberta"),
}
_MAX_WINDOWS = 128
_WINDOWS_PER_PASS = 16
_MAX_CHARACTERS_PER_TOKEN = 30
_XLNET_CLS_SEGMENT = 2


class WrappedModel(TextModel):
    """A handler whose `self.model` is the wrapper. `place` tells the wrapper its device."""

    _wrapper_class: ClassVar[str]
    """The wrapper's dotted path within the `simpletransformers` package."""
    _head: ClassVar[str] = ""
    """The ending that the saved architecture's name must have. Any other head would be random."""
    _transformers5_stand_in: ClassVar[str | None] = None
    """If the wrapper needs transformers 4, the handler that serves its folder on version 5."""
    _option_types: ClassVar[dict[str, type]] = {
        **Pretrained._option_types,
        "args": dict,
        "model_type": str,
    }

    def load(self, model_dir: Path, device: str) -> Any:
        is_encoder = isinstance(self, EncoderModel)
        with loading(self, model_dir, device, is_probed=is_encoder) as folder:
            saved = {**read_json(folder / ARGS_FILE), **self.options.get("args", {})}
            model_type = self._model_type(folder, saved)
            self._check_folder(folder, model_type)
            _check_runnable(saved, model_type, device)
            wrapper = self._build(self._import_wrapper(), folder, model_type, self._args(saved))
        self._check_arg_names(wrapper.args)
        self.tokenizer = getattr(wrapper, "encoder_tokenizer", None) or wrapper.tokenizer
        check_tokenizer(self.tokenizer, model_dir)
        self.max_length = wrapper.args.max_seq_length
        self._embedding_rows = embedding_rows(wrapper.model)
        self._adapt_to(wrapper)
        if is_encoder:
            wrapper.args.fp16 = _keeps_fp16(saved, device)
        else:
            from surehand.core.acceleration.precision import apply_precision

            apply_precision(wrapper.model)
        return wrapper

    def _model_type(self, model_dir: Path, saved: dict[str, Any]) -> str:
        name = self.options.get("model_type") or saved.get("model_type")
        # The library spells transformers' "xlm-roberta" as "xlmroberta".
        name = name or read_json(model_dir / "config.json").get("model_type", "").replace("-", "")
        if not name:
            raise SetupError(f"{model_dir} has no {ARGS_FILE} or config.json that names a model.")
        return str(name)

    def _check_folder(self, model_dir: Path, model_type: str) -> None:
        architecture = architecture_of(model_dir)
        if architecture and not architecture.endswith(self._head):
            raise SetupError(
                f"{model_dir} holds a {architecture}, so the answers would be random. "
                f"{type(self).__name__} needs a model whose class ends in {self._head}."
            )

    def _import_wrapper(self) -> Any:
        require("simpletransformers", "simpletransformers")
        module, _, name = self._wrapper_class.rpartition(".")
        version = require("transformers", "simpletransformers").__version__
        if self._transformers5_stand_in and int(version.partition(".")[0]) >= 5:
            raise SetupError(
                f"SimpleTransformers' {name} needs transformers 4, and {version} is installed. "
                "Run `pip install 'transformers>=4.56,<5' 'datasets<5'`, or serve the same folder "
                f"with surehand.{self._transformers5_stand_in}."
            )
        return getattr(import_module(f"simpletransformers.{module}"), name)

    def _args(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Return args as a dict, which is merged into the saved args. An object replaces them."""
        # `config` goes to from_pretrained, so override trust_remote_code in it. Otherwise a folder
        # could declare its own code trusted.
        config = {**(saved.get("config") or {}), **self._trust()}
        return {**self.options.get("args", {}), **_SERVING_ARGS, "config": config}

    def _trust(self) -> dict[str, bool]:
        return {"trust_remote_code": self.options.get("trust_remote_code", False)}

    def _build(self, cls: Any, model_dir: Path, model_type: str, args: dict[str, Any]) -> Any:
        trust = self._trust() if model_type == "auto" else {}
        try:
            return cls(model_type, str(model_dir), args=args, use_cuda=False, **trust)
        except KeyError as error:
            if error.args != (model_type,):
                raise
            raise SetupError(
                f"{cls.__name__} has no model type {quote(model_type)}. Set model_type under "
                "handler: to the one that the model was trained with."
            ) from None

    def _check_arg_names(self, args: Any) -> None:
        known = args.__dataclass_fields__
        for name in self.options.get("args", {}):
            if name not in known:
                hint = suggest(str(name), known)
                raise SetupError(f"handler: unknown name {quote(name)} in args. {hint}")

    def _adapt_to(self, wrapper: Any) -> None:
        """Check the new wrapper, and read from it whatever each request needs."""
        limit = within_positions(wrapper.model, self.max_length)
        if limit < self.max_length:
            message = "Lowering max_seq_length from %d to %d, the most that the model can read."
            logger.warning(message, self.max_length, limit)
            self.max_length = wrapper.args.max_seq_length = limit

    def _clip(self, text: str) -> str:
        return super()._clip(check_not_blank(text))

    def _pad_token_id(self) -> int | None:
        token_id: int | None = self.tokenizer.pad_token_id
        return token_id


def _check_runnable(saved: dict[str, Any], model_type: str, device: str) -> None:
    if model_type in _NEEDS_MORE_THAN_TEXT:
        raise SetupError(
            f"A {model_type} model needs more than text, so no ready-made handler fits it. "
            "Write one (surehand new NAME)."
        )
    if saved.get("onnx"):
        raise SetupError("This is an ONNX export. Give the folder that it was converted from.")
    if saved.get("dynamic_quantize") and device != "cpu":
        raise SetupError(f"A quantised model cannot run on {device}. Set device to cpu.")
    if saved.get("dynamic_quantize") and current_plan().settings.precision != "native":
        raise SetupError("A quantised model has its own precision. Remove that setting.")


def _keeps_fp16(saved: dict[str, Any], device: str) -> bool:
    """Return whether to use mixed precision, as the wrapper's `predict` does on a GPU."""
    settings = current_plan().settings
    is_default = (settings.runtime, settings.precision) == ("eager", "native")
    if not (saved.get("fp16") and is_default and device.startswith("cuda")):
        return False
    logger.info("Using mixed precision, as the model's args have fp16. Set precision to change it.")
    return True


def _run_pass(wrapper: Any, inputs: dict[str, Any]) -> Any:
    """Run the wrapper's network, in mixed precision if its args have `fp16`."""
    import torch

    from surehand.core.acceleration.precision import check_no_overflow

    if not wrapper.args.fp16:
        return wrapper.model(**inputs)
    with torch.autocast(wrapper.model.device.type, torch.float16):
        output = wrapper.model(**inputs)
    check_no_overflow(output, "The saved args have fp16. Set `precision: float32`")
    return output


def check_not_blank(text: str) -> str:
    """Refuse blank text, for which LanguageGenerationModel would reuse its previous prompt."""
    if not text or text.isspace():
        raise InvalidInput("the text is empty")
    return check_unicode(text)


class WrappedEncoder(WrappedModel, EncoderModel):
    """Runs the wrapper's network directly, to avoid the process pool and padding of its `predict`.

    An item is one or more windows of tokens, and each window is one row of the network's input.
    """

    def _adapt_to(self, wrapper: Any) -> None:
        super()._adapt_to(wrapper)
        # Quantised layers use one scale for the whole batch, so padding and other rows both change
        # a row's answer.
        self._is_quantised = wrapper.args.dynamic_quantize
        ignores_padding = wrapper.config.model_type in _IGNORES_PADDING
        self._keeps_padding = self._is_quantised or not ignores_padding
        if not self._is_quantised:
            self._speed_up(wrapper.model)

    def _filled(self, tokens: Tokens) -> Tokens:
        """Pad to `max_seq_length` as SimpleTransformers does, if that can change the answer."""
        if not self._keeps_padding:
            return tokens
        return dict(self.tokenizer.pad(tokens, padding="max_length", max_length=self.max_length))

    def _framed(self, ids: list[int], separators: int = 1) -> Tokens:
        """Add the special tokens as SimpleTransformers does, which differs from the tokenizer."""
        self._check_ids(ids)
        cls, ids = self.tokenizer.cls_token_id, ids + [self.tokenizer.sep_token_id] * separators
        if self.model.args.model_type == "xlnet":
            segments = [0] * len(ids) + [_XLNET_CLS_SEGMENT]
            tokens = {"input_ids": [*ids, cls], "token_type_ids": segments}
        else:
            tokens = {"input_ids": [cls, *ids]}
        return self._filled({**tokens, "attention_mask": [1] * (len(ids) + 1)})

    def _whole_ids(self, text: str, step: int) -> list[int]:
        """Tokenise a whole text that will be read in windows, which start `step` tokens apart."""
        maximum = self.options.get("max_windows", _MAX_WINDOWS) * step
        if len(text) <= maximum * _MAX_CHARACTERS_PER_TOKEN:
            encoded = self.tokenizer(check_not_blank(text), add_special_tokens=False, verbose=False)
            ids: list[int] = encoded["input_ids"]
            if len(ids) <= maximum:
                return ids
        raise InvalidInput(
            f"the text is longer than {maximum} tokens. Split it, or raise the max_windows option"
        )

    def _forward(self, items: list[list[Tokens]]) -> list[list[Any]]:
        """Return, for each item, the network's output for each of its windows."""
        rows = [window for windows in items for window in windows]
        size = 1 if self._is_quantised else max(len(items), _WINDOWS_PER_PASS)
        outputs = (
            output
            for start in range(0, len(rows), size)
            for output in self._read(_run_pass(self.model, self._pad(rows[start : start + size])))
        )
        return [list(islice(outputs, len(windows))) for windows in items]

    def _read(self, output: Any) -> Iterator[Any]:
        """Split the output of one pass into a value for each row."""
        yield from output[0].float().cpu()


def cost_of(windows: list[Tokens]) -> int:
    return len(windows) * len(windows[0]["input_ids"])
