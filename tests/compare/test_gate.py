"""`serve --watch --samples`, which keeps the old version when the new one disagrees."""

import asyncio
from pathlib import Path

import pytest

from support.servers import serve, surehand
from surehand.adapters.record import ArchiveMetadata
from surehand.compare.gate import AgreementCheck
from surehand.core.errors import SetupError
from surehand.core.model_config import ModelConfig
from surehand.packaging.archiver import build_archive
from surehand.repository.sources import open_source
from surehand.server.registry import ModelRegistry

LENGTHS = Path(__file__).with_name("lengths.py")


@pytest.fixture
def samples(tmp_path):
    (tmp_path / "samples.txt").write_text("a\nlonger\n")
    return str(tmp_path / "samples.txt")


@pytest.fixture
def release(tmp_path):
    """A function that puts a version in the store, with these options."""
    (tmp_path / "store").mkdir()

    def release(version, **options):
        record = ArchiveMetadata("model/h.py", None, "model")
        config = ModelConfig({"device": "cpu"}, options)
        build_archive(tmp_path / "m.mar", version, record, config, {Path("model/h.py"): LENGTHS})
        return (tmp_path / "m.mar").rename(tmp_path / f"store/m-{version}.mar")

    return release


def default_after_swap(old, new, check, tmp_path, old_is_tried=False):
    """The old version is not loaded beforehand, as after `idle_timeout`."""

    def opened(archive):
        (tmp_path / archive.stem).mkdir()
        return open_source(str(archive), None, None, [], tmp_path / archive.stem)

    async def swap():
        registry = ModelRegistry(check=check)
        try:
            model = registry.add(opened(old))
            if old_is_tried:
                await asyncio.gather(model.pool.loaded(), return_exceptions=True)
            await registry.swap_in(opened(new))
            return registry.find("m").source.version
        finally:
            await registry.stop()

    return asyncio.run(swap())


def test_an_unloaded_version_is_loaded_to_be_compared_with(release, samples, tmp_path):
    check = AgreementCheck([f"m={samples}"], 0.995)
    with pytest.raises(SetupError, match=r'50% \(1 of 2\).*\nline 2: "longer"\n.*6.0\n.*3.0\n'):
        default_after_swap(release("1.0"), release("2.0", longest=3), check, tmp_path)


def test_a_version_that_cannot_load_is_replaced_without_comparing(release, samples, tmp_path):
    old, new = release("1.0", broken=True), release("2.0")
    check = AgreementCheck([samples], 0.995)
    assert default_after_swap(old, new, check, tmp_path, old_is_tried=True) == "2.0"


def test_bad_samples_stop_the_start(samples):
    with pytest.raises(SetupError, match="once for each model"):
        AgreementCheck([samples, samples], 1)
    with pytest.raises(FileNotFoundError):
        AgreementCheck(["m=absent.txt"], 1)


@pytest.mark.slow
def test_a_refused_version_never_becomes_the_default(release, samples, tmp_path):
    store, flags = release("1.0").parent, ("--watch", "--samples", samples)
    assert "goes with --watch" in surehand("serve", store, "--samples", samples).stdout
    mistyped = surehand("serve", store, "--port", 0, "--watch", "--samples", f"n={samples}")
    assert 'is for "n"' in mistyped.stdout

    def wait_for_log(text, count):
        server.wait_for(lambda: server.log.count(text) == count, text)

    def default():
        return server.get("/models/m").json()[0]["modelVersion"], server.predict(["longer"])

    with serve(store, *flags) as server:
        refused = release("2.0", longest=3)
        wait_for_log("It disagrees", 1)
        assert default() == ("1.0", [6])
        agreeing = release("3.0", longest=50)
        wait_for_log("Serving the new version", 1)
        assert default() == ("3.0", [6])
        agreeing.unlink()  # A rollback now finds the refused version to be the highest.
        wait_for_log("Serving the new version", 2)
        assert default() == ("1.0", [6])
    with serve(store, *flags) as server:
        assert default() == ("1.0", [6])
        wait_for_log("was refused, so the old one goes on", 1)
        assert default() == ("1.0", [6])
        release("1.5").rename(store / "m-1.0.mar")
        server.wait_for(lambda: default() == ("1.5", [6]), "a lower version that agrees")
        release("2.0")
        server.wait_for(lambda: default() == ("2.0", [6]), "the mended version")
        assert sorted(store.iterdir()) == [store / "m-1.0.mar", refused]
