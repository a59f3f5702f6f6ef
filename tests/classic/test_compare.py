"""`surehand compare`, between the real TorchServe and the built-in server."""

import json

import pytest

from classic.stores import HANDLERS, archive
from support.servers import surehand

pytestmark = pytest.mark.slow


def compare(old, new, samples, *flags):
    result = surehand("compare", old, new, "--samples", samples, *flags)
    return result.returncode, result.stdout


def test_a_network_agrees_on_both_servers(pair, tmp_path):
    (tmp_path / "rows.jsonl").write_text("[1, 2, 3]\n[0, 0.5, -1]\n")
    urls = pair.torchserve.url, pair.surehand.url
    status, output = compare(*urls, tmp_path / "rows.jsonl", "--model", "scripted")
    assert status == 0, output
    assert "Identical byte for byte: 2." in output
    status, output = compare(*urls, tmp_path / "rows.jsonl", "--model", "absent")
    assert status == 2
    assert "Model not found: absent" in output


def test_text_bytes_and_failures_are_told_apart(pair, tmp_path):
    orders = [{"answer": "héllo"}, {"make": "bytes"}, {"make": "nan"}, {"raise": "value"}]
    (tmp_path / "orders.jsonl").write_text("\n".join(map(json.dumps, orders)))
    old = f"{pair.torchserve.url}/predictions/moody"
    status, output = compare(old, pair.surehand.url, tmp_path / "orders.jsonl", "--json")
    report = json.loads(output)
    assert (status, report["identical"], report["both_failed"]) == (1, 2, 2)


def test_files_go_to_torchserve_and_to_one_version_in_a_store(pair, tmp_path):
    for version in ("1.0", "2.0"):
        handler, extra = HANDLERS / "greeter:answer", [HANDLERS / "lib"]
        archive(tmp_path / "store", "greeter", handler, version=version, extra=extra)
        (tmp_path / "store/greeter.mar").rename(tmp_path / f"store/greeter-{version}.mar")
    (tmp_path / "bodies").mkdir()
    for name, content in {"a.png": b"\x89PNG\0", "b.txt": b"Ann", "c.json": b"[1]"}.items():
        (tmp_path / "bodies" / name).write_bytes(content)
    old = f"{pair.torchserve.url}/predictions/greeter/2.0"
    for version, wanted in (("2.0", 0), ("1.0", 1)):
        model = ("--model", f"greeter/{version}")
        status, output = compare(old, tmp_path / "store", tmp_path / "bodies", *model)
        assert status == wanted, output
        assert "error:" not in output
