"""Building a SimpleTransformers wrapper that is fit to serve."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from surehand.core.errors import InvalidInput, SetupError, quote, suggest
from surehand.models.base import read_json, require
from surehand.models.huggingface.limits import check_unicode
from surehand.models.huggingface.missing_weights import refusing_random_heads
from surehand.models.huggingface.pretrained import check_tokenizer
from surehand.models.huggingface.text import TextModel, embedding_rows
from surehand.models.simple_transformers import ARGS_FILE, EXTRA, architecture_of

# A folder remembers how it was trained. None of that may reach a server.
_SERVING_ARGS = {
    "silent": True,
    "no_cache": True,
    "use_cached_eval_features": False,
    "use_multiprocessed_decoding": False,
    "fp16": False,
    "n_gpu": 1,
    "thread_count": None,
    "manual_seed": None,
    "wandb_project": None,
    # These name the model that training began from, which would be downloaded.
    "tokenizer_name": None,
    "config_name": None,
    "base_marian_model_name": None,
}
_NEEDS_MORE_THAN_TEXT = ("layoutlm", "layoutlmv2", "eet5", "rag-token", "rag-sequence")


class WrappedModel(TextModel):
    """`self.model` is the wrapper. It is built on the CPU, and placed like any other model."""

    _wrapper_class: ClassVar[str]
    """Its path below the `simpletransformers` package."""
    _head: ClassVar[str] = ""
    """How the saved architecture's name must end. The library fills any other head at random."""
    _transformers5_stand_in: ClassVar[str | None] = None
    """For a wrapper that needs transformers 4: the handler that reads its folder without it."""
    _option_types: ClassVar[dict[str, type]] = {
        "args": dict,
        "model_type": str,
        "trust_remote_code": bool,
    }

    def load(self, model_dir: Path, device: str) -> Any:
        self._check_options()
        self._check_no_code(model_dir)
        saved = {**read_json(model_dir / ARGS_FILE), **self.options.get("args", {})}
        model_type = self._model_type(model_dir, saved)
        self._check_folder(model_dir, model_type)
        _check_runnable(saved, model_type, device)
        cls = self._import_wrapper()
        with refusing_random_heads(model_dir):
            wrapper = self._build(cls, model_dir, model_type, self._args(saved))
        self._check_arg_names(wrapper.args)
        self.tokenizer = getattr(wrapper, "encoder_tokenizer", None) or wrapper.tokenizer
        check_tokenizer(self.tokenizer, model_dir)
        self.max_length = wrapper.args.max_seq_length
        self._embedding_rows = embedding_rows(wrapper.model)
        self._adapt_to(wrapper)
        self._suit_chunks_to(device)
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
        require("simpletransformers", EXTRA)
        module, _, name = self._wrapper_class.rpartition(".")
        version = require("transformers", EXTRA).__version__
        if self._transformers5_stand_in and int(version.partition(".")[0]) >= 5:
            raise SetupError(
                f"SimpleTransformers' {name} needs transformers 4, and {version} is installed. "
                "Run `pip install 'transformers>=4.56,<5' 'datasets<5'`, or serve the same folder "
                f"with surehand.{self._transformers5_stand_in}."
            )
        return getattr(import_module(f"simpletransformers.{module}"), name)

    def _args(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A dict, which the library merges over the saved args. An object would replace them."""
        # `config` goes to from_pretrained, so a folder could otherwise vouch for its own code.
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
        positions = getattr(wrapper.model.config, "max_position_embeddings", None) or -1
        if 0 < positions < self.max_length:
            raise SetupError(
                f"max_seq_length is {self.max_length}, and the model has {positions} positions. "
                "Lower it in the args option."
            )

    def _clip(self, text: str) -> str:
        return super()._clip(checked(text))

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


def checked(text: str) -> str:
    """Blank text has no answer, and makes the library's generator reuse its last prompt."""
    if not text or text.isspace():
        raise InvalidInput("the text is empty")
    return check_unicode(text)
