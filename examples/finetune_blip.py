"""Fine-tune BLIP-VQA on VQA-RAD with CIB, in an ordinary PyTorch loop. The two lines marked CIB are all it takes.

python examples/finetune_blip.py --data VQA_RAD_FOLDER
python examples/finetune_blip.py --data VQA_RAD_FOLDER --steps 40 --batch-size 4 --image-size 128   # on a CPU
"""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from _timing import StepTimer
from _vqa_rad import Question, read_vqa_rad
from transformers import AutoProcessor, BlipForQuestionAnswering

import cibext


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the VQA-RAD folder")
    parser.add_argument("--model", default="Salesforce/blip-vqa-base", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--image-size", type=int, default=384, help="in pixels; a multiple of 16")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--beta", type=float, default=1e-4)
    parser.add_argument("--probe-size", type=int, default=32, help="test questions on which the task loss is followed")
    parser.add_argument("--probe-every", type=int, default=10, help="steps between two looks at them")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, help="a folder for the fine-tuned model")
    args = parser.parse_args()
    for name in ("steps", "batch_size", "image_size", "probe_size", "probe_every"):
        if getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    return args


def encode(questions: list[Question], processor: Any, model: Any) -> dict[str, Any]:
    images, texts = [q.open_image() for q in questions], [q.text for q in questions]
    batch = processor(images=images, text=texts, padding=True, return_tensors="pt").to(model.device)
    answers = processor.tokenizer([q.answer for q in questions], padding=True, return_tensors="pt").to(model.device)
    answers.input_ids[:, 0] = model.decoder_start_token_id  # as in generate()
    return {
        **batch,
        "decoder_input_ids": answers.input_ids,
        "decoder_attention_mask": answers.attention_mask,
        "labels": answers.input_ids.masked_fill(answers.attention_mask == 0, -100),
        "interpolate_pos_encoding": True,
    }


def main() -> None:
    args = parse_args()
    train, test = read_vqa_rad(args.data)
    rng = random.Random(args.seed)
    torch.manual_seed(args.seed)
    processor = AutoProcessor.from_pretrained(args.model)
    processor.image_processor.size = {"height": args.image_size, "width": args.image_size}
    model: Any = BlipForQuestionAnswering.from_pretrained(args.model)
    model.to(args.device)
    probe = encode(rng.sample(test, min(args.probe_size, len(test))), processor, model)

    handle = cibext.attach(model, beta=args.beta)  # CIB: model(**batch).loss now includes the regulariser
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)

    @torch.no_grad()
    def report_probe(step: int) -> None:
        print(f"step {step:4d}  probe task loss {model.eval()(**probe).loss:.4f}", flush=True)

    timer = StepTimer(handle.cib)
    report_probe(0)
    for step in range(1, args.steps + 1):
        batch = encode(rng.sample(train, min(args.batch_size, len(train))), processor, model)
        timer.start()
        model.train()(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        timer.stop()

        terms = "  ".join(f"{name.removeprefix('cib/')} {value:.4f}" for name, value in handle.metrics().items())
        print(f"step {step:4d}  {terms}", flush=True)
        if step % args.probe_every == 0 or step == args.steps:
            report_probe(step)

    if args.output:
        model.save_pretrained(args.output)
        processor.save_pretrained(args.output)
    print(timer.report())


if __name__ == "__main__":
    main()
