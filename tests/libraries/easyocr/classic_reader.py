"""A classic EasyOCR handler for Multi Model Server, which does not use surehand."""

import easyocr
import torch


class Classic:
    def initialize(self, context):
        folder = context.system_properties["model_dir"]
        folders = {"model_storage_directory": folder, "user_network_directory": folder}
        self.reader = easyocr.Reader(["en"], gpu=True, download_enabled=False, **folders)

    def handle(self, data, context):
        texts = [" ".join(self.reader.readtext(bytes(row["body"]), detail=0)) for row in data]
        return [{"text": text, "cuda": reach_for_cuda()} for text in texts]


def reach_for_cuda():
    """What EasyOCR does with each image where there is a GPU."""
    try:
        return str(torch.zeros(1).to("cuda").device)
    except RuntimeError as error:
        return str(error)
