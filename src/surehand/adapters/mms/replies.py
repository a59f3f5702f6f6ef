from surehand.adapters.mms import *  # noqa: F403  # REEXPORT
