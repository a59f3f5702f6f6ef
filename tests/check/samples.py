"""Tiny archives and configs, and a check on a machine of known size."""

import io
import json
import subprocess
import tarfile
import zipfile
from pathlib import Path

import ts

from support.projects import write_tree
from surehand.check.linter import check_path
from surehand.torchserve_files.startup import Machine

JAR = Path(ts.__file__).parent / "frontend" / "model-server.jar"
QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"  # For one that lives a few seconds.
MACHINE = Machine(cores=12, gpus=0, memory=16 * 10**9)
LOOPS = "def handle(data, context):\n    return data and ['ok' for _ in data]\n"
SUREHAND = "from surehand import Handler\n\nclass A: ...\n\nclass Echo(Handler): ...\n"
ONE_WORKER = "minWorkers: 1\nmaxWorkers: 1\n"


def archive(path, name=None, version="1.0", yaml=None, handler=LOOPS, files=(), **declared):
    """A .mar, a .tar.gz or a folder, by the ending of `path`."""
    stem = path.name.partition(".")[0]
    model = {"modelName": name or stem, "modelVersion": version, "handler": "handler.py"}
    members = {"handler.py": handler, "model-config.yaml": yaml, **dict(files)}
    model.update({"configFile": "model-config.yaml"} if yaml is not None else {}, **declared)
    manifest = json.dumps({"runtime": "python", "model": model}, indent=2)
    members = {"MAR-INF/MANIFEST.json": manifest, **members}
    members = {
        name: content.encode() if isinstance(content, str) else content
        for name, content in members.items()
        if content is not None
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".mar":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
            for member, content in members.items():
                file.writestr(member, content)
    elif path.suffix == ".gz":
        with tarfile.open(path, "w:gz") as file:
            for member, content in members.items():
                info = tarfile.TarInfo(f"{stem}/{member}")
                info.size = len(content)
                file.addfile(info, io.BytesIO(content))
    else:
        write_tree(path, members)
    return path


def entry(file="m.mar", without=(), **fields):
    usual = {"minWorkers": 1, "maxWorkers": 1, "batchSize": 1, "maxBatchDelay": 50}
    whole = {"defaultVersion": True, "marName": file, **usual, **fields}
    return {name: value for name, value in whole.items() if name not in without}


def snapshot(models=None, count=None, version="1.0", indent=None, **fields):
    models = {name: {version: each} for name, each in (models or {"m": entry(**fields)}).items()}
    whole = {"name": "s.cfg", "modelCount": len(models) if count is None else count}
    text = json.dumps({**whole, "models": models}, separators=(",", ":"), indent=indent)
    return f"model_snapshot={text}\n"


def models(name="m", version="1.0", **fields):
    table = {name: {version: {"minWorkers": 1, "maxWorkers": 1, **fields}}}
    return f"load_models=all\nmodels={json.dumps(table)}\n"


def config(folder, text):
    return write_tree(folder, {"config.properties": text}) / "config.properties"


def check(path, store=None, fix=False):
    return check_path(path, store, fix, MACHINE)


def brief(report):
    """Such as "error bad-value:3", in order."""
    return [
        f"{each.severity} {each.code}" + (f":{each.place.line}" if each.place.line else "")
        for each in report.findings
    ]


def values(model):
    return {name: setting.value for name, setting in model.settings.items()}


def javap(*classes, flags=("-c",)):
    names = [f"org.pytorch.serve.{name}" for name in classes]
    command = [
        "javap",
        *(f"-J{each}" for each in QUICK_JVM.split()),
        "-p",
        "-constants",
        *flags,
        "-cp",
        JAR,
        *names,
    ]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


SIMPLE_TRANSFORMERS_REPORT = """\
inference_address=http://0.0.0.0:8080
# One worker is enough.
NUM_WORKERS=1
MKL_NUM_THREADS=1
batch_size=8
max_batch_delay=200
""" + snapshot({"news": entry("news.mar", maxWorkers=5, batchSize=8, maxBatchDelay=200)})

MANY_LOADS_REPORT = """\
inference_address=http://0.0.0.0:8080
management_address=http://0.0.0.0:8080
metrics_format=prometheus
load_models=all
models={\\
  "newmodel": {\\
    "1.0": {\\
      "defaultVersion": true, "marName": "testmodel.mar",\\
      "minWorkers": 1, "maxWorkers": 1, "batchSize": 4, "maxBatchDelay": 30\\
    }\\
  }\\
}
"""
