"""The handler that reads the text in an image with EasyOCR."""

from __future__ import annotations

import base64
import io
import sys
from pathlib import Path
from typing import Any, ClassVar, Literal, TypedDict

from surehand.core.acceleration.plan import current_plan
from surehand.core.devices.placement import place
from surehand.core.errors import InvalidInput, SetupError, quote
from surehand.models.base import ReadyMade, require
from surehand.models.catalog import easyocr_weights_folder
from surehand.models.images import read_image

_CANVAS_SIZE = 2560


class Line(TypedDict):
    text: str
    score: float | None
    box: list[list[float]]


class EasyOCRReader(ReadyMade):
    """An item is an image. An answer is its lines: `[{"text": ..., "score": ..., "box": ...}]`."""

    # EasyOCR reads one image at a time, so a larger chunk would only delay other requests.
    max_batch_size = 1
    max_batch_cost: float | None = 1_000_000
    _option_types: ClassVar[dict[str, type]] = {
        "canvas_size": int,
        "languages": list,
        "quantize": bool,
        "recog_network": str,
        "trust_remote_code": bool,
    }

    def load(self, model_dir: Path, device: str) -> Any:
        self._check_options()
        self._canvas_size = self.options.get("canvas_size", _CANVAS_SIZE)
        if self._canvas_size < 32:
            raise SetupError(f"handler: canvas_size must be 32 or more, not {self._canvas_size}.")
        is_native = current_plan().settings.precision == "native"
        if self.options.get("quantize") and not is_native:
            raise SetupError("handler: quantize and the precision setting conflict. Remove one.")
        easyocr = require("easyocr", extra="easyocr")
        languages = self.options.get("languages", ["en"])
        network = self.options.get("recog_network", "standard")
        code_folder = str(self._code_folder(easyocr, network, model_dir))
        try:
            reader = easyocr.Reader(
                languages,
                gpu=device != "cpu" and device,
                model_storage_directory=str(easyocr_weights_folder(model_dir)),
                user_network_directory=code_folder,
                recog_network=network,
                quantize=self.options.get("quantize", is_native),
                download_enabled=False,
                verbose=False,
            )
        except FileNotFoundError as error:
            raise SetupError(
                f"{error}. Put EasyOCR's weights for {languages} in {model_dir}, or set "
                "`languages` in the handler: section of model-config.yaml."
            ) from None
        finally:
            if code_folder in sys.path[-1:]:
                sys.path.pop()
        if not self.examples and not self._overrides("preprocess"):
            self.examples = [_example_image()]
        _apply_precision(place(reader, device))
        return reader

    def _code_folder(self, easyocr: Any, network: str, model_dir: Path) -> Path:
        """Choose the folder for custom networks, which EasyOCR creates and adds to `sys.path`."""
        generations = easyocr.config.recognition_models.values()
        if network == "standard" or any(network in each for each in generations):
            return Path(easyocr.config.BASE_PATH, "dict")  # This folder exists and has no code.
        if not self.options.get("trust_remote_code"):
            raise SetupError(
                f"handler: recog_network {quote(network)} is not one of EasyOCR's, so it would run "
                "code from the model folder. If you trust that, set trust_remote_code: true."
            )
        nested = model_dir / "user_network"
        return nested if nested.is_dir() else model_dir

    def preprocess(self, content: bytes) -> Any:
        """Decode the image here, since EasyOCR has no pixel limit and opens text as a URL."""
        import numpy as np

        image = read_image(content)
        if min(image.size) * self._canvas_size <= max(image.size):
            raise InvalidInput(f"the image is too thin to read: {image.width} x {image.height}")
        return np.asarray(image)

    def cost(self, pixels: Any) -> int:
        return int(pixels.shape[0] * pixels.shape[1])

    def predict(
        self,
        images: list[Any],
        paragraph: bool = False,
        allowlist: str | None = None,
        blocklist: str | None = None,
        decoder: Literal["greedy", "beamsearch"] = "greedy",
        rotation_info: list[Literal[90, 180, 270]] | None = None,
        min_size: int = 20,
        text_threshold: float = 0.7,
        low_text: float = 0.4,
        link_threshold: float = 0.4,
    ) -> list[list[Line]]:
        thresholds = {
            "text_threshold": text_threshold,
            "low_text": low_text,
            "link_threshold": link_threshold,
        }
        for name, value in thresholds.items():
            if not 0 < value <= 1:
                raise InvalidInput(f"{name} must be above 0 and at most 1, not {value}")
        parameters = {
            "paragraph": paragraph,
            "allowlist": allowlist,
            "blocklist": blocklist,
            "decoder": decoder,
            "rotation_info": list(dict.fromkeys(rotation_info or ())),
            "min_size": min_size,
            "canvas_size": self._canvas_size,
            **thresholds,
        }
        return [
            [_line(*found) for found in self.model.readtext(image, **parameters)]
            for image in images
        ]


def _apply_precision(reader: Any) -> None:
    import numpy as np
    import torch

    from surehand.core.acceleration.precision import apply_precision

    def probe() -> list[Any]:
        image = read_image(base64.b64decode(_example_image())).resize((192, 64))
        pixels = torch.tensor(np.array(image), device=reader.device).permute(2, 0, 1) / 127.5 - 1
        no_text = torch.zeros(1, 1, dtype=torch.long, device=reader.device)
        return [reader.detector(pixels[None])[0], reader.recognizer(pixels[None, :1], no_text)]

    apply_precision(reader.detector, reader.recognizer, probe=probe)


def _line(corners: Any, text: str, score: float | None = None) -> Line:
    """Convert one of EasyOCR's results. With `paragraph`, the results have no score."""
    box = [[float(x), float(y)] for x, y in corners]
    return Line(text=text, score=None if score is None else float(score), box=box)


def _example_image() -> str:
    """Draw a word, so that the warm-up runs the recogniser as well as the detector."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (48, 24), "white")
    ImageDraw.Draw(image).text((8, 6), "Hello", fill="black")
    file = io.BytesIO()
    image.resize((192, 96)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
