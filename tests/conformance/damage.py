"""Ways to damage a folder's weights, for each file format."""

import io
import re
import zipfile
from contextlib import contextmanager

_WEIGHTS = (
    *(".safetensors", ".pt", ".pt2", ".pth", ".keras", ".onnx"),
    *(".joblib", ".pkl", ".skops", ".ubj", ".lgb"),
)


def damages(root, unused):
    """Yield a description, a file and damaged content for it, for each file of weights."""
    files = sorted(file for file in root.rglob("*") if _holds_weights(file))
    assert files, "Add this model's file format to damage.py."
    for file in files:
        content = file.read_bytes()
        yield "truncated", file, content[: len(content) // 2]
        yield "empty", file, b""
        if file.suffix in _FORMATS:
            tensors, write = _FORMATS[file.suffix](content)
            for description, changed in _changes(tensors, unused):
                yield description, file, write(changed)


def _holds_weights(file):
    return file.suffix in _WEIGHTS or file.name == "pytorch_model.bin"


@contextmanager
def replaced(file, content):
    """The original is moved aside, not overwritten, because a loaded model may have it mapped."""
    original = file.rename(file.with_name("original"))
    file.write_bytes(content)
    try:
        yield
    finally:
        original.replace(file)


def _changes(tensors, unused):
    used = [name for name in tensors if not (unused and re.search(unused, name))]
    by_size = sorted(used, key=lambda name: (tensors[name].nbytes, name))
    # The largest tensor of each part: the embeddings, the encoder, the head and so on.
    parts = {tuple(name.removeprefix("base_model.model.").split(".")[:2]): name for name in by_size}
    for name in parts.values():
        yield f"without {name}", {key: each for key, each in tensors.items() if key != name}
    yield "with a prefix on each name", {f"net.{key}": each for key, each in tensors.items()}
    matrices = [name for name in by_size if tensors[name].ndim > 1 and len(tensors[name]) > 1]
    for name in {*matrices[:1], *matrices[-1:]}:
        yield f"with a row too few in {name}", {**tensors, name: tensors[name][1:]}


def _safetensors(content):
    from safetensors.torch import load, save

    def write(tensors):
        return save({name: each.contiguous() for name, each in tensors.items()}, {"format": "pt"})

    return load(content), write


def _state_dict(content):
    import torch

    def write(tensors):
        torch.save(tensors, file := io.BytesIO())
        return file.getvalue()

    return torch.load(io.BytesIO(content)), write


def _onnx(content):
    import onnx

    model = onnx.load_from_string(content)

    def write(tensors):
        del model.graph.initializer[:]
        model.graph.initializer.extend(map(onnx.numpy_helper.from_array, tensors.values(), tensors))
        return model.SerializeToString()

    return {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}, write


def _keras(content):
    import h5py

    members, tensors = _unzipped(content), {}

    def note(name, node):
        if isinstance(node, h5py.Dataset):
            tensors[name.replace("/", ".")] = node[()]

    def write(changed):
        with h5py.File(weights := io.BytesIO(), "w") as file:
            for name, tensor in changed.items():
                file[name.replace(".", "/")] = tensor
        return _zipped({**members, "model.weights.h5": weights.getvalue()})

    with h5py.File(io.BytesIO(members["model.weights.h5"])) as file:
        file.visititems(note)
    return tensors, write


def _torch_zip(content):
    """TorchScript and torch.export keep each tensor's bytes in a member, which has no shape."""
    import numpy as np

    members = _unzipped(content)
    names = [name for name in members if name.rpartition("/")[2].removeprefix("weight_").isdigit()]
    tensors = {name: np.frombuffer(members.pop(name), np.uint8) for name in names}
    assert tensors
    return tensors, lambda changed: _zipped(members | {k: v.tobytes() for k, v in changed.items()})


def _unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


# Estimators and boosters have no named tensors, and EasyOCR knows its .pth files by their hashes.
_FORMATS = {
    ".safetensors": _safetensors,
    ".bin": _state_dict,
    ".onnx": _onnx,
    ".keras": _keras,
    ".pt": _torch_zip,
    ".pt2": _torch_zip,
}
