"""`surehand compare` with a SOURCE, which runs in real workers."""

import json
from pathlib import Path

import pytest
from check.samples import archive

from classic.stores import HANDLERS, SMALL_TORCH
from support.servers import plain_archive, serve
from surehand.cli.compare import _source_options, _SourceFlags

LENGTHS = Path(__file__).with_name("lengths.py")
CPU = ("--set", "device=cpu")


def test_one_source_at_two_settings(compare, tmp_path, monkeypatch):
    for side in ("", "OLD_", "NEW_"):
        monkeypatch.setenv(f"SUREHAND_{side}API_KEY", "a-long-key")
    (tmp_path / "pids").mkdir()
    alone = ("--set", f"handler.alone_in={tmp_path / 'pids'}")
    samples = map(json.dumps, ["a", "longer", ["x", "y"], "bad", "nan"])
    flags = (*CPU, *alone, "--new-set", "handler.longest=3", "--json")
    result = compare(LENGTHS, LENGTHS, *flags, samples=list(samples))
    assert (result.status, result.json["agreeing"], result.json["both_failed"]) == (1, 2, 2)
    longer, bad, nan = result.json["differences"]
    assert (longer["old"], longer["new"]) == ("6.0", "3.0")
    assert "not that one" in bad["old"]
    assert "holds NaN" in nan["new"]
    assert len(list((tmp_path / "pids").iterdir())) == 2
    assert "SUREHAND_" not in result.err
    assert result.err.count("Loaded, with") == 2


@pytest.mark.parametrize(
    ("setting", "message"),
    [("handler.broken=true", "NEW did not load"), ("precision=tf32", "runs in eager float32")],
)
def test_a_source_that_does_not_run_as_asked_cannot_be_compared(compare, stub, setting, message):
    result = compare(stub(), LENGTHS, *CPU, "--set", setting)
    assert result.status == 2
    assert message in result.err.partition("error: ")[2]


@pytest.mark.slow
def test_a_stream_that_fails_is_one_error(compare, tmp_path):
    files = {"handler": (HANDLERS / "streamer.py").read_text(), "files": {"torch.py": SMALL_TORCH}}
    path = archive(tmp_path / "m.mar", **files)
    orders = [{"pieces": ["a"], "last": "b"}, {"pieces": ["a", {"raise": 1}]}]
    result = compare(path, path, *CPU, "--json", samples=list(map(json.dumps, orders)))
    assert (result.status, result.json["agreeing"], result.json["both_failed"]) == (1, 1, 1)


def test_a_shared_flag_passes_over_a_side_that_cannot_take_it():
    shared = _SourceFlags(["workers=1"], None, "owner/weights", "v1")
    for_new = _SourceFlags(["workers=2"], None, None, None)
    options = _source_options({"OLD": "old.mar", "NEW": "new.py"}, shared, for_new, False)
    assert [
        (each.model_dir, each.revision, each.overrides.settings.workers)
        for each in options.values()
    ] == [(None, None, 1), ("owner/weights", "v1", 2)]


@pytest.mark.slow
def test_an_archive_agrees_with_a_server_on_every_route(compare, tmp_path, monkeypatch):
    packed = plain_archive(LENGTHS, tmp_path / "store", name="lengths")
    with serve(LENGTHS, *CPU, env={"SUREHAND_API_KEY": "a-long-key"}) as server:
        assert "SUREHAND_OLD_API_KEY" in compare(server.url, packed).err
        v1, v2 = (
            f"{server.url}{path}"
            for path in ("/v1/models/lengths:predict", "/v2/models/lengths/infer")
        )
        for old, new in [(server.url, packed), (v2, packed), (v1, v2), (v1, server.url)]:
            for side in ("OLD", "NEW"):
                monkeypatch.setenv(f"SUREHAND_{side}_API_KEY", "a-long-key")
            result = compare(old, new, "--json", samples=["a", "héllo"])
            assert (result.status, result.json["agreeing"]) == (0, 2), result
