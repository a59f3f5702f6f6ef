"""YAML that Kubernetes reads as it was meant."""

from __future__ import annotations

import re
import sys

import yaml

from surehand.kubernetes.container import Document

# PyYAML leaves y, n, 1e3 and 0o7 bare, and Kubernetes reads those as booleans and numbers.
_SAFE_BARE = re.compile(r"(?![yYnN]$)([A-Za-z/]|--[a-z])[\w./:=-]*", re.ASCII)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    style = None if _SAFE_BARE.fullmatch(text) else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)


def to_yaml(document: Document) -> str:
    """It starts with `---`, so that several can be joined."""
    return yaml.dump(
        document, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=sys.maxsize
    )
