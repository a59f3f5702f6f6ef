from surehand.core.schema.signature import *  # noqa: F403  # REEXPORT
