"""Where one thread's time goes in a bulk request to the classifier, operator by operator."""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import onnxruntime
import torch
from measuring import MODEL, cpu_name, read_texts

from surehand import TextClassifier
from surehand.repository.hub import download
from surehand.testing import Client

SHOWN = 6


def client(texts: list[str], **settings: str) -> Client[TextClassifier]:
    made = Client(TextClassifier, download(MODEL), device="cpu", threads=1, **settings)
    made.predict(texts[:16])
    return made


def in_torch(texts: list[str]) -> tuple[Counter[str], float]:
    model = client(texts)
    with torch.profiler.profile() as profile:
        started = time.perf_counter()
        model.predict(texts)
        whole = time.perf_counter() - started
    return Counter({e.key: e.self_cpu_time_total / 1e6 for e in profile.key_averages()}), whole


def in_onnx(texts: list[str], precision: str, folder: str) -> tuple[Counter[str], float]:
    sessions, start = [], onnxruntime.InferenceSession

    def profiled(path, options, **named):
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/{precision}"
        sessions.append(start(path, options, **named))
        return sessions[-1]

    with mock.patch.object(onnxruntime, "InferenceSession", profiled):
        model = client(texts, runtime="onnx", precision=precision)
    began = time.time_ns()
    model.predict(texts)
    whole, seconds = (time.time_ns() - began) / 1e9, Counter()
    for session in sessions:
        since = (began - session.get_profiling_start_time_ns()) / 1000
        for event in json.loads(Path(session.end_profiling()).read_text()):
            if event["cat"] == "Node" and event["ts"] >= since:
                seconds[event["args"]["op_name"]] += event["dur"] / 1e6
    return seconds, whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path)
    texts = read_texts(parser.parse_args().texts, 256)
    print(f"{cpu_name()}; one thread\n\n| | Shares of the time |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        profiles = {"torch float32": in_torch(texts)}
        profiles |= {f"ONNX {each}": in_onnx(texts, each, folder) for each in ("float32", "int8")}
    for title, (seconds, whole) in profiles.items():
        largest = seconds.most_common(SHOWN)
        largest.append(("all else", whole - sum(each for _, each in largest)))
        print(f"| {title} | {', '.join(f'{name} {each / whole:.0%}' for name, each in largest)} |")


if __name__ == "__main__":
    main()
