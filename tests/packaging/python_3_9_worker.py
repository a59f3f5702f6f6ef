"""Answers one request from the unpacked archive that it lies in, then imports the named modules."""

import importlib
import sys
from pathlib import Path
from unittest.mock import MagicMock

from surehand_entry import handle
from ts.context import Context, RequestProcessor

import surehand
from surehand.core.schema.signature import Signature

assert sys.version_info[:2] == (3, 9)
assert Path(surehand.__file__).resolve().parents[1] == Path.cwd()
context = Context("model", str(Path.cwd()), {}, 1, None, "")
handle(None, context)
context.request_processor = [RequestProcessor({"explain": "False"})]
body = b'{"instances": ["a", 1], "parameters": {"times": "2"}}'
print(handle([{"body": body}], context)[0].decode())


class Words(surehand.StreamHandler):
    def stream(self, text: str):
        yield from text.split()


words = surehand.Client(Words)
assert (list(words.stream("a b")), words.predict(["a b"])) == (["a", "b"], ["ab"])

# That took only the standard library. A model's own libraries are mocked from here on, so that the
# modules that import them run to their end.
for library in ("numpy", "onnx", "torch", "torch.nn.functional", "torch.utils"):
    sys.modules[library] = MagicMock(ndarray=type("ndarray", (), {}), Tensor=type("Tensor", (), {}))
for part in ("", ".cache_utils", ".modeling_outputs", ".pipelines.base", ".utils"):
    sys.modules[f"transformers{part}"] = MagicMock()
modules = [importlib.import_module(name) for name in sys.argv[1:]]
print(f"Imported {len(modules)} modules.")

public = [getattr(surehand, name) for name in surehand.__all__ if name != "KServeModel"]
ready_made = [each for each in public if each.__module__.startswith("surehand.models.")]
assert len(ready_made) > 15
for handler in ready_made:
    Signature(handler)
