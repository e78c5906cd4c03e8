"""Split words, consistency training, and prior correction at decoding."""

import copy
import json
import math
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch.testing import assert_close

from cibext import consistency_loss
from cibext.vqa import AnswerPrior, PriorCorrection
from cibext.vqa._config import Settings
from cibext.vqa._data.records import Question
from cibext.vqa._training import consistency
from cibext.vqa._training.augment import Augmenter
from cibext.vqa._training.classifier.batches import Batcher
from cibext.vqa._training.generative import prompts
from cibext.vqa._training.trainer import RunTrainer

from ..backbones import chat
from .files import write
from .test_generative import WORDS, Stopped, bases, predict, stop_at, train  # noqa: F401

TEXT = "What colour is the whole picture?"
PIECES = [*WORDS[:5], "color", "is", "it", "all", "red", "?", "col", "##or", "co", "##lor", "picture", "pic", "##ture"]


def word_pieces():
    return hf.BertTokenizer(vocab={word: i for i, word in enumerate(PIECES)})


@pytest.fixture(scope="module")
def models(bases, tmp_path_factory):  # noqa: F811
    """Whose tokenizers can cut a word of the toy's questions."""
    folder = shutil.copytree(bases, tmp_path_factory.mktemp("cut") / "bases")
    processor = hf.AutoProcessor.from_pretrained(folder / "blip")
    words = [{"all": "col", "it": "##or"}.get(word, word) for word in WORDS]
    processor.tokenizer = hf.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    processor.save_pretrained(folder / "blip")
    return folder


@pytest.fixture(scope="module")
def worded(toy, tmp_path_factory):
    """The toy, with words that the tiny tokenizers have as one token."""
    rows = [row | {"question": row["question"] + " picture color"} for row in json.loads(toy.questions.read_text())]
    return asking(toy, write(tmp_path_factory.mktemp("worded") / "questions.json", rows))


def asking(toy, questions):
    other = copy.copy(toy)
    other.questions, other.data = questions, ["--annotations", questions, *toy.data[2:]]
    return other


def collated(monkeypatch, collator):
    batches, own = [], collator.__call__
    monkeypatch.setattr(collator, "__call__", lambda self, rows: batches.append(own(self, rows)) or batches[-1])
    return batches


@pytest.mark.parametrize("make", [chat.tokenizer, word_pieces])
def test_split_words_spell_the_same_and_follow_the_rate_and_the_room(make):
    tokenizer = make()
    augmenter = Augmenter(Settings(split_words=0.25), tokenizer, [Question(question_id=0, image_id="0", text=TEXT)])
    ids = tokenizer(" picture" * 400)["input_ids"]

    def pieces(text, draw, room):
        return augmenter.splitter.pieces(ids, augmenter.cutting(text, draw, room))

    cut = [token for own in pieces(TEXT, 0, 999) for token in own]
    assert tokenizer.decode(cut) == tokenizer.decode(ids) and 70 < len(cut) - len(ids) < 130
    assert sum(map(len, pieces(TEXT, 0, 5))) == len(ids) + 5
    assert pieces(TEXT, 0, 999) != pieces(TEXT, 1, 999)
    assert pieces("Why?", 0, 999) == pieces(TEXT, None, 999) == [[i] for i in ids]


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--split-words", 0.5], "no subwords"), (["--consistency", 0], "do nothing without an augmentation")],
)
def test_a_method_that_would_do_nothing_is_refused(toy, tmp_path, cli, flags, message):
    assert message in cli(*toy.train_arguments(tmp_path / "run", *flags), status=2)


@pytest.mark.parametrize("name", ["smolvlm", "llava", "blip"])
def test_a_generative_batch_holds_each_row_clean_and_split(models, worded, tmp_path, monkeypatch, name):
    batches = collated(monkeypatch, prompts.Prompter)
    train(worded, models / name, tmp_path / "plain", "--epochs", 1)
    log = train(worded, models / name, tmp_path / "run", "--epochs", 1, "--split-words", 1, "--consistency", 1)
    tokenizer = hf.AutoProcessor.from_pretrained(models / name).tokenizer
    assert len(batches) == 6 and all(entry["consistency"] > 0 for entry in log)
    for plain, both in zip(batches[:3], batches[3:], strict=True):
        assert both["pixel_values"].equal(torch.cat([plain["pixel_values"]] * 2))
        for row in range(6):
            views = (plain, row), (both, row), (both, row + 6)
            own, clean, cut = (b["input_ids"][i][b["attention_mask"][i] == 1].tolist() for b, i in views)
            assert own == clean and len(cut) > len(own) and tokenizer.decode(cut) == tokenizer.decode(own)
            answers = [b["labels"][i][b["labels"][i] >= 0].tolist() for b, i in views]
            assert answers[0] == answers[1] == answers[2]
        if name != "blip":
            assert both["labels"].where(both["labels"] >= 0, both["input_ids"]).equal(both["input_ids"])


def test_a_classifiers_split_question_keeps_its_end(tmp_path, worded, monkeypatch):
    (tokenizer := word_pieces()).save_pretrained(tmp_path / "tokenizer")
    batches = collated(monkeypatch, Batcher)
    flags = "--tokenizer", tmp_path / "tokenizer", "--split-words", 1, "--consistency", 1, "--max-tokens", 7
    worded.train(tmp_path / "run", *flags, "--cib", "--dvqa", "--tau", 0)
    clean, cut = batches[0]["input_ids"].chunk(2)
    assert tokenizer.batch_decode(clean, skip_special_tokens=True) == tokenizer.batch_decode(cut, True)
    assert (cut[:, -1] == tokenizer.sep_token_id).all() and not clean.equal(cut)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("name", ["smolvlm", "lxmert"])
def test_the_gradient_is_the_tasks_plus_the_ramped_terms(toy, models, worded, tmp_path, monkeypatch, name, accumulate):
    """In the first of 6 steps, the weight has reached 1 / (6 / 4) of its value."""
    batches, found = collated(monkeypatch, prompts.Prompter if name == "smolvlm" else Batcher), {}

    def compare(self, args, state, control, **kwargs):
        model = self._trainer.model
        weights = [p for key, p in model.named_parameters() if p.grad is not None]
        parts = []
        for batch in batches[:accumulate]:
            batch = {key: value for key, value in batch.items() if key not in prompts.Answerer.own_keys}
            out, labels = model(**batch), batch["labels"].chunk(2) if name == "smolvlm" else ()
            size = (batch["labels"] >= 0).sum() if labels else 1
            parts.append((size, out["loss"], consistency_loss(*out["logits"].chunk(2), *labels)))
        task, term = (sum(part[0] * part[i] for part in parts) / sum(part[0] for part in parts) for i in (1, 2))
        for key, loss in ("task", task), ("wanted", task + 9000 / 1.5 * term):
            found[key] = torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights, retain_graph=True)])
        found["taken"] = torch.cat([p.grad.flatten() for p in weights])
        raise Stopped

    monkeypatch.setattr(consistency.Consistency, "on_pre_optimizer_step", compare)
    flags = "--consistency", 9000, "--accumulate", accumulate, "--max-grad-norm", 0, "--batch-size", 6
    with pytest.raises(Stopped):
        if name == "smolvlm":
            train(worded, models / name, tmp_path / "run", "--split-words", 1, *flags)
        else:
            config = json.loads((toy.folder / "lxmert.json").read_text())
            config |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
            toy.train(tmp_path / "run", "--image-noise", 1, "--config", write(tmp_path / "c.json", config), *flags)
    share = (found["wanted"] - found["task"]).norm()
    assert share > 0.1 * found["task"].norm() and (found["taken"] - found["wanted"]).norm() < 1e-3 * share


def test_consistency_resumes_exactly_beside_cib_and_dvqa(models, worded, tmp_path, monkeypatch):
    flags = "--split-words", 0.5, "--consistency", 3, "--cib", "--dvqa", "--tau", 0, "--save-steps", 1
    whole = train(worded, models / "smolvlm", tmp_path / "whole", *flags)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, RunTrainer, "training_step", 2)
        train(worded, models / "smolvlm", tmp_path / "run", *flags)
    assert train(worded, models / "smolvlm", tmp_path / "run", *flags) == whole
    assert_close(*(load_file(tmp_path / run / "adapter_model.safetensors") for run in ("run", "whole")), rtol=0, atol=0)


def test_consistency_with_dropped_words_draws_a_warning(toy, tmp_path, cli):
    assert "in place of --drop-words" in cli(*toy.train_arguments(tmp_path, "--consistency", 1, "--drop-words", 0.1))


def test_a_token_gains_by_its_rarity_after_the_same_beginning():
    prior = AnswerPrior._of({"words": {"t": {"01": 8, "02": 2, "1": 5, "3": 1}}}, lambda answer: list(map(int, answer)))
    scores = torch.tensor([0.4, 0.3, 0.27, 0.03]).log().expand(2, 4)

    def gains(correct, ids):
        return (correct(torch.tensor(ids), scores) - scores).mul(2).exp()

    first = gains(PriorCorrection(prior, ["t", "other"], 0.5), [[9], [9]])
    assert_close(first, torch.tensor([[1.0, 10 / 5, 1, 0], [1, 1, 1, 0]]))  # 3 is implausible
    correct = PriorCorrection(prior, ["t"], 0.5)  # with two beams
    for prompt in [9], [8, 8, 8]:
        assert_close(gains(correct, [prompt] * 2), first[[0, 0]])
        assert_close(gains(correct, [[*prompt, 0], [*prompt, 2]]), torch.tensor([[1.0, 1, 8 / 2, 0], [1, 1, 1, 0]]))
    assert not math.isinf(scores.sum())


@pytest.mark.parametrize("name", ["smolvlm", "blip"])
def test_prior_correction_turns_an_undecided_model_to_the_rare_answer(toy, models, tmp_path, cli, name):
    run, output = tmp_path / "run", tmp_path / "p.json"
    train(toy, models / name, run, "--blind", "--no-lora", "--epochs", 60, "--batch-size", 18, "--lr", 0.03)
    plain = predict(toy, run, output)
    assert set(plain[1::2]) == {"no"} and predict(toy, run, output, "--prior-correction", 0) == plain  # 6 of 9
    corrected = predict(toy, run, output, "--prior-correction", 5)
    assert set(corrected[1::2]) == {"yes"} and corrected[::2] == plain[::2]  # the colours are equally common
    assert predict(toy, run, output, "--prior-correction", 5, "--batch-size", 1) == corrected

    # One text and one blank image, under two types.
    rows = [{"image": "0.png", "question": "Is it all red?", "question_type": kind} for kind in ("is", "color")]
    asked = asking(toy, write(tmp_path / "types.json", rows))
    assert predict(asked, run, output, "--prior-correction", 5) == ["yes", "no"]

    (run / "priors.json").unlink()
    words = "predict", "--annotations", toy.questions, "--images", toy.folder / "images", "--model", run
    assert "--train-annotations" in cli(*words, "--output", output, "--prior-correction", 5, status=2)
    assert predict(toy, run, output, "--prior-correction", 5, "--train-annotations", toy.questions) == corrected


def test_a_run_answers_in_the_precision_that_it_was_given(toy, models, tmp_path, monkeypatch):
    train(toy, models / "smolvlm", run := tmp_path / "run", "--epochs", 1, "--predict-precision", "bf16")
    seen, own = [], prompts.Answerer.answer
    monkeypatch.setattr(prompts.Answerer, "answer", lambda self, *rest: seen.append(self._dtype()) or own(self, *rest))
    for flags in (), ("--predict-precision", "fp32"):
        predict(toy, run, tmp_path / "p.json", "--batch-size", 24, *flags)
    assert seen == [torch.bfloat16, torch.float32]


def test_decoding_does_not_copy_the_heads_weight_for_each_row(toy, models, tmp_path):
    """torch multiplies a strided input by a frozen weight as a batch of products, which halves a CPU's speed."""
    train(toy, models / "smolvlm", run := tmp_path / "run", "--epochs", 1)
    with torch.profiler.profile(record_shapes=True) as profile:
        predict(toy, run, tmp_path / "p.json", "--batch-size", 24)
    vocabulary = len(chat.tokenizer())
    products = {e.name for e in profile.events() if e.name.endswith("mm") and vocabulary in e.input_shapes[1]}
    assert products == {"aten::mm"}
