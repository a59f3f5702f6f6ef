"""`surehand.json`, which tells a server where a packed archive's handler and model are."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from surehand import __version__
from surehand.core.engine.discovery import HandlerFile
from surehand.core.errors import SetupError

METADATA_FILE = "surehand.json"
FORMAT = 1


@dataclass(frozen=True)
class ArchiveMetadata:
    """The contents of `surehand.json`. Paths are relative to the archive's root."""

    handler_file: str
    handler_class: str | None
    model_dir: str
    hub_commits: dict[str, str] = field(default_factory=dict)
    """The commit of each Hugging Face repository that the model was packed from, by its id."""

    def handler(self, root: Path) -> HandlerFile:
        return HandlerFile(root / self.handler_file, self.handler_class)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "surehand": __version__, **asdict(self)}, indent=2)


def parse_metadata(content: bytes, archive: str) -> ArchiveMetadata:
    try:
        fields = json.loads(content)
        if fields["format"] > FORMAT:
            raise SetupError(
                f"{archive} has archive format {fields['format']}, and surehand {__version__} "
                f"reads up to format {FORMAT}. Upgrade surehand."
            )
        class_name = fields["handler_class"] and str(fields["handler_class"])
        commits = {
            str(key): str(value) for key, value in dict(fields.get("hub_commits", {})).items()
        }
        return ArchiveMetadata(
            str(fields["handler_file"]), class_name, str(fields["model_dir"]), commits
        )
    except (ValueError, LookupError, TypeError, RecursionError):
        raise SetupError(f"{archive} has a damaged {METADATA_FILE}. Pack it again.") from None
