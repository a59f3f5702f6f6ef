"""The environment of the trial run, which is that of a machine that has downloaded no model."""

from __future__ import annotations

import os
import site
from pathlib import Path

from surehand.core.settings import is_setting_variable

# Without these, each library keeps its models in the home folder.
_MODEL_FOLDERS = (
    *("HF_HOME", "TORCH_HOME", "KERAS_HOME", "SENTENCE_TRANSFORMERS_HOME", "NLTK_DATA"),
    *("EASYOCR_MODULE_PATH", "MODULE_PATH", "SCIKIT_LEARN_DATA", "MPLCONFIGDIR"),
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME"),
)
HOME_SETTINGS = (
    *(".aws", ".azure", ".config/gcloud", ".kube", ".ssh", ".netrc"),
    *(".pgpass", ".pg_service.conf", ".postgresql", ".my.cnf", ".keras/keras.json"),
)
"""What the empty home folder keeps, so that a handler can still log in to its own services."""


def trial_environment(temporary: Path) -> dict[str, str]:
    """Make a home folder in `temporary`, and return the variables to run the trial with."""
    home = temporary / "home"
    home.mkdir()
    for name in HOME_SETTINGS:
        if os.access(original := os.path.expanduser(f"~/{name}"), os.R_OK):  # noqa: PTH111
            (home / name).parent.mkdir(exist_ok=True)
            (home / name).symlink_to(original)
    kept = {name: value for name, value in os.environ.items() if not _is_left_out(name, value)}
    return {
        **kept,
        "HOME": str(home),
        "TMPDIR": str(temporary),
        "PYTHONUSERBASE": site.getuserbase(),  # It holds the packages of `pip install --user`.
        "HF_HUB_OFFLINE": "1",
    }


def _is_left_out(name: str, value: str) -> bool:
    is_cache = "CACHE" in name and os.path.isdir(value) and name != "PYTHONPYCACHEPREFIX"  # noqa: PTH112
    is_import_path = name in ("PYTHONPATH", "PYTHONSAFEPATH")
    return is_cache or is_import_path or name in _MODEL_FOLDERS or is_setting_variable(name)
