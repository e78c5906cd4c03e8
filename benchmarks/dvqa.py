"""What a training step costs with D-VQA's sample loss: python -m benchmarks.dvqa [FOLDER].

The models have the released sizes and random weights. A run into benchmarks/results rewrites the manual's table.
"""

import json
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.report import FORMAT_VERSION, GENERATED, RESULTS
from cibext._bench import machine
from cibext.backbones import adapter_for
from cibext.dvqa import DVQA, UpDn

MANUAL = RESULTS.parents[1] / "docs" / "dvqa.md"
TARGETS = {"BLIP-VQA": 1.4, "SmolVLM-256M": 1.55, "SmolVLM-256M, LoRA": 1.55, "LXMERT": 2.1}  # FLOPs over a plain step
ROUNDS = 3
Setup = tuple[Any, dict[str, torch.Tensor]]


def words(rows: int, length: int) -> torch.Tensor:
    return torch.randint(1000, 20000, (rows, length))


def blip() -> Setup:
    model = hf.BlipForQuestionAnswering(hf.BlipConfig(text_config={"num_attention_heads": 12}))
    return model, {"input_ids": words(2, 14), "pixel_values": torch.randn(2, 3, 384, 384), "labels": words(2, 4)}


def smolvlm() -> Setup:
    vision = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
    text = {"hidden_size": 576, "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    config: Any = hf.Idefics3Config
    config = config(
        vision_config=vision | {"image_size": 512, "patch_size": 16},
        text_config=text | {"model_type": "llama", "intermediate_size": 1536, "vocab_size": 49280},
        image_token_id=49190,
        pad_token_id=2,
        scale_factor=4,
    )
    ids = torch.cat([words(2, 5), torch.full((2, 64), 49190), words(2, 20)], 1)
    labels = ids.masked_fill(torch.arange(89) < 85, -100)
    batch = {"input_ids": ids, "labels": labels, "pixel_values": torch.randn(2, 1, 3, 512, 512)}
    return hf.Idefics3ForConditionalGeneration(config), batch


def smolvlm_lora() -> Setup:
    model, batch = smolvlm()
    lora = LoraConfig(target_modules=r".*text_model.*\.[qkvo]_proj", modules_to_save=["connector"])
    return get_peft_model(model, lora), batch


def lxmert() -> Setup:
    config: Any = hf.LxmertConfig
    image = {"visual_feats": torch.randn(16, 36, 2048), "visual_pos": torch.rand(16, 36, 4)}
    batch = {"input_ids": words(16, 20), "labels": torch.rand(16, 3129), **image}
    return hf.LxmertForQuestionAnswering(config(num_qa_labels=3129)), batch


def updn() -> Setup:
    batch = {"input_ids": words(64, 14), "visual_feats": torch.randn(64, 36, 2048), "labels": torch.rand(64, 2274)}
    return UpDn(vocab_size=20001, num_answers=2274), batch


MODELS = {"BLIP-VQA": blip, "SmolVLM-256M": smolvlm, "SmolVLM-256M, LoRA": smolvlm_lora, "LXMERT": lxmert, "UpDn": updn}


def measure(setup: Callable[[], Setup], device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    model, batch = setup()
    model, batch = model.to(device).train(), {key: value.to(device) for key, value in batch.items()}
    unsplit = adapter_for(model)
    unsplit.encodings = {}
    off: Any = dict.fromkeys(("image_negatives", "question_negatives", "question_branch", "vision_branch"), False)
    ways = {
        "plain": DVQA(model, tau=0, **off),
        "whole": DVQA(model, tau=0, adapter=unsplit),
        "split": DVQA(model, tau=0),
    }

    def step_of(module: DVQA) -> Callable[[], None]:
        def step() -> None:
            module(**batch).loss.backward()
            module.zero_grad()

        return step

    steps = {name: step_of(module) for name, module in ways.items()}
    found: dict[str, Any] = {"batch": len(batch["labels"]), "flops": {}, "peak_bytes": {}}
    for name, step in steps.items():
        with (
            sdpa_kernel(SDPBackend.MATH),
            FlopCounterMode(display=False) as counter,
        ):  # it misses the CPU's fused kernel
            step()
        found["flops"][name] = counter.get_total_flops()
        found["peak_bytes"][name] = machine.peak_memory(step, device)
    steps["whole"]()  # so that the heap has grown before anything is timed
    times = [{name: machine.seconds(step, device) for name, step in steps.items()} for _ in range(ROUNDS)]
    return found | {"seconds": {name: statistics.median(each[name] for each in times) for name in steps}}


def table(document: dict[str, Any]) -> str:
    about = document["machine"]
    lines = [
        f"| {about['hardware']}, {about['threads']} threads, torch {about['torch'].partition('+')[0]} "
        "| Batch | Plain step | FLOPs | Time | Peak memory |",
        "|---|---|---|---|---|---|",
    ]
    for name, row in document["results"].items():
        plain = f"{row['seconds']['plain']:.2g} s, {(row['peak_bytes']['plain'] or 0) / 2**30:.1f} GiB"
        ratios = [
            f"{x['split'] / x['plain']:.2f}× ({x['whole'] / x['plain']:.2f}×)" if x["plain"] else "–"
            for x in (row["flops"], row["seconds"], row["peak_bytes"])
        ]
        lines.append(f"| {name} | {row['batch']} | {plain} | {' | '.join(ratios)} |")
    return "\n".join(lines) + "\n"


def page(folder: Path) -> str:
    """The manual's page, with a table for each results file."""
    text = "\n".join(table(json.loads(path.read_bytes())) for path in sorted(folder.glob("dvqa-*.json")))
    return GENERATED.sub(lambda _: text, MANUAL.read_text(encoding="utf-8"))


def main(folder: Path) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    machine.keep_freed_memory()
    about, results = machine.describe(device), {name: measure(setup, device) for name, setup in MODELS.items()}
    document = {"format_version": FORMAT_VERSION, "machine": about, "results": results}
    name = re.sub(r"\W+", "-", f"dvqa {about['device']} {about['hardware']}".lower()).strip("-")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(document, indent=1) + "\n")
    print(table(document))
    for model, target in TARGETS.items():
        ratio = results[model]["flops"]["split"] / results[model]["flops"]["plain"]
        print(f"{model}: {ratio:.2f} times the FLOPs, target {target}: {'met' if ratio <= target else 'MISSED'}")
    if folder.resolve() == RESULTS:
        MANUAL.write_text(page(folder), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else RESULTS)
