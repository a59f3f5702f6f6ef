from surehand.kubernetes.manifests import serving_runtime as serving_runtime  # REEXPORT
