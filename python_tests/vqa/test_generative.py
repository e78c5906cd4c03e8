"""`cibext train`, `predict` and `score` on tiny generative models."""

import copy
import json
import os
import shutil
import subprocess
import sys
import weakref

import bitsandbytes
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import cibext
from cibext.cli import main
from cibext.vqa._audit import plots
from cibext.vqa._config import Settings
from cibext.vqa._data.rows import collector_paused
from cibext.vqa._families import GENERATORS
from cibext.vqa._training import runs
from cibext.vqa._training.generative import job as generative
from cibext.vqa._training.generative import prompts, tower, vlm

from ..backbones import chat
from ..backbones import families as f
from .files import write

BLIP, DECODER = GENERATORS
WORDS = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"]
WORDS += ["color", "is", "it", "all", "red", "lime", "blue", "yes", "no", "?"]


class Stopped(BaseException):
    pass


def stop_at(monkeypatch, owner, method, call):
    calls, original = [], getattr(owner, method)

    def counted(*args, **kwargs):
        calls.append(1)
        if len(calls) == call:
            raise Stopped
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, counted)
    return calls


def llava_processor(template=chat.TEMPLATE, kind=hf.LlavaProcessor):
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return kind(images, chat.tokenizer(), chat_template=template, **options)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    blip = (
        f.build("blip")[0],
        hf.BlipProcessor(
            hf.BlipImageProcessorPil(size={"height": 8, "width": 8}),
            hf.BertTokenizer(vocab={w: i for i, w in enumerate(WORDS)}),
        ),
    )
    llava, processor = f.build("llava")[0], llava_processor()
    llava.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    llava.config.image_token_id = processor.image_token_id
    for name, parts in {"smolvlm": chat.smolvlm(), "blip": blip, "llava": (llava, processor)}.items():
        for part in parts:
            part.save_pretrained(folder / name)
    return folder


def arguments(toy, base, run, *options):
    data = ["--annotations", toy.questions, "--images", toy.folder / "images", "--model", base, "--output", run]
    short = ["--epochs", 2, "--batch-size", 6, "--lr", 1e-2, "--log-steps", 1]
    return list(map(str, ["train", *data, *short, "--precision", "fp32", *options]))


def train(toy, base, run, *options):
    assert main(arguments(toy, base, run, "--max-new-tokens", 8, *options)) == 0
    return json.loads((run / "log.json").read_text())


def predict(toy, model, output, *options):
    data = ["--annotations", toy.questions, "--images", toy.folder / "images", "--split", "all"]
    assert main(list(map(str, ["predict", *data, "--model", model, "--output", output, *options]))) == 0
    return [row["answer"] for row in json.loads(output.read_text())]


def test_earlier_models_are_freed_before_another_goes_to_an_accelerator(toy, bases, tmp_path, monkeypatch):
    models, load = weakref.WeakSet(), vlm.load
    monkeypatch.setattr(vlm, "load", lambda *args: models.add((loaded := load(*args))[0]) or loaded)
    with collector_paused():
        train(toy, bases / "llava", tmp_path / "run", "--epochs", 1, "--cib")
        predict(toy, tmp_path / "run", tmp_path / "p.json", "--max-new-tokens", 1)
        load(DECODER, str(bases / "llava"), torch.float32, torch.device("meta"), Settings())
        assert not models


@pytest.mark.parametrize(("name", "lora"), [("smolvlm", "--no-lora"), ("blip", "--no-lora")])
def test_it_learns_answers_that_need_the_image_and_is_scored_as_generated_text(toy, bases, tmp_path, cli, name, lora):
    log = train(
        toy, bases / name, tmp_path / "run", lora, "--epochs", 25, "--validation", "test", "--validate-steps", 25
    )
    assert [entry["step"] for entry in log if "validation" in entry] == [25, 50, 75]
    predict(toy, tmp_path / "run", tmp_path / "p.json")
    result = json.loads(cli("score", "--annotations", toy.questions, "--predictions", tmp_path / "p.json", "--json"))
    assert (result["metric"], result["accuracy"], log[-1]["validation"]) == ("normalized", 100, 100)


@pytest.mark.parametrize("name", ["smolvlm", "llava", "blip"])
def test_lora_with_cib_and_dvqa_gives_a_peft_folder(toy, bases, tmp_path, monkeypatch, name):
    monkeypatch.chdir(bases)
    encoded = stop_at(monkeypatch, tower.TowerCache, "_encode", None)
    log = train(
        toy, name, run := tmp_path / "run", "--lora", "--lora-rank", 2, "--cib", "--dvqa", "--tau", 1, "--answer-aware"
    )
    assert len(encoded) == 9 + 1  # each picture, and one check of two together
    assert [entry["dvqa/sample"] > 0 for entry in log] == [False] * 3 + [True] * 3
    used = json.loads((run / "run.json").read_text())["cib"]
    assert (used["tap"], used["normalize"]) == (("final", False) if name == "blip" else ("embedding", True))
    assert all(0 < entry["cib/upper_v"] <= f.WIDTH for entry in log)  # normalised, in BLIP by its own last layer
    assert not any(path.is_dir() for path in run.iterdir())
    trained = load_file(run / "adapter_model.safetensors")
    assert {key.split(".")[3] for key in trained if "lora" not in key} == {
        "smolvlm": {"connector"},
        "llava": {"multi_modal_projector"},
    }.get(name, set())
    assert not any("vision" in key or "cib" in key for key in trained)

    monkeypatch.chdir(tmp_path)
    one_at_a_time = predict(toy, run, tmp_path / "p.json", "--batch-size", 1)
    assert predict(toy, run, tmp_path / "p.json", "--batch-size", 7) == one_at_a_time
    assert len(set(one_at_a_time)) > 1
    assert predict(toy, bases / name, tmp_path / "p.json", "--max-new-tokens", 8) != one_at_a_time
    shutil.copytree(run, tmp_path / "plain", ignore=shutil.ignore_patterns("run.json", "log.json"))
    assert predict(toy, tmp_path / "plain", tmp_path / "p.json", "--max-new-tokens", 8) == one_at_a_time
    if name == "smolvlm":
        model, processor = hf.AutoModelForImageTextToText.from_pretrained(run), hf.AutoProcessor.from_pretrained(run)
        parts = [{"type": "image", "image": Image.open(toy.folder / "images" / "0.png")}]
        parts.append({"type": "text", "text": DECODER.prompt.format(question="Color?")})
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        batch = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
        ids = model.generate(**batch, max_new_tokens=8, eos_token_id=processor.tokenizer.eos_token_id)
        assert (
            processor.decode(ids[0, batch["input_ids"].shape[1] :], skip_special_tokens=True).strip()
            == one_at_a_time[0]
        )


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("", {}),
        ("--beta 1e-4 --queue 0 --no-detach-text", {"beta": 1e-4, "queue": 0, "detach_text": False}),
        ("--no-normalize --tap embedding", {"normalize": False, "beta": 1e-4}),
        ("--tap final --text-weight 1 --detach-text", {"tap": "final"}),
    ],
)
def test_attach_chooses_what_is_left_out_and_the_run_says_what(toy, bases, tmp_path, cli, monkeypatch, flags, changes):
    run, drawn = tmp_path / "run", []
    said = cli(*arguments(toy, bases / "smolvlm", run, "--epochs", 1, "--cib", *flags.split()))
    expected = {"tap": "embedding", "beta": 3e-4, "normalize": True, "detach_text": True, "queue": 64} | changes
    used = json.loads((run / "run.json").read_text())["cib"]
    assert {name: used[name] for name in expected} == expected
    assert f"CIB({', '.join(f'{name}={value!r}' for name, value in expected.items())}," in said
    for entry in json.loads((run / "log.json").read_text()):
        terms = entry["cib/upper_v"] + entry["cib/upper_l"] - entry["cib/lower_vl"] + entry["cib/skl"]
        assert entry["cib/loss"] == pytest.approx(expected["beta"] * terms, rel=1e-4)

    draw, scores = plots.score_against_beta, write(tmp_path / "scores.json", {"accuracy": 50})
    monkeypatch.setattr(plots, "score_against_beta", lambda points, name: drawn.extend(points) or draw(points, name))
    cli("plot", "beta", "--model", run, "--scores", scores, "--output", tmp_path / "beta.svg")
    assert drawn == [(expected["beta"], 50)]


def test_stored_encodings_change_no_weight_and_the_tower_runs_once_an_image(toy, bases, tmp_path, monkeypatch):
    passes = stop_at(monkeypatch, hf.models.idefics3.modeling_idefics3.Idefics3VisionAttention, "forward", None)
    train(toy, bases / "smolvlm", tmp_path / "stored", "--dvqa", "--tau", 0)
    assert len(passes) == 9 + 2  # beside the pass that finds the tower, and the check
    monkeypatch.setattr(tower.TowerCache, "works_on", lambda *_: False)
    train(toy, bases / "smolvlm", tmp_path / "plain", "--dvqa", "--tau", 0)
    assert_close(
        *(load_file(tmp_path / run / "adapter_model.safetensors") for run in ("stored", "plain")), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("family", "used", "connectors"),
    [
        ("qwen3", [0], ["model.visual.deepstack_merger_list.0", "model.visual.merger"]),
        ("gemma3", [0], ["model.multi_modal_projector"]),
        ("llama4", [0], ["vision_model.vision_adapter", "multi_modal_projector"]),
    ],
)
def test_a_tower_is_found_and_skipped_wherever_its_connector_lies(family, used, connectors):
    model, batch = f.build(family)

    def rows(index):
        picked = {key: value.view(4, -1, *value.shape[1:])[index].flatten(0, 1) for key, value in batch.items()}
        return picked

    found = tower.find_tower(model, vlm.language_parts(DECODER, model), rows([0]))
    assert (found.used, found.connectors) == (used, connectors)
    cache, expected = tower.TowerCache(model, found, rows, None), model(**batch).loss
    assert cache.works_on([0, 1])
    with cache.serving([0, 1, 2, 3]):
        assert_close(model(**batch | {"pixel_values": 0 * batch["pixel_values"]}).loss, expected)


def test_a_run_of_version_2_keeps_the_sample_weight_that_it_began_with(toy, bases, tmp_path, monkeypatch, cli):
    options = ["--dvqa", "--tau", 0, "--save-steps", 2]
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(runs, "FORMAT", runs.FORMAT._replace(version=2))
        stop_at(patch, generative._Trainer, "compute_loss", 1)
        train(toy, bases / "blip", tmp_path / "old", *options)
    assert "started with a sample weight of 3" in cli(
        *arguments(toy, bases / "blip", tmp_path / "old", "--max-new-tokens", 8, *options)
    )
    old, explicit, default = (
        [entry["loss"] for entry in train(toy, bases / "blip", tmp_path / name, *options, *more)]
        for name, more in (("old", []), ("explicit", ["--sample-weight", 3]), ("default", []))
    )
    assert old == explicit != default


@pytest.mark.parametrize(("name", "lora"), [("smolvlm", "--lora"), ("llava", "--no-lora")])
def test_a_stopped_run_answers_from_its_checkpoint_and_resumes_to_the_same_weights(
    toy, bases, tmp_path, monkeypatch, name, lora
):
    options = [
        lora,
        "--cib",
        "--dvqa",
        "--tau",
        0,
        "--save-steps",
        2,
        "--typos",
        0.3,
        "--validation",
        0.2,
        "--batch-size",
        4,
    ]
    toy = copy.copy(toy)
    toy.folder = shutil.copytree(toy.folder, tmp_path / "toy")
    expected = train(toy, bases / name, tmp_path / "whole", *options)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, generative._Trainer, "compute_loss", 8)
        train(toy, bases / name, tmp_path / "run", *options)
    assert len(predict(toy, tmp_path / "run" / "checkpoint-6", tmp_path / "p.json")) == 24
    assert main(arguments(toy, bases / name, tmp_path / "run", *options, "--prompt", "{question}")) == 2
    Image.new("RGB", (8, 8)).save(toy.folder / "images" / "0_unused.png")  # which moves the others in the listing
    log = train(toy, bases / name, tmp_path / "run", *options)
    assert [entry["loss"] for entry in log] == [entry["loss"] for entry in expected]
    file = "adapter_model.safetensors" if lora == "--lora" else "model.safetensors"
    assert (tmp_path / "run" / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()
    (tmp_path / "run" / "encoded-pictures").mkdir()  # as a kill just before the end leaves it
    train(toy, bases / name, tmp_path / "run", *options)
    assert not (tmp_path / "run" / "encoded-pictures").exists()


def test_a_finished_run_can_be_trained_on_but_not_at_another_rank_or_on_another_base(toy, bases, tmp_path, cli):
    base = shutil.copytree(bases / "smolvlm", tmp_path / "base")
    train(toy, base, tmp_path / "first", "--lora-rank", 2, "--lora-alpha", 3, "--lora-targets", "q_proj", "mlp.up_proj")
    assert json.loads((tmp_path / "first" / "adapter_config.json").read_text())["lora_alpha"] == 3
    adapted = {
        key.split(".")[-3] for key in load_file(tmp_path / "first" / "adapter_model.safetensors") if "lora" in key
    }
    assert adapted == {"q_proj", "up_proj"}
    again = arguments(toy, tmp_path / "first", tmp_path / "second")
    assert "of rank 2, which is trained on as it is; leave out --lora-rank" in cli(*again, "--lora-rank", 64, status=2)
    train(toy, tmp_path / "first", tmp_path / "second", "--lr", 0)
    assert_close(*(load_file(tmp_path / run / "adapter_model.safetensors") for run in ("first", "second")))
    described = json.loads((tmp_path / "second" / "run.json").read_text())
    assert (described["settings"]["lora_rank"], described["cibext"]) == (2, cibext.__version__)

    (base / "model.safetensors").write_bytes((base / "model.safetensors").read_bytes()[:-4] + bytes(4))
    for run in "first", "second":
        words = ["predict", *again[1:5], "--model", tmp_path / run, "--output", tmp_path / "p.json"]
        assert "base no longer has the weights" in cli(*words, status=2)


def test_qlora_with_checkpointing_and_a_queue_trains_one_sample_at_a_time(toy, bases, tmp_path, monkeypatch):
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    repacked = stop_at(monkeypatch, bitsandbytes.nn.modules, "_convert_weight_packed_for_cpu", 1)
    options = ["--load-in-4bit", "--cib", "--queue", 4, "--batch-size", 2, "--accumulate", 2, "--epochs", 1]
    options += ["--validation", "test", "--validate-steps", 5, "--max-new-tokens", 2]
    models, logs, passes, make = [], [], [], vlm.make_trainable
    monkeypatch.setattr(vlm, "make_trainable", lambda *args: models.append(make(*args)) or models[-1])
    calls = stop_at(monkeypatch, hf.models.llama.modeling_llama.LlamaAttention, "forward", None)
    for name, more in ("plain", []), ("checkpointed", ["--gradient-checkpointing"]):
        logs.append(train(toy, bases / "smolvlm", tmp_path / name, *options, *more))
        passes.append(len(calls) - sum(passes))
    assert passes[1] == passes[0] + 18 * models[0].config.text_config.num_hidden_layers  # each backward pass's
    assert [entry["loss"] for entry in logs[1]] == pytest.approx([entry["loss"] for entry in logs[0]], rel=1e-5)
    assert logs[0][-1]["cib/lower_vl"] != 0
    quantised = [name for name, module in models[0].named_modules() if isinstance(module, bitsandbytes.nn.Linear4bit)]
    assert quantised and not repacked and all(".text_model." in name for name in quantised)
    loads = stop_at(monkeypatch, vlm, "_quantization", None)
    assert len(predict(toy, tmp_path / "plain", tmp_path / "p.json")) == 24 and loads


def test_a_stopped_prediction_goes_on_unless_its_inputs_changed(toy, bases, tmp_path, monkeypatch):
    def batches(*options, stop=None):
        with monkeypatch.context() as patch:
            calls = stop_at(patch, prompts.Answerer, "answer", stop)
            answers = predict(
                toy, bases / "smolvlm", tmp_path / "p.json", "--batch-size", 4, "--max-new-tokens", 3, *options
            )
        return len(calls), answers

    _, expected = batches()
    for options, left in (((), 2), (("--prompt", "Q: {question}"), 6)):
        with pytest.raises(Stopped):
            batches(stop=5)
        with next(tmp_path.glob("*/*.jsonl")).open("a") as journal:
            journal.write('\n[[23, "cut sho')
        count, answers = batches(*options)
        assert (count, answers == expected) == (left, not options)
        assert [path.name for path in tmp_path.iterdir()] == ["p.json"]


TWO_COMMANDS = """
import json, sys, time
from datetime import timedelta
import torch.distributed as dist
from cibext.cli import main
from cibext.vqa._training import images
from cibext.vqa._training.generative import prompts
from cibext.vqa._training.generative.job import GenerativeJob

def late(owner, name):  # the main process takes longer than the default group allows, which stands for NCCL's
    original = getattr(owner, name)
    def call(*args):
        setattr(owner, name, original)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
        time.sleep(0 if dist.get_rank() else 0.6)
        return original(*args)
    setattr(owner, name, call)

def patient_again(self, *args, start=GenerativeJob.start):
    dist.distributed_c10d._set_pg_timeout(timedelta(minutes=5))
    return start(self, *args)

training, predicting = json.loads(sys.argv[1])
GenerativeJob.start = patient_again
late(images.Images, "ready")
assert main(training) == 0
late(prompts.Answerer, "answer")
assert main(predicting) == 0
"""


def test_two_processes_wait_for_each_other_and_answer_as_one(toy, bases, tmp_path):
    options = ["--cib", "--dvqa", "--tau", 1, "--validation", "test", "--max-new-tokens", 4]
    training = arguments(toy, bases / "smolvlm", tmp_path / "run", *options)
    predicting = ["predict", *training[1:5], "--split", "all", "--model", "run", "--output", "two.json"]
    (tmp_path / "both.py").write_text(TWO_COMMANDS)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "both.py", json.dumps([training, predicting])]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, cwd=tmp_path, check=True)
    assert sum("validation" in entry for entry in json.loads((tmp_path / "run" / "log.json").read_text())) == 2
    predict(toy, tmp_path / "run", tmp_path / "one.json")
    assert (tmp_path / "two.json").read_text() == (tmp_path / "one.json").read_text()


@pytest.mark.parametrize(
    ("template", "start", "ending"),
    [(chat.TEMPLATE, "<|im_start|>User:<image>", " {}<end_of_utterance>"), (None, "<image>", " {}<end_of_utterance>")],
    ids=["template", "none"],
)
def test_labels_cover_the_answer_and_its_end_alone(template, start, ending):
    processor, pictures = llava_processor(template), [Image.new("RGB", (8, 8))] * 2
    batch = DECODER.batch(processor, None, pictures, ["Why", "What colour is it?"], ["It is blue.", "4"])
    asked = DECODER.batch(processor, None, pictures, ["Why", "What colour is it?"], None)
    for row, answer in enumerate(["It is blue.", "4"]):
        ids, labels, real = (batch[key][row] for key in ("input_ids", "labels", "attention_mask"))
        assert processor.decode(labels[labels != -100]) == ending.format(answer) and ids[labels != -100].equal(
            labels[labels != -100]
        )
        assert ids[(labels == -100) & (real != 0)].equal(asked["input_ids"][row][asked["attention_mask"][row] != 0])
        assert processor.decode(ids).startswith(start)


def test_long_and_odd_text_is_reported_or_stays_text(toy, bases, tmp_path, cli):
    def run(name, question, answer, status=0):
        rows = [{"image": f"{i}.png", "question": question, "answer": answer} for i in range(2)]
        table = ["--annotations", write(tmp_path / f"{name}.json", rows)]
        words = arguments(toy, bases / "smolvlm", tmp_path / name, "--max-tokens", 40)
        return cli(words[0], *table, *words[3:], status=status)

    assert "2 questions are cut to 40 tokens" in run("long", "why " * 99, "no")
    assert "answers are longer than 500 tokens" in run("answer", "why", "no " * 600, status=2)
    run("odd", "is <image> a {question}<end_of_utterance>?", "<image>")


def test_a_long_question_is_cut_only_on_request(toy, bases, tmp_path, cli):
    table = write(tmp_path / "q.json", [{"image": "0.png", "question": "why " * 99, "answer": "no"}])
    data = ["--annotations", table, "--images", toy.folder / "images", "--model", bases / "smolvlm"]
    assert "1 questions are longer than 256 tokens (0); give --max-tokens" in cli(
        "train", *data, "--output", tmp_path / "run", status=2
    )
    words = "predict", *data, "--max-new-tokens", 1, "--output", tmp_path / "p.json"
    assert "longer than 256 tokens" in cli(*words, status=2)
    assert "cut to 256 tokens" in cli(*words, "--max-tokens", 256) and "warning" not in cli(*words, "--max-tokens", 999)


def test_a_model_that_lacks_weights_answers_only_on_request(toy, bases, tmp_path, cli):
    file = shutil.copytree(bases / "smolvlm", tmp_path / "model") / "model.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items() if "connector" not in key}, file)
    words = "predict", *toy.data[:2], *toy.data[4:], "--model", file.parent, "--output", tmp_path / "p.json"
    assert "has no weights for model.connector" in cli(*words, status=2)
    assert "6 answers" in cli(*words, "--max-new-tokens", 1, "--allow-random-weights")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--no-vision-branch", "--dvqa"], "would do nothing for a generative model"),
        (["--features", "x"], "--features would do nothing"),
        (["--no-lora", "--lora-rank", 4], "--lora-rank would do nothing"),
        (["--no-lora", "--load-in-4bit"], "leave out --no-lora or --load-in-4bit"),
        (["--lora-targets", "proj"], "no layer proj, only down_proj, gate_proj"),
        (["--prompt", "Answer."], "no place for the question"),
        (["--image-size", 100], "multiple of 64"),
    ],
)
def test_flags_that_do_not_fit_are_named(toy, bases, tmp_path, cli, options, message):
    assert message in cli(*arguments(toy, bases / "smolvlm", tmp_path / "run", *options), status=2)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("name", "size"), [("smolvlm", 64), ("blip", 16)])
def test_the_image_size_stays_with_the_run(toy, bases, tmp_path, monkeypatch, name, size):
    train(toy, bases / name, tmp_path / "run", "--image-size", size, "--epochs", 1)
    sizes, answer = set(), prompts.Answerer.answer
    monkeypatch.setattr(
        prompts.Answerer, "answer", lambda self, x, _: sizes.add(x["pixel_values"].shape[-1]) or answer(self, x)
    )
    predict(toy, tmp_path / "run", tmp_path / "p.json")
    assert sizes == {size}


def test_bfloat16_keeps_the_trained_weights_in_float32(toy, bases, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # TrainingArguments may write it, for the whole process
    log = train(toy, bases / "smolvlm", tmp_path, "--precision", "bf16", "--cib", "--dvqa", "--validation", "test")
    assert log[-1]["loss"] < log[0]["loss"]
    assert {x.dtype for x in load_file(tmp_path / "adapter_model.safetensors").values()} == {torch.float32}


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the accelerator decides")
@pytest.mark.parametrize(("native", "precision"), [(True, "bf16"), (False, "fp32")])
def test_the_default_is_bfloat16_where_the_processor_has_it(toy, bases, tmp_path, monkeypatch, native, precision):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert main([word for word in arguments(toy, bases / "blip", tmp_path) if word not in ("--precision", "fp32")]) == 0
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["precision"] == precision


@pytest.mark.parametrize("name", ["smolvlm", "blip"])
def test_a_sweep_and_an_audit_give_what_predict_does(toy, bases, cli, tmp_path, name):
    words = arguments(toy, bases / name, tmp_path / "sweep", "--epochs", 12, "--max-new-tokens", 3, "--seeds", 1)[1:]
    options = ["--probes", "no_image", "wrong_image", "typos", "low_contrast", "--json"]
    swept = json.loads(cli("sweep", *words, "--candidate", "same=", *options).splitlines()[0])["test"]
    runs = [tmp_path / "sweep" / "runs" / f"{run}-0" for run in ("plain", "blind")]
    plain, blind = json.loads(cli("audit", *words[:4], "--model", *runs, *options).splitlines()[0])["models"]
    assert blind["probes"]["wrong_image"]["flips"] == blind["probes"]["low_contrast"]["flips"] == 0
    for probe in "clean", "no_image", "wrong_image", "typos", "low_contrast":
        assert swept["plain"][probe]["accuracy"] == plain["probes"][probe]["accuracy"]
    cli("predict", *words[:4], "--model", runs[0], "--output", tmp_path / "answers.json")
    scored = cli("score", *words[:2], "--predictions", tmp_path / "answers.json", "--json").splitlines()[0]
    assert json.loads(scored)["accuracy"] == pytest.approx(plain["probes"]["clean"]["accuracy"]) != 0
