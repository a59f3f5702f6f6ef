"""Making a `.mar` with the real `torch-model-archiver`."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib.metadata import distributions
from pathlib import Path

import surehand
from surehand.adapters.record import METADATA_FILE, ArchiveMetadata
from surehand.core.errors import SetupError
from surehand.core.model_config import FILE_NAME, ModelConfig
from surehand.packaging import requirements as requirements_file
from surehand.packaging.requirements import Requirements
from surehand.torchserve_files.generator.model_keys import model_config_text

ENTRY_MODULE = "surehand_entry"
_ENTRY_TEXT = (
    f"# TorchServe starts here. {METADATA_FILE} names the handler.\n"
    "from surehand.adapters.torchserve import handle\n"
)
_CARRIED = ("__init__.py", "client.py", "handler.py", "metrics.py", "adapters", "core", "models")
"""The allow-list of what an archive carries, so that it runs where surehand is not installed."""
_EARLIEST_ZIP_TIME = 315_705_600  # Zip cannot store a time before 1980.


def carried_code() -> dict[Path, Path]:
    package = Path(surehand.__file__).parent
    return {
        "surehand" / file.relative_to(package): file
        for file in package.rglob("*.py")
        if file.relative_to(package).parts[0] in _CARRIED
    }


def build_archive(
    target: Path,
    version: str,
    metadata: ArchiveMetadata,
    config: ModelConfig,
    files: Mapping[Path, Path],
    requirements: Requirements | None = None,
) -> None:
    """Write `target`, whose stem is the model's name. Its folder must be private and empty."""
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        stage = Path(folder)
        for inside, source in {**files, **carried_code()}.items():
            _stage(source, stage / "files" / inside)
        (stage / "files" / METADATA_FILE).write_text(metadata.to_json())
        (stage / f"{ENTRY_MODULE}.py").write_text(_ENTRY_TEXT)
        (stage / FILE_NAME).write_text(model_config_text(config))
        # The paths are relative, because the archiver treats commas and brackets in them as syntax.
        arguments = {
            "model-name": target.stem,
            "version": version,
            "handler": f"{ENTRY_MODULE}.py",
            "config-file": FILE_NAME,
            "extra-files": "files",
            "export-path": "..",
            # Weights hardly compress, and deflating them takes minutes.
            "archive-format": "zip-store",
        }
        if requirements and requirements.lines:
            # Name the file in the manifest only if installing it cannot fetch a second torch.
            is_safe = not requirements.need_torch or config.torchserve.get("useVenv") is True
            listing = Path("." if is_safe else "files", requirements_file.FILE_NAME)
            (stage / listing).write_text(requirements.to_text(), "utf-8")
            arguments.update({"requirements-file": str(listing)} if is_safe else {})
        _run_archiver(arguments, stage)


def _stage(source: Path, staged: Path) -> None:
    staged.parent.mkdir(parents=True, exist_ok=True)
    if source.stat().st_mtime < _EARLIEST_ZIP_TIME:
        shutil.copyfile(source, staged)
    else:
        staged.symlink_to(source.absolute())


def _run_archiver(arguments: Mapping[str, str], stage: Path) -> None:
    # The archiver deletes $TMPDIR/<model name>, whoever owns it, so it gets its own TMPDIR.
    private = stage / "tmp"
    private.mkdir()
    flags = [f"--{name}={value}" for name, value in arguments.items()]
    result = subprocess.run(
        [sys.executable, "-m", "model_archiver.model_packaging", *flags],
        cwd=stage,
        env={**os.environ, "TMPDIR": str(private)},
        capture_output=True,
        text=True,
    )
    if not result.returncode:
        return
    last_line = result.stderr.strip().rpartition("\n")[2]
    if any(distributions(name="model-archiver")):  # Both archivers install the same module.
        raise SetupError(
            f"torch-model-archiver failed: {last_line}. model-archiver, which Multi Model Server "
            "brings and does not need to serve, may have replaced its files. Run: pip install "
            "--force-reinstall --no-deps torch-model-archiver"
        )
    raise SetupError(f"torch-model-archiver failed: {last_line}")
