"""Which of a folder's files belong in an archive."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from surehand.errors import SetupError

_LEFT_OUT = {
    "a secret": (
        *(".env", ".env.*", "*.env", ".netrc", ".pypirc", "key_file.json", "kubeconfig"),
        *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "*.p12", "*.pfx", "*.jks", "*.key"),
        *(
            "credentials",
            "credentials.*",
            "secret.*",
            "secrets",
            "secrets.*",
            "client_secret*.json",
        ),
        *("token", "token.txt", "hf_token*", "kaggle.json", "*service?account*.json"),
    ),
    "training state": (
        *(
            "optimizer.pt",
            "optimizer.bin",
            "optimizer.pth",
            "optimizer.safetensors",
            "*optim_states.pt",
        ),
        *("scheduler.pt", "scheduler.bin", "scaler.pt", "rng_state*.pth", "random_states_*.pkl"),
        *("trainer_state.json", "training_args.bin", "events.out.tfevents.*", "wandb", "mlruns"),
    ),
    # The archiver drops hidden folders whatever it is given.
    "hidden": (".*",),
    "litter": (
        *("__pycache__", "__macosx", "node_modules", "*.egg-info", "thumbs.db", "nohup.out"),
        *("*.pyc", "*.mar", "*.log", "*.ipynb", "*.swp", "*~"),
    ),
}
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----(\\n|\s)+[A-Za-z0-9+/:]{4}")
_KEY_FILE_BYTES = 16_384


@dataclass
class Contents:
    files: dict[Path, Path] = field(default_factory=dict)
    """The source of each path in the archive."""
    left_out: dict[Path, str] = field(default_factory=dict)
    """The reason for each."""

    def add(self, paths: Iterable[Path], base: Path, into: str, skip: Iterable[Path] = ()) -> None:
        """Add files and whole folders under `base`, keeping their places below it."""
        skipped = {each.resolve() for each in skip}
        waiting: list[tuple[Path, tuple[Path, ...]]] = [(path, ()) for path in paths]
        while waiting:
            path, ancestors = waiting.pop()
            real, relative = path.resolve(), path.relative_to(base)
            if real in skipped or real in ancestors:
                continue
            if reason := _reason_to_leave_out(path):
                self.left_out[relative] = reason
            elif path.is_dir():
                waiting += [(child, (*ancestors, real)) for child in path.iterdir()]
            elif path.is_file():
                self.files[into / relative] = path
            elif not path.exists():
                raise SetupError(
                    f"{path} is a link to a file that is not there. Mend or remove it."
                )


def _reason_to_leave_out(path: Path) -> str | None:
    name = path.name.lower()
    if name.endswith(".py") and not name.startswith("."):
        return None  # Leaving out code would break the handler.
    for reason, patterns in _LEFT_OUT.items():
        if any(fnmatch(name, pattern) for pattern in patterns):
            return reason
    if path.is_dir():
        if (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
            return "an environment"
        if (path / "model-store").is_dir() and (path / "config/config.properties").exists():
            return "a packed model"
        if re.fullmatch(r"checkpoint-\d+.*", name) and (path.parent / "config.json").exists():
            return "a checkpoint of the model beside it"
    elif (
        path.is_file()
        and path.stat().st_size <= _KEY_FILE_BYTES
        and _PRIVATE_KEY.search(path.read_bytes())
    ):
        return "a secret"
    return None
