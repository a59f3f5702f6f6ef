from surehand.core.protocol.messages import *  # noqa: F403  # REEXPORT
