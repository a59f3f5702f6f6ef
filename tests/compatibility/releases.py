"""The releases that surehand stays compatible with, and what is recorded of each."""

import tarfile
from pathlib import Path

COMMITS = ["84f14d7"]
PROJECT = Path(__file__).with_name("project")
RECORDED = Path(__file__).with_name("recorded")


def assert_kept(commit, topic, facts, except_about=None):
    """Every fact that was recorded of the release must be among today's."""
    recorded = (RECORDED / commit / f"{topic}.txt").read_text().splitlines()
    assert recorded, f"nothing is recorded of {topic}"
    today = set(facts)
    lost = [f"- {fact}" for fact in recorded if fact not in today]
    lost = [fact for fact in lost if not (except_about and except_about in fact)]
    added = [f"+ {fact}" for fact in sorted(today.difference(recorded))]
    assert not lost, "\n".join([f"{commit}'s {topic} differs from today's:", *lost, *added])


def extract_packed(commit, folder):
    """Restores the folder that the release's `pack` wrote for PROJECT, and returns its archive."""
    with tarfile.open(RECORDED / commit / "packed.tar.xz") as packed:
        packed.extractall(folder, filter="data")
    return folder / "model-store/old.mar"
