from pathlib import Path

# Relative to the working directory, as many handlers have it.
GREETING = Path("phrases/greeting.txt").read_text(encoding="utf-8").strip()


def greet(whom, who):
    return GREETING.format(whom=whom, who=who)
