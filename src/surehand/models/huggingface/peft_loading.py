"""Applies a PEFT adapter to the network that a library has loaded.

The libraries can apply adapters themselves. But they then hide which weights are missing, ignore
the adapter if peft is not installed, and may read the base model from outside the folder. So they
get a folder without the adapter, and the adapter is applied here.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from surehand.core.devices.resources import is_out_of_memory
from surehand.core.errors import SetupError, summarize
from surehand.core.scratch import scratch_folder
from surehand.models.base import read_json, require
from surehand.models.huggingface import peft_folders
from surehand.models.huggingface.tasks import architecture_of

_LAST_LAYER = re.compile(r".*\.(classifier|score|out_proj)\.weight")
_HEAD_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
# These work only inside PeftModel's own forward, which adds tokens or chooses among adapters.
_NEEDS_PEFT_MODEL = ("ADAPTION_PROMPT", "POLY", "XLORA")


class Adapter:
    def __init__(self, folder: Path, title: Path) -> None:
        """`folder` holds the adapter and its base model. Error messages call it `title`."""
        peft_folders.check_has_base(folder, str(title))
        self._peft = require("peft", extra="peft")
        self._folder, self._title = folder, title
        try:
            self._config = self._peft.PeftConfig.from_pretrained(str(folder))
        except (KeyError, TypeError, ValueError) as error:
            file = title / peft_folders.ADAPTER_CONFIG
            raise SetupError(f"PEFT cannot read {file}: {summarize(error)}") from error
        is_activated = getattr(self._config, "alora_invocation_tokens", None)
        kind = (
            "activated LoRA" if is_activated else self._peft.PeftType(self._config.peft_type).value
        )
        if is_activated or self._config.is_prompt_learning or kind in _NEEDS_PEFT_MODEL:
            raise SetupError(
                f"{title} is a PEFT adapter of the kind {kind}, which no ready-made handler "
                "serves. Write a handler (surehand new NAME) that loads it with peft."
            )
        weights = self._peft.load_peft_weights(str(folder), device="cpu")
        self._shapes = {_plain_name(name): weight.shape for name, weight in weights.items()}

    def network_config(self) -> dict[str, Any]:
        """Return config.json for the tuned network, whose head may differ from the base model's."""
        config: dict[str, Any] = read_json(self._folder / "config.json")
        architecture = architecture_of(self._folder)
        if architecture:
            config["architectures"] = [architecture]
        heads = (name for name in self._shapes if "attn" not in name and "attention" not in name)
        last = next((name for name in heads if _LAST_LAYER.fullmatch(f".{name}")), None)
        if last and architecture.endswith("Classification"):
            count = self._shapes[last][0]
            if count != len(config.get("id2label") or ()):  # PEFT saves no names of labels.
                config["id2label"] = {index: f"LABEL_{index}" for index in range(count)}
                config.pop("label2id", None)
                config.pop("num_labels", None)
        return config

    def supplies(self, name: str) -> bool:
        """Return whether the adapter replaces this weight of the network."""
        return name in self._shapes

    def apply_to(self, network: Any) -> None:
        """Change the network in place. It keeps its class, so every speed setting still works."""
        self._fit_vocabulary(network)
        # With a task, PEFT would insist on a saved head, which transformers' add_adapter omits.
        self._config.task_type, self._config.inference_mode = None, True
        try:
            tuned = self._peft.PeftModel(network, self._config, autocast_adapter_dtype=False)
            # `PeftModel.from_pretrained` makes these two calls, but returns no report.
            report = tuned.load_adapter(
                str(self._folder),
                tuned.active_adapter,
                torch_device="cpu",
                autocast_adapter_dtype=False,
                key_mapping=getattr(network, "_checkpoint_conversion_mapping", None),
                strict_adapter_check="ignore",
            )
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise self._misfit(network, f"PEFT says: {summarize(error)}") from error
        # With bias="all", PEFT saves the biases of a head twice.
        unused = [name for name in report.unexpected_keys if not _HEAD_COPY.search(name)]
        if names := [*unused, *report.missing_keys]:
            raise self._misfit(network, f"Only one of them has {min(names)}.")
        if _merges_exactly(network):
            tuned.merge_and_unload()
            vars(network).pop("peft_config", None)
        network.eval()

    def _misfit(self, network: Any, detail: str) -> SetupError:
        return SetupError(
            f"The adapter in {self._title} does not fit its base model as a "
            f"{type(network).__name__}, so the answers would be wrong. Check that both are the "
            f"ones that were trained together, and the values in {peft_folders.ADAPTER_CONFIG}, "
            f"such as task_type. {detail}"
        )

    def _fit_vocabulary(self, network: Any) -> None:
        """Resize the embeddings if tokens were added in training."""
        for name, module in network.named_modules():
            shape = self._shapes.get(f"{name}.weight")
            rows = getattr(module, "num_embeddings", None)
            if shape and rows and shape[0] != rows and module is network.get_input_embeddings():
                network.resize_token_embeddings(shape[0], mean_resizing=False)
                return


def _plain_name(name: str) -> str:
    """Turn the name of a weight in an adapter's file into its name in the network."""
    return re.sub(r"^base_model\.model\.|(token_adapter\.)?base_layer\.", "", name)


def _merges_exactly(network: Any) -> bool:
    """Return whether adding the adapter into the weights, which is faster, keeps the answers.

    Half-precision and quantised weights would round its changes away. A weight that two layers
    share would change for both.
    """
    import torch
    from peft.tuners.tuners_utils import BaseTunerLayer

    from surehand.core.acceleration.precision import is_quantised

    if network.dtype != torch.float32 or is_quantised(network):
        return False
    uses = [id(weight) for _, weight in network.named_parameters(remove_duplicate=False)]
    tuned = (
        each.get_base_layer() for each in network.modules() if isinstance(each, BaseTunerLayer)
    )
    return all(uses.count(id(weight)) == 1 for layer in tuned for weight in layer.parameters())


@contextmanager
def without_adapters(model_dir: Path) -> Iterator[tuple[Path, dict[Path, Adapter]]]:
    """Yield a folder of the model without its adapters, and each adapter by its network's path."""
    if not peft_folders.adapter_folders(model_dir):
        yield model_dir, {}
        return
    with scratch_folder() as scratch:
        whole = peft_folders.with_bases(model_dir, scratch, _cached_model)
        parts = peft_folders.adapter_folders(whole)
        plain, adapters = peft_folders.linked_copy(whole, scratch, parts), {}
        for part in parts:
            relative = part.relative_to(whole)
            adapter = adapters[plain / relative] = Adapter(part, model_dir / relative)
            for name in (peft_folders.ADAPTER_CONFIG, "config.json"):
                (plain / relative / name).unlink(missing_ok=True)
            (plain / relative / "config.json").write_text(json.dumps(adapter.network_config()))
        yield plain, adapters


def _cached_model(model_id: str, revision: str | None) -> Path | None:
    """Find a model in Hugging Face's cache. Only the commands download, never a worker."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model_id, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None
