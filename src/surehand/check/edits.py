"""Common fixes for the rules to use. Each changes only the characters that it must."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from surehand.check.findings import Fix
from surehand.torchserve_files.location import Location, Node, SourceFile


def comment_out(place: Location, summary: str) -> Fix:
    lines = place.whole_lines
    return Fix(summary, lines, "# " + re.sub(r"(\r\n|\r|\n)", r"\1# ", lines.text))


def as_json(value: object) -> str:
    """JSON on one line, as it has to be written in a properties file."""
    return json.dumps(value, separators=(",", ":")).replace("\\", "\\\\")


def add_fields(mapping: Node, fields: Mapping[str, object], summary: str) -> Fix:
    """Add fields to a JSON object in a properties file."""
    closing = Location(mapping.place.source, mapping.place.end - 1, mapping.place.end)
    ends = [node.place.end for node in mapping.fields.values()]
    at = max(ends) if ends else closing.start
    text = as_json(fields)[1:-1]
    return Fix(summary, Location(closing.source, at, at), f",{text}" if ends else text)


def add_line(after: Location, line: str, summary: str) -> Fix:
    end = after.whole_lines.end
    return Fix(summary, Location(after.source, end, end), after.source.line_end + line)


def rewrite(source: SourceFile, text: str, summary: str) -> Fix:
    """Save the whole file again, as UTF-8."""
    return Fix(summary, Location(source, 0, len(source.text)), text.encode().decode(source.codec))
