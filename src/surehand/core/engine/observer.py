from surehand.core.engine.engine import *  # noqa: F403  # REEXPORT
