from surehand.kubernetes.manifests import inference_service as inference_service  # REEXPORT
