from surehand.models.catalog import recognise_keras as recognise  # noqa  # REEXPORT
