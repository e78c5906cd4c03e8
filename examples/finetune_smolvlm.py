"""Fine-tune SmolVLM with LoRA, TRL's SFTTrainer and CIB. The line marked CIB is all it takes.

    python examples/finetune_smolvlm.py --data FOLDER
    python examples/finetune_smolvlm.py --data FOLDER --steps 60 --batch-size 4 --image-size 256   # on a CPU

FOLDER holds VQA-RAD, or VQA-Med 2019 as questions.csv and images/. The script needs trl, peft and pillow, at their
current releases, and bitsandbytes for an 8-bit optimiser.

Expect `cib/lower_vl` to stay near 0. CIB reads the language model's input here, where a question's words say almost
nothing about its image. docs/estimators.md explains this, under "Why lower_vl is often 0".
"""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from _timing import StepTimer
from _vqa_med import read_vqa_med
from _vqa_rad import Question, read_vqa_rad
from datasets import Dataset, Image, List
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import SFTConfig, SFTTrainer

import cibext


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the VQA-RAD or VQA-Med folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a hub name or a folder")
    parser.add_argument("--output", default="smolvlm-vqa-rad", help="a folder for checkpoints and the LoRA adapter")
    parser.add_argument("--resume", action="store_true", help="continue from the last checkpoint in --output")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--image-size", type=int, default=512, help="in pixels; a multiple of 64")
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--optim", default="adamw_torch_fused", help="Trainer's name for it, such as paged_adamw_8bit")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations to save memory")
    parser.add_argument("--attention-only", action="store_true", help="leave the connector frozen")
    parser.add_argument("--beta", type=float, help="in place of the one that attach chooses; 0 switches CIB off")
    parser.add_argument(
        "--probe-size", type=int, default=32, help="held-out questions on which the task loss is followed"
    )
    parser.add_argument("--probe-every", type=int, default=10, help="steps between two looks at them, and checkpoints")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in ("steps", "batch_size", "image_size", "probe_size", "probe_every"):
        if getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if args.image_size % 64:
        parser.error("--image-size must be a multiple of 64")
    return args


def conversations(questions: list[Question]) -> Dataset:
    """TRL's prompt-completion layout, in which only the answer is supervised. Its `messages` layout works too."""
    rows = [
        {
            "images": [str(question.image)],
            "prompt": [{"role": "user", "content": question.text}],
            "completion": [{"role": "assistant", "content": question.answer}],
        }
        for question in questions
    ]
    return Dataset.from_list(rows).cast_column("images", List(Image(mode="RGB")))


class Timed(TrainerCallback):
    def __init__(self, timer: StepTimer) -> None:
        self.timer = timer

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.timer.start()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.timer.stop()


def main() -> None:
    args = parse_args()
    is_med = (args.data / "questions.csv").is_file() and not any(args.data.glob("VQA_RAD*.json"))
    train, test = read_vqa_med(args.data) if is_med else read_vqa_rad(args.data)
    processor = AutoProcessor.from_pretrained(args.model)
    processor.image_processor.do_image_splitting = False  # one tile per image, not seventeen
    processor.image_processor.max_image_size = {"longest_edge": args.image_size}
    processor.image_seq_len = (args.image_size // 64) ** 2
    model: Any = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)

    # With the connector trained too, CIB acts on the image tokens that the language model reads.
    connector = None if args.attention_only else ["connector"]
    lora = LoraConfig(r=8, target_modules=r".*text_model.*\.[qkvo]_proj", modules_to_save=connector)
    trainer: Any = SFTTrainer(
        model=model,
        args=SFTConfig(
            output_dir=args.output,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch_size,
            learning_rate=args.lr,
            bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(),
            logging_steps=5,
            eval_strategy="steps",
            eval_steps=args.probe_every,
            eval_on_start=True,
            save_steps=args.probe_every,
            save_total_limit=1,
            optim=args.optim,
            gradient_checkpointing=args.checkpointing,
            dataloader_pin_memory=torch.cuda.is_available(),
            seed=args.seed,
        ),
        train_dataset=conversations(train),
        eval_dataset=conversations(random.Random(args.seed).sample(test, min(args.probe_size, len(test)))),
        processing_class=processor,
        peft_config=lora,
    )
    handle = cibext.attach(trainer, **({} if args.beta is None else {"beta": args.beta}))  # CIB
    print(handle)
    trainer.add_callback(Timed(timer := StepTimer(handle.cib)))
    trainer.train(resume_from_checkpoint=args.resume)

    trainer.save_model()  # the adapter, and beside it the critic in cib_state.pt
    if trainer.is_world_process_zero():
        processor.save_pretrained(args.output)
        print(timer.report())


if __name__ == "__main__":
    main()
