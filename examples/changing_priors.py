"""D-VQA against changing answer priors, on generated shapes. All data is synthetic.

Trains a small UpDn plain, with each perspective alone and with full D-VQA, and prints mean accuracy ± standard
deviation over the seeds. A seed draws the scenes, the initial weights and the order of training.

    python examples/changing_priors.py
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from cibext.dvqa import DVQA, UpDn, mean_by_group
from cibext.vqa import shapes

NOISE = 0.4  # enough that an image often leaves the answer in doubt, which is when a model falls back on priors
BATCH = 128
NO_BRANCHES = {"question_branch": False, "vision_branch": False}
NO_NEGATIVES = {"image_negatives": False, "question_negatives": False}
FULL, REFERENCE = "Full D-VQA", "Plain, trained on uniform answers"
VARIANTS: dict[str, dict[str, Any]] = {
    "Plain": NO_BRANCHES | NO_NEGATIVES,
    "Feature perspective": NO_NEGATIVES,
    "Sample perspective": NO_BRANCHES,
    FULL: {},
    REFERENCE: NO_BRANCHES | NO_NEGATIVES,  # shows how much the skew costs, and so how much there is to recover
}
PARTS = {"test": "Changed priors", "validation": "Uniform (validation)", "test_same_priors": "Training priors"}


def inputs(scenes: shapes.Scenes) -> dict[str, Tensor]:
    tensors = scenes.tensors()
    return {key: tensors[key] for key in ("input_ids", "visual_feats", "targets", "image_ids")}


def train(data: dict[str, Tensor], options: dict[str, Any], epochs: int, seed: int) -> DVQA:
    torch.manual_seed(seed)
    model = UpDn(
        vocab_size=len(shapes.VOCABULARY),
        num_answers=len(shapes.ANSWERS),
        visual_dim=shapes.FEATURE_DIM,
        hidden_dim=64,
        word_dim=32,
        pad_token_id=0,
        dropout_scale=0,
    )
    # Negatives have their own generator, so that every variant sees the same batches.
    dvqa = DVQA(model, tau=epochs // 2, generator=torch.Generator().manual_seed(seed), **options)
    questions = len(data["targets"])
    optimizer = torch.optim.Adam(dvqa.parameters(), fused=True)
    steps = epochs * -(-questions // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, cycle_momentum=False)
    for epoch in range(epochs):
        dvqa.set_epoch(epoch)
        for rows in torch.randperm(questions).split(BATCH):
            optimizer.zero_grad()
            dvqa(**{key: value[rows] for key, value in data.items()}).loss.backward()
            optimizer.step()
            schedule.step()
    return dvqa.eval()


@torch.no_grad()
def accuracy(dvqa: DVQA, data: dict[str, Tensor]) -> float:
    answers = dvqa.model(data["input_ids"], data["visual_feats"]).logits.argmax(dim=1, keepdim=True)
    return 100 * data["targets"].gather(1, answers).mean().item()


def report_detection(dvqa: DVQA, scenes: shapes.Scenes, picture: Path | None) -> None:
    """The supplement's Table 2, and as its Figure 3 the scenes with the highest and lowest vision weights."""
    question, vision = dvqa.detection_weights(**inputs(scenes))
    assert question is not None and vision is not None
    by_type = mean_by_group(question, [q.question_type for q in scenes.questions])
    by_scene = mean_by_group(vision, [q.scene for q in scenes.questions])
    print("\nMean detection weights of full D-VQA (last seed, validation part)")
    print("per question type:", ", ".join(f"{name} {weight:.2f}" for name, weight in by_type.items()))
    print(f"per image: from {min(by_scene.values()):.2f} to {max(by_scene.values()):.2f}")
    if picture is not None:
        from matplotlib.figure import Figure

        ranked = sorted(range(len(by_scene)), key=by_scene.__getitem__, reverse=True)
        figure = Figure(figsize=(9, 1.8), layout="constrained")
        for axes, scene in zip(figure.subplots(1, 6), ranked[:3] + ranked[-3:], strict=True):
            axes.imshow(scenes.draw(scene))
            axes.set(title=f"$b_v$ = {by_scene[scene]:.2f}", xticks=[], yticks=[])
        picture.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(picture)


def cell(scores: list[float]) -> str:
    return f"{fmean(scores):.1f}" + (f" ± {stdev(scores):.1f}" if len(scores) > 1 else "")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scenes", type=int, default=10000, help="for training; each held-out part has half as many")
    parser.add_argument("--epochs", type=int, default=8, help="the sample loss starts halfway")
    parser.add_argument("--sample-weight", type=float, default=3.0)
    parser.add_argument("--validation-only", action="store_true", help="for choosing settings: score no test part")
    parser.add_argument("--picture", type=Path, help="draw scenes with their vision detection weights into this PNG")
    args = parser.parse_args(argv)
    if args.seeds < 1 or args.epochs < 2 or args.scenes < 6:
        parser.error("at least 1 seed, 2 epochs and 6 scenes are needed")
    torch.set_num_threads(1)  # the model is too small to gain from more, and the scores then repeat on any core count

    parts = ["validation"] if args.validation_only else list(PARTS)
    scores: dict[tuple[str, str], list[float]] = defaultdict(list)
    models = {}
    for seed in range(args.seeds):
        held_out = {
            part: shapes.generate(args.scenes // 2, part=part, changing_priors=True, noise=NOISE, seed=seed)
            for part in parts
        }
        for name, options in VARIANTS.items():
            training = shapes.generate(args.scenes, changing_priors=name != REFERENCE, noise=NOISE, seed=seed)
            models[name] = train(inputs(training), options | {"sample_weight": args.sample_weight}, args.epochs, seed)
            for part in parts:
                scores[name, part].append(accuracy(models[name], inputs(held_out[part])))
            print(f"seed {seed}, {name}:", ", ".join(f"{p} {scores[name, p][-1]:.1f}" for p in parts), flush=True)

    print("\nAccuracy (%) on synthetic data\n")
    print("| Training |", " | ".join(PARTS[part] for part in parts), "|")
    print("|---" * (1 + len(parts)) + "|")
    for name in VARIANTS:
        print(f"| {name} |", " | ".join(cell(scores[name, part]) for part in parts), "|")
    report_detection(models[FULL], held_out["validation"], args.picture)


if __name__ == "__main__":
    main()
