"""A model archive, made by `surehand pack` or by plain `torch-model-archiver`."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from threading import Event

from surehand.adapters.record import METADATA_FILE, ArchiveMetadata, parse_metadata
from surehand.core.errors import SetupError, quote
from surehand.core.model_config import ModelConfig, config_from_document, parse_model_config
from surehand.torchserve_files import defaults, sagemaker
from surehand.torchserve_files.code import Code
from surehand.torchserve_files.location import Location, SourceFile
from surehand.torchserve_files.manifest import module_of, read_manifest
from surehand.torchserve_files.members import (
    MANIFEST,
    DamagedArchive,
    Members,
    is_code_or_config,
    read_members,
)
from surehand.torchserve_files.model_yaml import ModelYaml, parse_model_yaml
from surehand.torchserve_files.unpacking import extract, members_to_unpack


class Archive:
    """The small files of an archive, parsed on first use. The weights stay on disk."""

    def __init__(self, members: Members, damage: str | None = None) -> None:
        self.members = members
        self.path = members.path
        self.manifest = read_manifest(members)
        self.damage = damage or self.manifest.error
        """Why TorchServe cannot open the archive, if it cannot."""

    @property
    def place(self) -> Location:
        return Location(SourceFile(str(self.path)))

    def place_of(self, member: str) -> Location:
        return Location(SourceFile(f"{self.path}/{member}"))

    @property
    def name(self) -> str:
        """The name in the manifest, or else the one that TorchServe makes from the file's name."""
        file = self.path.name
        if self.is_sagemaker:
            file = self.path.resolve().name if file in ("", "..") else file
            stem = file.removesuffix(".tar.gz").removesuffix(".tgz")
            return re.sub(r"(?a)[^\w.-]", "_", stem).lstrip("_.-") or "model"
        stem = file.rpartition(".")[0] if ".mar" in file or ".model" in file else file
        return self.manifest.text("modelName") or re.sub(r"(?a)\W", "_", stem)

    @property
    def version(self) -> str:
        return self.manifest.text("modelVersion") or defaults.MODEL_VERSION

    @property
    def is_packed(self) -> bool:
        """Whether `surehand pack` made the archive."""
        return METADATA_FILE in self.members.sizes

    @cached_property
    def is_sagemaker(self) -> bool:
        """Whether it is a SageMaker model, which has an inference script and no manifest."""
        return sagemaker.is_model(self.members.sizes)

    @property
    def is_model(self) -> bool:
        """Whether its own files show that it holds a model."""
        return bool(self.manifest.root) or self.is_sagemaker

    @property
    def requirements_file(self) -> str:
        if self.is_sagemaker:
            return sagemaker.REQUIREMENTS
        return self.manifest.text("requirementsFile")

    @property
    def is_surehand(self) -> bool:
        """Whether the handler is a `surehand.Handler`. If it is not, the archive is classic."""
        if self.is_packed:
            return True
        names_a_function = ":" in self.manifest.text("handler")
        return self.code.has_surehand_handler and not names_a_function

    @cached_property
    def metadata(self) -> ArchiveMetadata:
        """Where the handler and the model are. The plain archiver puts both at the top."""
        content = self.members.read(METADATA_FILE)
        if content is None:
            return ArchiveMetadata(f"{self.handler_module}.py", None, ".")
        return parse_metadata(content, str(self.path))

    @property
    def handler_module(self) -> str:
        return module_of(self.manifest.text("handler"))

    @cached_property
    def code(self) -> Code:
        return Code(str(self.path), self.members, self.metadata.handler_file)

    @cached_property
    def yaml(self) -> ModelYaml | None:
        """The model-config.yaml, or None if the manifest names none or the file is missing."""
        name = self.manifest.text("configFile")
        content = self.members.read(name)
        return None if content is None else parse_model_yaml(content, f"{self.path}/{name}")

    def require_yaml(self) -> ModelYaml | None:
        """Like `yaml`, but raises if the manifest names a file that is missing."""
        if (name := self.manifest.text("configFile")) and not self.yaml:
            raise SetupError(f"{self.path} has no {quote(name)}. Pack it again.")
        return self.yaml

    def require_manifest(self) -> None:
        if not self.manifest.is_usable:
            raise SetupError(f"{self.path} has no usable {MANIFEST}, so it is not a model archive.")

    def parse_config(self) -> ModelConfig:
        """The whole model-config.yaml, held to the rules for a surehand handler."""
        if not (yaml := self.require_yaml()):
            return ModelConfig()
        if yaml.error or yaml.repeated or not yaml.is_utf8:  # surehand's reader judges these.
            return parse_model_config(yaml.source.content, self._yaml_origin)
        return config_from_document(yaml.document, self._yaml_origin)

    @cached_property
    def config(self) -> ModelConfig:
        """The config to serve with. Of a classic archive's YAML, only `surehand:` counts."""
        if self.is_surehand:
            return self.parse_config()
        yaml = self.require_yaml()
        if yaml:
            yaml.require_utf8()
            if yaml.error:
                raise yaml.error
        section = yaml.document["surehand"] if yaml and "surehand" in yaml.fields else None
        return config_from_document({"surehand": section}, self._yaml_origin)

    @property
    def _yaml_origin(self) -> str:
        return f"{self.path}: {self.manifest.text('configFile')}"

    def unpack(self, folder: Path, cancelled: Event | None = None) -> None:
        if self.is_sagemaker and sagemaker.is_model_folder(self.path):
            # As on SageMaker, the folder is used where it is. The disk may not hold a copy.
            folder.symlink_to(self.path.absolute())
        else:
            extract(self.members, folder, cancelled)


def open_archive(path: Path, keep: Callable[[str, int], bool] = is_code_or_config) -> Archive:
    """Open an archive as TorchServe would. `keep` picks the files to read, by name and size."""
    return Archive(read_members(path, keep))


def open_for_serving(path: Path) -> Archive:
    """Open an archive that surehand will unpack, and raise now if it could not be served."""
    archive = Archive(members_to_unpack(path))
    _ = archive.metadata  # Parsing it refuses a newer archive format.
    if archive.is_surehand:
        archive.require_manifest()
    elif archive.damage:
        raise DamagedArchive(path, archive.damage)
    _ = archive.config
    return archive
