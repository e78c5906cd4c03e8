"""Writes version_3.zip: two generative runs and a sweep of commit 2b3906f, each finished and stopped half way.

Run it as `python -m python_tests.vqa.make_version_3`, in a build of that commit with this file copied into it.
"""

import os
import shutil
import tempfile
from pathlib import Path

import transformers as hf

from cibext.cli import main

from ..backbones import families
from . import make_version_2

# One batch and no dropout, as in version 2. It is small enough that `attach` would now choose a queue.
COMMON = "--annotations questions.json --epochs 4 --batch-size 8 --lr 0.002 --log-steps 1 --save-steps 2"
RUN = f"train {COMMON} --images images --lora-rank 2 --precision fp32 --max-new-tokens 2 --cib --hidden-dim 4"
RUNS = {"decoder": f"{RUN} --model base --output", "blip": f"{RUN} --model blip-base --output"}
SWEEP = f"sweep {COMMON} --features npz --backbone updn --config updn.json --warmup-steps 1 --validation 0.4 --seeds 1"
SWEEP += " --cib --hidden-dim 4 --probes feature_noise --json --output"


def predicting(run, output):
    return f"predict --annotations questions.json --images images --split all --model {run} --output {output}".split()


def write_inputs():
    make_version_2.write_inputs()
    words = "[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "what", "?", "2", "no"
    tokenizer = hf.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    processor = hf.BlipProcessor(hf.BlipImageProcessorPil(size={"height": 8, "width": 8}), tokenizer)
    for part in families.build("blip")[0], processor:
        part.save_pretrained("blip-base")


def write_outputs():
    from cibext.vqa._training.trainer import _Checkpoints

    on_save = _Checkpoints.on_save

    def copy_first_checkpoint(self, args, state, *more, **options):
        on_save(self, args, state, *more, **options)
        if state.global_step == 2 and (name := Path(args.output_dir).name) in (*RUNS, "cib-0.01-0"):
            shutil.copytree(args.output_dir, f"{name}-stopped")

    _Checkpoints.on_save = copy_first_checkpoint
    for name, command in RUNS.items():
        assert main([*command.split(), name]) == 0
        assert main(predicting(name, f"{name}.json")) == 0
    assert main([*SWEEP.split(), "sweep"]) == 0
    for file in Path().rglob("*"):
        if file.name in ("training_args.bin", "README.md", ".cibext-lock"):  # never read, and describe the machine
            file.unlink()
        elif file.name == "adapter_config.json":
            file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name("version_3")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs()
        write_outputs()
        shutil.make_archive(str(archive), "zip")
