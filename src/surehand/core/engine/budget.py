from surehand.core.engine.scheduler import *  # noqa: F403  # REEXPORT
