"""The data of study_vlm.py: parts of VQA-Med 2019 with changed priors, and some of its question wordings held out."""

import csv
import hashlib
import io
import re
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from cibext.cli import main as cibext

Rows = list[dict[str, str]]
SIZES = {"train": 1200, "val": 160, "val_shifted": 120, "test": 320, "test_shifted": 240}  # questions
REWORDED = 100  # of the test questions

# VQA-Med asks each of these three things in many ways. No part has a question that matches HELD_OUT, which covers
# these wordings and their near copies.
WORDINGS = {
    "plane": (
        "which plane is the image shown in?",
        "what imaging plane is depicted here?",
        "what image plane is this?",
    ),
    "organ": (
        "what part of the body is being imaged?",
        "what organ is this image of?",
        "what organ system is evaluated primarily?",
    ),
    "modality": ("how was the image taken?", "what kind of scan is this?", "what was this image taken with?"),
}
HELD_OUT = re.compile(r"shown in\?|imag\w+ plane|part of the body|image of\?|evaluated|^how |what kind|taken with\?")
_OTHER_MEANING = re.compile(r"^is\b|^was\b|weighting|contrast")  # questions of type modality that ask something else


def run(*words: object) -> str:
    """What a cibext command prints."""
    with redirect_stdout(io.StringIO()) as printed:
        if status := cibext(list(map(str, words))):
            raise SystemExit(status)
    return printed.getvalue()


def read(path: Path) -> Rows:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write(path: Path, rows: Rows) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


def change(found: dict[str, Any]) -> str:
    """A difference with its interval, as a table shows it."""
    return "{:+.1f} [{:+.1f}, {:+.1f}]".format(found["difference"], *found["interval"]).replace("-", "−")


def make_parts(data: Path, folder: Path) -> Path:
    """Abnormalities are left out: they have 1,670 answers, most of which occur once or twice."""
    rows = read(data / "questions.csv")
    rows = [row for row in rows if row["question_type"] in WORDINGS and not HELD_OUT.search(row["question"])]
    source, parts = write(folder / "source.csv", rows), folder / "parts.csv"
    flags = "--changed-priors", "--validation", 0.2, "--test", 0.3
    print(run("split", "--annotations", source, *flags, "--output", parts), end="")
    counts: Counter[str] = Counter()
    kept = []
    # In an order that looks random, and spreads each part over many images.
    for row in sorted(read(parts), key=lambda row: hashlib.sha256((row["image"] + row["question"]).encode()).digest()):
        counts[row["split"]] += 1
        if counts[row["split"]] <= SIZES[row["split"]]:
            kept.append(row)
    return write(parts, kept)


def make_wordings(parts: Path, folder: Path) -> Path:
    """Groups of a test question, of split "seen", and its type's held-out wordings, of split "new"."""
    asked = [row for row in read(parts) if row["split"] == "test"]
    asked = [row for row in asked if not _OTHER_MEANING.search(row["question"])]
    rows = [
        row
        | {"question_id": f"{row['question_id']}-{number}", "group": row["question_id"], "question": wording}
        | {"split": "new" if number else "seen"}
        for row in asked[:REWORDED]
        for number, wording in enumerate((row["question"], *WORDINGS[row["question_type"]]))
    ]
    return write(folder / "wordings.csv", rows)
