"""CUDA in the forked workers of the real Multi Model Server, with `preload_model=true`.

These tests need a CUDA build of torch, but no GPU. A process that has only asked whether there is
a GPU already forks children that cannot use CUDA.
"""

import io
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont

from support.mms import BASE_PYTHON, MMS_PYTHON, stock_mms
from support.projects import write_tree
from support.servers import pack, plain_archive

CLASSIC = Path(__file__).with_name("classic_reader.py").read_text()
GUARDED = CLASSIC.replace("class Classic", "from surehand import guarded\n@guarded\nclass Classic")
HANDLER = f"""
import torch
from surehand import EasyOCRReader

class Reader(EasyOCRReader):
    def postprocess(self, lines):
        return dict(text=" ".join(line["text"] for line in lines), cuda=reach_for_cuda())

{CLASSIC[CLASSIC.index("def reach_for_cuda") :]}
"""
FORK_ERROR = "Cannot re-initialize CUDA in forked subprocess"


@contextmanager
def preloading(archive, folder):
    """Links the server in from its own environment: installing it would replace the archiver."""
    assert torch.backends.cuda.is_built()
    (folder / "linked").mkdir()
    (folder / "linked/mms").symlink_to(next(MMS_PYTHON.parents[1].glob("lib/*/site-packages/mms")))
    how = {"python": sys.executable, "env": {"PYTHONPATH": str(folder / "linked")}}
    with stock_mms(archive, "preload_model=true", **how, initial_workers=2) as server:
        yield server


def read_hello(archive, folder):
    image, png = Image.new("RGB", (128, 64), "white"), io.BytesIO()
    ImageDraw.Draw(image).text((10, 12), "Hello", "black", ImageFont.load_default(30))
    image.save(png, "PNG")
    with preloading(archive, folder) as server:
        answer = server.post("/predictions/{}", content=png.getvalue())
    assert answer.status_code == 200, answer.text
    assert answer.json()["text"] == "Hello"
    return answer.json()["cuda"]


def plain(code, folder, *flags):
    write_tree(folder, {"ocr.py": code})
    return plain_archive(folder / "ocr.py", folder / "store", *flags, python=BASE_PYTHON)


def assert_cuda_could_start(outcome):
    assert outcome.startswith("cuda:" if torch.cuda.is_available() else "Found no NVIDIA driver")


def test_without_surehand_the_fork_error_is_seen(weights_dir, tmp_path):
    assert FORK_ERROR in read_hello(
        plain(CLASSIC, tmp_path, "--extra-files", weights_dir), tmp_path
    )


def test_it_is_gone_with_a_surehand_handler(weights_dir, tmp_path):
    write_tree(tmp_path, {"code/ocr.py": HANDLER})
    flags = ["--model-dir", weights_dir, "--server", "mms", "--no-trial"]
    archive = pack(tmp_path / "code/ocr.py", tmp_path / "out", *flags)
    assert_cuda_could_start(read_hello(archive, tmp_path))


def test_it_is_gone_once_the_same_handler_is_guarded(weights_dir, tmp_path):
    archive = plain(GUARDED, tmp_path, "--extra-files", weights_dir)
    assert_cuda_could_start(read_hello(archive, tmp_path))


def test_where_the_import_has_used_cuda_the_error_names_the_setting(tmp_path):
    code = (
        "import torch, surehand\n"
        "torch.cuda.is_available()\n"
        "class Early(surehand.Handler):\n"
        "    def load(self, model_dir, device): return torch.zeros(1).to('cuda')\n"
        "    def predict(self, items): return items\n"
    )
    with preloading(plain(code, tmp_path), tmp_path) as server:
        error = server.v1(["a"]).json()["error"]
        server.wait_for(lambda: FORK_ERROR in server.log, "torch's own error")
    assert "set preload_model=false" in error
