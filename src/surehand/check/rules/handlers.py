"""Rules for whether TorchServe's worker can import the handler and find its entry point."""

from __future__ import annotations

import ast
import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from surehand.check.context import LintContext
from surehand.check.findings import Finding
from surehand.check.redaction import shown
from surehand.check.rules.registry import Findings, archive_rule
from surehand.torchserve_files.archive import Archive
from surehand.torchserve_files.code import Import
from surehand.torchserve_files.defaults import BUILT_IN_HANDLERS
from surehand.torchserve_files.members import MANIFEST

# If one of these is missing here, the server may still have it, so it gets only a warning.
_COMMON_LIBRARIES = """PIL accelerate albumentations bitsandbytes boto3 captum cv2 datasets
    deepspeed detectron2 diffusers easyocr einops fairseq faiss huggingface_hub
    intel_extension_for_pytorch joblib keras librosa lightning matplotlib mmcv mmdet nltk
    numpy nvidia onnx onnxruntime openvino optimum pandas peft pippy pytorch_lightning requests
    safetensors scipy sentence_transformers sentencepiece simpletransformers skimage sklearn
    soundfile spacy tensorflow tensorrt tensorrt_llm tiktoken timm tokenizers torch_tensorrt
    torchaudio torchtext torchvision tqdm transformers ultralytics vllm""".split()  # noqa: SIM905
_DIES = "every worker dies as it loads, and requests hang"
_FLATTENS = "--extra-files packs a folder's contents, not the folder: pass the one above it"


@archive_rule
def handler_is_there(archive: Archive, context: LintContext) -> Findings:
    node, module = archive.manifest.field("handler"), archive.handler_module
    runtime = archive.manifest.runtime
    is_cpp = runtime and runtime.value == "LSP"
    if archive.damage or is_cpp or (not node and context.config.text("default_service_handler")):
        return
    if not node:
        message = (
            "the manifest names no handler" if archive.manifest.root else f"it has no {MANIFEST}"
        )
        help = "pack it with `surehand pack` or torch-model-archiver"
        yield Finding("bad-handler", archive.place, message, _DIES, help, is_error=True)
        return
    files = [archive.metadata.handler_file] if archive.is_packed else []
    is_carried = archive.is_packed or module in archive.code.importable
    if not is_carried and archive.manifest.text("handler") not in BUILT_IN_HANDLERS:
        files = (
            [] if "." in module and _is_installed(module.partition(".")[0]) else [f"{module}.py"]
        )
    for file in (each for each in files if each not in archive.members.sizes):
        message = f"the handler {shown(file)} is not in the archive"
        help = "pack it again, with --handler FILE.py"
        yield Finding("bad-handler", node.place, message, _DIES, help, is_error=True)


@archive_rule
def code_parses(archive: Archive, _: LintContext) -> Findings:
    for module in archive.code.modules:
        if error := module.error:
            message = f"{shown(module.file)} is not valid Python: {error.msg}"
            help = "mend it, and pack it again"
            yield Finding("bad-handler", module.place(error), message, _DIES, help, is_error=True)


@archive_rule
def entry_point(archive: Archive, _: LintContext) -> Findings:
    module, node = archive.code.handler, archive.manifest.field("handler")
    if not module or not node or module.error or archive.is_packed:
        return
    function = archive.manifest.text("handler").partition(":")[2] or "handle"
    classes = {each.name: each for each in module.statements() if isinstance(each, ast.ClassDef)}
    place, message, help = node.place, "", f"add a function {function}(data, context)"
    if function in classes:
        message = f"{shown(function)} is a class, and TorchServe calls it as a function"
        help = "name the file alone as the handler"
    elif module.bound_names() & {function, "*"} or (classes and archive.is_surehand):
        return
    elif len(classes) != 1:
        listed = f"the classes {', '.join(classes)}" if classes else "no class of its own"
        message = f"{shown(module.file)} has {listed} and no function {shown(function)}"
        help += ", or move all classes but one to another file" if classes else ", or a subclass"
        place = module.place([*classes.values()][1]) if classes else place
    elif lacking := _lacking_methods(*classes.values()):
        message = f"{next(iter(classes))} has no method {lacking}"
        place, help = module.place(*classes.values()), "add it, or subclass BaseHandler"
    if message:
        yield Finding("bad-handler", place, message, _DIES, help, is_error=True)


def _lacking_methods(cls: ast.ClassDef) -> str:
    if cls.decorator_list or any(
        getattr(base, "id", "") not in ("object", "ABC") for base in cls.bases
    ):
        return ""
    words = {getattr(node, part, "") for node in ast.walk(cls) for part in ("name", "attr", "id")}
    return " or ".join(name for name in ("initialize", "handle") if name not in words)


@archive_rule
def imports(archive: Archive, _: LintContext) -> Findings:
    for module in archive.code.modules:
        for each in module.imports():
            top = each.module.partition(".")[0]
            if each.is_beyond_top:
                message = "a relative import, in a file that is in no package"
                help = "the archiver puts each file at the top: import it by its name alone"
                yield Finding("flattened-file", each.place, message, _DIES, help, is_error=True)
            elif each.module not in archive.code.importable and not _is_installed(top):
                yield from _missing_module(each, archive)


def _missing_module(needed: Import, archive: Archive) -> Findings:
    parts, carried = needed.module.split("."), archive.code.importable
    top, place, name = parts[0], needed.place, shown(needed.module)
    listing = archive.manifest.text("requirementsFile") or "requirements.txt"
    content = archive.members.texts.get(listing, b"")
    requirements = content.decode(json.detect_encoding(content), "replace").lower()
    is_listed = top.lower() in requirements.replace("-", "_")
    is_library = top in _COMMON_LIBRARIES or is_listed
    loose = next((each for each in [*parts[1:], *needed.names] if each in carried), None)
    if loose and not is_library and top not in carried and loose != archive.handler_module:
        message = (
            f"{name} is imported from a package, but {loose}.py lies at the top of the archive"
        )
        yield Finding("flattened-file", place, message, _DIES, _FLATTENS, is_error=True)
    elif top in carried or not (is_library or requirements):
        message = f"{name} is neither in the archive nor installed here"
        help = "add it with --extra-files, or if it is a library, name it in --requirements-file"
        yield Finding("missing-module", place, message, _DIES, help, is_error=True)
    elif not (is_library and requirements):
        message = f"{name} is not installed here, nor among the archive's requirements"
        effect = f"unless the server has it, {_DIES}"
        yield Finding("missing-module", place, message, effect, "name it in --requirements-file")


def _is_installed(module: str) -> bool:
    """Whether a top-level module is installed outside the current folder. No code is run."""
    if module in sys.stdlib_module_names:
        return True
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        return False
    places = spec.submodule_search_locations or [spec.origin or ""] if spec else []
    return any(Path(place).absolute().parent != Path.cwd() for place in places)


@archive_rule
def flattened_data(archive: Archive, _: LintContext) -> Findings:
    files = archive.code.files
    for module in archive.code.modules if not archive.is_packed else ():
        for node in ast.walk(module.tree):
            text = _relative_path(node)
            if text not in files and "/" in text and PurePosixPath(text).name in files:
                assert isinstance(node, ast.expr)
                message = f"{shown(text)} lies at the top of the archive, without its folder"
                effect = "the handler does not find it there"
                yield Finding("flattened-file", module.place(node), message, effect, _FLATTENS)


def _relative_path(node: ast.AST) -> str:
    """The relative path in a string literal or in the last arguments of a `join`, or ""."""
    is_join = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "join"
    parts = node.args[1:] if isinstance(node, ast.Call) and is_join else [node]
    texts = [getattr(each, "value", None) for each in parts if isinstance(each, ast.Constant)]
    if len(texts) < len(parts) or (is_join and len(parts) < 2):
        return ""
    text = "/".join(map(str, texts)).removeprefix("./")
    return text if re.fullmatch(r"\w[\w./-]{0,200}", text) else ""
