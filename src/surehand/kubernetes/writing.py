from surehand.kubernetes.manifests import to_yaml as to_yaml  # REEXPORT
