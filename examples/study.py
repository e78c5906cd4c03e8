"""The studies of a small classifier on VQA-Med 2019, in docs/evidence.md. The same command resumes one.

    python examples/study.py plain --data VQA_MED_FOLDER --output study

The folder holds images/ and questions.csv, with the columns image, question, answer and question_type. Flags that this
script does not know, such as --no-test, go to the sweep.
"""

import argparse
import json
from pathlib import Path

from _study_data import read, write

from cibext.cli import main as cibext

CONFIG = {
    **{"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "max_position_embeddings": 32},
    **{"l_layers": 1, "r_layers": 0, "x_layers": 1, "initializer_range": 0.08, "attention_probs_dropout_prob": 0.0},
}
CLASSIFIER = "--backbone lxmert --grid 3 --lr 2e-3 --warmup-steps 50 --seeds 5"
CHANGED_PRIORS = "--changed-priors --validation 0.2 --test 0.3"
BOTH = {
    "augmentation": "--drop-words 0.1 --typos 0.1 --image-noise 0.5",
    "prior-1": "--prior-correction 1",
}
# These were left behind on validation, and do not see the test part.
UNTESTED = {
    "dvqa-hinge": "--dvqa --hinge",
    "dvqa-type": "--dvqa --type-candidates",
    "dvqa-negatives": "--dvqa --no-question-branch --no-vision-branch",
}
# Each has flags for the split, flags for the sweep, and candidates.
STUDIES = {
    "plain": ("", f"{CLASSIFIER} --epochs 6", BOTH | {"hinge": "--dvqa --hinge"}),
    "shifted": (
        CHANGED_PRIORS,
        f"{CLASSIFIER} --epochs 10",
        BOTH
        | {f"prior-{strength}": f"--prior-correction {strength}" for strength in (0.25, 0.5, 0.6, 0.7)}
        | {"dvqa": "--dvqa", "dvqa-aware": "--dvqa --answer-aware"}
        | UNTESTED,
    ),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    args, more = parser.parse_known_args()
    splitting, training, candidates = STUDIES[args.study]
    (folder := args.output / args.study).mkdir(parents=True, exist_ok=True)
    source, table = folder / "source.csv", folder / "parts.csv"
    # Abnormalities have 1,670 answers, most of which occur once or twice.
    write(source, [row for row in read(args.data / "questions.csv") if row["question_type"] != "abnormality"])
    if status := cibext(["split", "--annotations", str(source), *splitting.split(), "--output", str(table)]):
        return status
    words = ["--annotations", table, "--images", args.data / "images", "--output", folder / "sweep", *training.split()]
    (folder / "config.json").write_text(json.dumps(CONFIG), encoding="utf-8")
    words += ["--config", folder / "config.json"]
    words += [f"--candidate={name}={flags}" for name, flags in candidates.items()]
    words += ["--validate-steps", 10**6]  # only at the end
    if "--no-test" not in more:
        words += ["--test-also", *(name for name in candidates if name not in UNTESTED)]
    return cibext(["sweep", *map(str, words), *more])


if __name__ == "__main__":
    raise SystemExit(main())
