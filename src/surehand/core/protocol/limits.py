"""The limits on one request."""

from __future__ import annotations

from surehand.core.errors import TooLarge
from surehand.core.settings import Settings

_MOST = {"inputs": 10_000, "outputs": 10_000, "parameters": 1000}


def check_count(key: str, count: int) -> None:
    if count > _MOST[key]:
        raise TooLarge(f"the request has more than {_MOST[key]:,} {key}. Send fewer")


def check_item_count(count: int, settings: Settings) -> None:
    if count > settings.max_items:
        raise TooLarge(
            f"the request has too many items: max_items is {settings.max_items:,}. "
            "Split it, or raise the setting"
        )


def check_body_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_bytes:
        raise TooLarge(
            f"the body is over max_body_bytes, which is {settings.max_body_bytes:,}. "
            "Split the request, or raise the setting"
        )
