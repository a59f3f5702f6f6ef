"""Packing a model. The archive and its config.properties are written whole or not at all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from surehand.adapters.record import ArchiveMetadata
from surehand.core.acceleration.plan import (
    MIN_BYTES_FOR_TRIAL,
    PREPARED,
    AccelerationPlan,
    leaves_runtime_open,
    needs_preparing,
)
from surehand.core.engine.loading import ModelSpec
from surehand.core.errors import SetupError, counted
from surehand.core.scratch import scratch_folder
from surehand.packaging.archiver import build_archive
from surehand.packaging.contents import ArchiveContents, follow_links
from surehand.packaging.requirements import requirements_of
from surehand.packaging.trial import prepare, try_archive
from surehand.repository.dependencies import Dependencies, dependencies_of
from surehand.repository.scanner import fingerprint_of
from surehand.repository.sources import ModelSource, check_name
from surehand.torchserve_files.archive import open_archive, open_for_serving
from surehand.torchserve_files.generator.mms import (
    is_for_mms,
    mms_properties_text,
    registration_urls,
)
from surehand.torchserve_files.generator.model_keys import with_torchserve_keys
from surehand.torchserve_files.generator.profiles import Profile, Target, find_target
from surehand.torchserve_files.generator.properties import (
    is_unedited,
    profile_of,
    properties_text,
    stamped,
    warnings_in,
)
from surehand.torchserve_files.generator.snapshot import (
    SnapshotModel,
    in_load_order,
    read_snapshot_models,
    snapshot_model_of,
)
from surehand.torchserve_files.members import MANIFEST
from surehand.torchserve_files.properties import parse_config
from surehand.torchserve_files.store import Store
from surehand.torchserve_files.writing import locked, write_atomically

# A handler that uses none of these names has no choice of runtime.
_WITH_TRIALS = (
    *("TextClassifier", "TokenClassifier", "QuestionAnswerer", "ImageClassifier", "accelerate"),
    *("SimpleClassifier", "SimpleMultiLabel", "SimpleNER", "SimpleQuestionAnswerer"),
    *("Embedder", "Reranker", "SetFitClassifier"),
)
_MAX_LISTED = 20


@dataclass(frozen=True)
class PackOptions:
    name: str
    out: Path
    version: str = "1.0"
    force: bool = False
    trial: bool = True
    install_requirements: bool = False
    keep: Sequence[str] = ()
    profile: Profile | None = None
    """The profile to tune for. None keeps the profile of the existing config, if there is one."""
    for_mms: bool | None = None
    """Whether to write a config for Multi Model Server. None follows the existing config."""

    @property
    def archive(self) -> Path:
        """NAME.mar, or NAME-VERSION.mar if the first holds another version of the model."""
        plain = self.out / "model-store" / f"{self.name}.mar"
        versioned = plain.with_name(f"{self.name}-{self.version}.mar")
        if _held_by(versioned) == (self.name, self.version):
            return versioned
        name, version = _held_by(plain)
        is_another = name == self.name and version != self.version
        return versioned if is_another and not self.force else plain

    @property
    def properties(self) -> Path:
        return self.out / "config" / "config.properties"

    def check(self) -> None:
        check_name(self.name)
        check_name(self.version, "version")
        if (archive := self.archive).exists() and not self.force:
            raise SetupError(
                f"{archive} exists. Give another --version, or add --force to replace it."
            )


def _held_by(path: Path) -> tuple[str, str]:
    """The name and version of the model in an archive. Both are empty if it cannot be read."""
    if not path.is_file():
        return "", ""
    with suppress(SetupError, OSError):
        archive = open_archive(path, lambda name, _: name == MANIFEST)
        if archive.manifest.root:
            return archive.name, archive.version
    return "", ""


@dataclass(frozen=True)
class PackResult:
    archive: Path
    properties: Path
    """The config that was written. It has another name if the user edited the existing one."""
    registrations: list[str]
    """The URLs that register the models on Multi Model Server. Empty for other servers."""


class _OutputFolder:
    """The store and its config. Each method reads them again, as other packs may change them."""

    def __init__(self, options: PackOptions) -> None:
        self._options = options
        self._open = cache(lambda path, _fingerprint: open_archive(path))

    def target(self) -> Target:
        return find_target(self._options.profile or profile_of(self._properties()))

    def is_for_mms(self) -> bool:
        chosen = self._options.for_mms
        return is_for_mms(self._properties()) if chosen is None else chosen

    def other_models(self) -> list[SnapshotModel]:
        archive = self._options.archive
        store = Store(archive.parent, lambda path: self._open(path, fingerprint_of([path])))
        return read_snapshot_models(store, skip=[archive])

    def config_with(self, model: SnapshotModel) -> tuple[str, list[str]]:
        """The config that also loads `model`, and any URLs that register the models."""
        others, target = self.other_models(), self.target()
        models = in_load_order([replace(model, file_name=self._options.archive.name), *others])
        if self.is_for_mms():
            return mms_properties_text(models, target), registration_urls(models, target)
        installs = bool(others) and _installs(self._properties())
        install = self._options.install_requirements or installs
        return properties_text(models, None, install, target), []

    def add(self, built: Path, model: SnapshotModel, report: Callable[[str], None]) -> PackResult:
        options = self._options
        with locked(options.properties.parent):
            options.check()
            text, urls = self.config_with(model)
            properties = _place_for_properties(options, report)
            archive = options.archive
            archive.parent.mkdir(exist_ok=True)
            # This goes first, so that a full disk stops the pack before an archive is replaced.
            write_atomically(properties, stamped(text).encode())
            built.replace(archive)
        return PackResult(archive, properties, urls)

    def _properties(self) -> str:
        path = self._options.properties
        return path.read_text("latin-1") if path.exists() else ""


def pack_model(
    source: ModelSource, options: PackOptions, report: Callable[[str], None]
) -> PackResult:
    dependencies = dependencies_of(source.handler.path, source.model_dir)
    metadata, contents = _gather(source, dependencies, options)
    requirements = requirements_of(
        dependencies,
        source.root if source.archive else source.handler.path.parent,
        source.config.settings.runtime,
    )
    out = _OutputFolder(options)
    if out.is_for_mms() and options.install_requirements:
        raise SetupError(
            "Multi Model Server installs no requirements. Leave out --install-requirements, and "
            "install the archive's requirements.txt where the server runs."
        )
    model_bytes = sum(file.stat().st_size for file in contents.files.values())
    config = with_torchserve_keys(source.config, out.target(), model_bytes)
    if options.install_requirements:
        # Without this, TorchServe's pip cannot see the server's torch, and fetches another.
        config = replace(config, torchserve={"useVenv": True, **config.torchserve})
    out.other_models()  # A damaged one is refused before the slow work.
    for model_id, commit in source.hub_commits.items():
        report(f"Recording {model_id} at commit {commit}.")
    _summarize(contents, model_bytes, report)
    with _scratch_in(options.out) as scratch:
        built = scratch / f"{options.name}.mar"
        may_gain = _may_gain_from_onnx(source, dependencies, model_bytes)
        prepared = _prepared(source, options, scratch / PREPARED, may_gain, report)
        files = {**contents.files, **prepared}
        build_archive(built, options.version, metadata, config, files, requirements)
        archive = open_for_serving(built)
        model = snapshot_model_of(archive)
        text, _ = out.config_with(model)  # It refuses a clash with another archive.
        for warning in warnings_in(text):
            report(f"Warning: {warning}")
        if options.trial:
            report("Trying the archive in a clean process.")
            description = try_archive(archive, scratch)
            tried = description["examples"]
            outcome = (
                f"answered {tried} of {tried} examples" if tried else "loaded, but ran no examples"
            )
            report(f"{description['handler']} {outcome}.")
            if description["runtime"] == "onnx" and "runtime" not in source.config.chosen:
                report(
                    "It runs in ONNX Runtime where that is installed, and otherwise in torch. "
                    "To use torch everywhere, pack with --set runtime=eager."
                )
            if description["fallback"]:
                report(f"Warning: the model fell back on this machine. {description['fallback']}")
        return out.add(built, model, report)


def _may_gain_from_onnx(source: ModelSource, dependencies: Dependencies, model_bytes: int) -> bool:
    """Whether a trial of runtimes is worth one more load of the model."""
    config = source.config
    return (
        leaves_runtime_open(config.settings, "runtime" in config.chosen)
        and config.settings.device in ("auto", "cpu")
        and model_bytes >= MIN_BYTES_FOR_TRIAL
        and not dependencies.names.isdisjoint(_WITH_TRIALS)
        and all(map(find_spec, ("onnx", "onnxruntime")))
    )


def _prepared(
    source: ModelSource,
    options: PackOptions,
    folder: Path,
    may_gain: bool,
    report: Callable[[str], None],
) -> dict[Path, Path]:
    """Prepare the files that the runtime and precision need, keyed by path in the archive."""
    plan = AccelerationPlan(source.config.settings)
    plan.check_possible()
    spec = ModelSpec(source.handler, source.model_dir, source.config, folder)
    if needs_preparing(plan.settings) and options.trial:
        report(f"Preparing {plan}.")
        prepare(spec, source.handler.path.parent)
    elif needs_preparing(plan.settings):
        report(f"Warning: with --no-trial the model is not loaded, so each start prepares {plan}.")
    elif options.trial and may_gain:
        report("Looking for the fastest runtime that gives the same answers.")
        with suppress(SetupError):  # The archive's own trial says more about a failed load.
            prepare(spec, source.handler.path.parent)
    files = (file for file in folder.rglob("*") if file.is_file())
    return {"model" / file.relative_to(folder.parent): file for file in files}


def _place_for_properties(options: PackOptions, report: Callable[[str], None]) -> Path:
    """The first of config.properties, .new, .new.new and so on that the user has not edited."""
    path = options.properties
    while path.exists() and not is_unedited(path.read_text("latin-1")):
        path = path.with_name(f"{path.name}.new")
    if path != options.properties:
        report(f"Keeping {options.properties}, which has your edits. Compare it with {path.name}.")
    return path


def _gather(
    source: ModelSource, dependencies: Dependencies, options: PackOptions
) -> tuple[ArchiveMetadata, ArchiveContents]:
    """Choose the files. The model gets its own folder, so that its files shadow no module."""
    handler, model_dir = source.handler, source.model_dir
    code_dir = handler.path.parent
    # The archive gets its own list of requirements, without pip's options and their passwords.
    skipped = [options.archive.parent, options.properties, code_dir / "requirements.txt"]
    skipped.append(model_dir / PREPARED)  # It is prepared again for these settings.
    keep = ["*"] if source.archive else options.keep
    contents = ArchiveContents(dependencies.code, set(map(follow_links, skipped)), keep)
    contents.add(model_dir.iterdir(), model_dir, "model")
    code_home = "model" if code_dir == model_dir else "handler"
    if code_home == "handler":
        contents.add(dependencies.local, code_dir, code_home)
    file = f"{code_home}/{handler.path.name}"
    return ArchiveMetadata(file, handler.class_name, "model", dict(source.hub_commits)), contents


def _summarize(contents: ArchiveContents, model_bytes: int, report: Callable[[str], None]) -> None:
    left_out = sorted(each for each in contents.left_out.items() if each[0].name != "__pycache__")
    for path, reason in left_out[:_MAX_LISTED]:
        report(f"Leaving out {str(path)!r}: {reason}.")
    if len(left_out) > _MAX_LISTED:
        report(f"Leaving out {len(left_out) - _MAX_LISTED} more.")
    # Each of these is named, however many there are, so that nothing outside is packed unseen.
    for place, links in sorted(contents.outside.items()):
        more = f" and {counted(len(links) - 1, 'more link')}" if len(links) > 1 else ""
        report(f"Following {str(min(links))!r}{more} out of the folder, into {str(place)!r}.")
    beside = sorted({path.parts[1] for path in contents.files if path.parts[0] == "handler"})
    if len(beside) > 1:
        report(f"From the handler's folder: {', '.join(map(repr, beside))}.")
    report(f"Packing {counted(len(contents.files), 'file')} ({model_bytes / 1e6:,.1f} MB).")


def _installs(properties: str) -> bool:
    return parse_config(properties.encode("latin-1"), Path()).is_on("install_py_dep_per_model")


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """A scratch folder on the same disk as the results, so that moving them is atomic."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with scratch_folder(folder) as scratch:
            yield scratch
    finally:
        for made in missing:
            with suppress(OSError):  # It is not empty.
                made.rmdir()
