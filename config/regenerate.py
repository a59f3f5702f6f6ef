"""Writes the templates beside this file: python config/regenerate.py"""

from __future__ import annotations

from pathlib import Path

from surehand.core.model_config import ModelConfig
from surehand.torchserve_files.generator.model_keys import explained_config_text
from surehand.torchserve_files.generator.profiles import Profile, find_target
from surehand.torchserve_files.generator.properties import properties_text
from surehand.torchserve_files.generator.snapshot import SnapshotModel

MODEL = SnapshotModel("model", "1.0", "model.mar", ModelConfig(), size=400_000_000)

for profile in Profile:
    gpus = 2 if profile is Profile.gpu else 0
    target = find_target(profile, cores=4, gpus=gpus, memory=16_000_000_000)
    folder = Path(__file__).with_name(profile.value)
    folder.mkdir(exist_ok=True)
    (folder / "config.properties").write_text(properties_text([MODEL], target=target))
    (folder / "model-config.yaml").write_text(
        explained_config_text(MODEL.config, target, MODEL.size)
    )
