"""Every case, by name. Importing them needs only .venv, so a case imports its library when used."""

import sys
from pathlib import Path

from conformance.cases import arrays, huggingface, sentence_models, simple

CASES = huggingface.CASES | simple.CASES | sentence_models.CASES | arrays.CASES

_FOLDER = Path(sys.prefix).name
_ENVIRONMENT = _FOLDER.removeprefix(".venv-") if _FOLDER.startswith(".venv-") else ""
HERE = [name for name, case in CASES.items() if case.environment == _ENVIRONMENT]
"""The cases of the environment that is running."""
