"""What a handler's tests need."""

from surehand.client import Client
from surehand.core.errors import RequestError, SetupError

__all__ = ["Client", "RequestError", "SetupError"]
