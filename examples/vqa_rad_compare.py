"""Plain fine-tuning against CIB, D-VQA and both on VQA-RAD, over three seeds, through the cibext commands.

    python examples/vqa_rad_compare.py --data VQA_RAD_FOLDER --output runs/vqa-rad

The backbone is a VisualBERT started from BERT-Tiny, on ResNet-18 grid features. Beta is chosen on a fifth of the
training split. Run the command again to continue after an interruption.
"""

import argparse
import contextlib
import io
import json
import random
import statistics
from pathlib import Path
from typing import Any

from cibext.cli import main as cibext_main
from cibext.vqa import read_questions

MODEL = ["--backbone", "visualbert", "--model", "google/bert_uncased_L-2_H-128_A-2"]
TRAINING = ["--epochs", 12, "--batch-size", 32, "--lr", 1e-3, "--warmup-steps", 50, "--log-steps", 19]
BETAS = (1e-5, 1e-4, 1e-3, 1e-2, 5e-2)
SEEDS = (0, 1, 2)


def cibext(*arguments: object) -> str:
    """Runs one cibext command and returns what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if status := cibext_main([str(argument) for argument in arguments]):
            raise SystemExit(status)
    return output.getvalue()


def write_tuning_set(annotations: Path, path: Path) -> None:
    """The training split alone, with a fifth of it held out under the name "test". Linked questions stay together."""
    questions = read_questions(annotations, split="train")
    links = [(question.group or str(question.question_id)).partition("|")[0] for question in questions]
    held_out = set(random.Random(0).sample(sorted(set(links)), len(set(links)) // 5))
    rows = [
        {"id": q.question_id, "image": q.image_id, "question": q.text, "answers": q.answers, "group": q.group}
        | {"split": "test" if link in held_out else "train"}
        for q, link in zip(questions, links, strict=True)
    ]
    path.write_text(json.dumps(rows), encoding="utf-8")


def evaluate(run: Path, annotations: Path, features: Path, *options: object) -> dict[str, Any]:
    """Trains on the "train" split of `annotations` and scores its "test" split, unless that is done already."""
    scores, predictions = run / "scores.json", run / "predictions.json"
    if not scores.exists():
        data = ["--annotations", annotations, "--features", features]
        cibext("train", *data, *MODEL, *TRAINING, *options, "--output", run)
        cibext("predict", *data, "--model", run, "--output", predictions)
        partial = scores.with_suffix(".partial")
        partial.write_text(cibext("score", "--annotations", annotations, "--predictions", predictions, "--json"))
        partial.replace(scores)
    return json.loads(scores.read_text())


def spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="holds VQA_RAD_Dataset_Public.json and images/")
    parser.add_argument("--output", type=Path, default=Path("runs/vqa-rad"))
    args = parser.parse_args()
    annotations, features = args.data / "VQA_RAD_Dataset_Public.json", args.output / "features"
    if not annotations.is_file():
        parser.error(f"{annotations} does not exist")
    if not features.exists():
        cibext("extract", "--images", args.data / "images", "--grid", 3, "--output", features)

    write_tuning_set(annotations, tuning := args.output / "tuning.json")
    search = {0.0: evaluate(args.output / "beta-0", tuning, features)["accuracy"]}
    for beta in BETAS:
        search[beta] = evaluate(args.output / f"beta-{beta:g}", tuning, features, "--cib", "--beta", beta)["accuracy"]
    best = max(BETAS, key=search.__getitem__)

    cib = ["--cib", "--beta", best]
    variants: dict[str, list] = {"plain": [], "cib": cib, "dvqa": ["--dvqa"], "both": [*cib, "--dvqa"]}
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in variants}
    for seed in SEEDS:
        for name, options in variants.items():
            run = args.output / f"{name}-{seed}"
            results[name].append(evaluate(run, annotations, features, *options, "--seed", seed))

    print("Accuracy on the held-out fifth of the training split:")
    print(", ".join(f"beta {beta:g}: {accuracy:.1f}" for beta, accuracy in search.items()), f"-> beta {best:g}\n")
    print("| Training | Accuracy | Closed | Open | CS(2) | Accuracy by seed |\n|---|---|---|---|---|---|")
    for name, scores in results.items():
        columns = [
            [score["accuracy"] for score in scores],
            *([score["per_answer_type"][kind] for score in scores] for kind in ("CLOSED", "OPEN")),
            [score["consensus"]["2"] for score in scores],
        ]
        print("|", " | ".join([name, *map(spread, columns), ", ".join(f"{value:.1f}" for value in columns[0])]), "|")


if __name__ == "__main__":
    main()
