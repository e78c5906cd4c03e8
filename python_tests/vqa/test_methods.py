"""`SplitWords` in TRL's trainer and `PriorCorrection` in `generate`, as the manual shows them."""

import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers as hf
from PIL import Image

from cibext.vqa import AnswerPrior, PriorCorrection, SplitWords

from ..backbones import chat
from .test_generative import DECODER, WORDS
from .test_manual import blocks

trl = pytest.importorskip("trl")


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # TrainingArguments may write it, for the whole process
    return partial(trl.SFTConfig, use_cpu=True, bf16=False, max_steps=2, report_to=[], save_strategy="no")


def collator_of(config, layout="prompt", **options):
    model, processor = chat.smolvlm()
    data = chat.dataset(layout)
    trainer = trl.SFTTrainer(model, config("out", **options), train_dataset=data, processing_class=processor)
    return trainer.data_collator, processor, data


def real(batch, key, row):
    return batch[key][row][batch["attention_mask"][row] == 1]


def test_the_manuals_trainer_feeds_the_model_split_questions(config, monkeypatch):
    (model, processor), seen = chat.smolvlm(), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.extend(args[0].tolist()))
    monkeypatch.setattr(trl, "SFTConfig", partial(config, max_steps=4))
    names = {"model": model, "processor": processor, "dataset": chat.dataset("prompt")}
    exec(blocks("robustness.md", "py")[0], names)
    rows = {tuple(row) for row in seen if "What colour is the whole picture?" in processor.decode(row)}
    assert names["trainer"].state.global_step == 4 and len(rows) > 1


def test_only_the_questions_tokens_are_cut_and_the_collators_lengths_hold(config):
    collator, processor, data = collator_of(config, pad_to_multiple_of=8)
    plain, cut = collator(list(data)), SplitWords(collator, processor, 1)(list(data))
    assert cut.keys() == plain.keys() and cut["pixel_values"].equal(plain["pixel_values"])
    assert cut["input_ids"].shape[1] % 8 == 0 and (cut["labels"][cut["attention_mask"] == 0] == -100).all()
    added = []
    for row in range(4):
        before, after = (real(batch, "input_ids", row) for batch in (plain, cut))
        assert processor.decode(after) == processor.decode(before)
        answer = after[real(cut, "labels", row) != -100]
        assert answer.equal(plain["labels"][row][plain["labels"][row] != -100])
        added.append(len(after) - len(before))
    assert added[0] == added[3] == 0 and added[1] > 1  # "Assistant" is long too, but is not the question's
    collator.max_length = int(plain["attention_mask"].sum(1).max()) + 1
    assert SplitWords(collator, processor, 1)(list(data))["attention_mask"].sum(1).max() == collator.max_length


def test_conversations_are_cut_where_the_loss_is_the_assistants_alone(config):
    model, processor = chat.smolvlm()
    reply = "{% generation %} {{ part.text }}{% endgeneration %}"
    processor.chat_template = chat.TEMPLATE.replace(
        "{{ '<image>' if part.type == 'image' else ' ' + part.text }}",
        "{% if part.type == 'image' %}<image>{% elif message.role == 'user' %} {{ part.text }}{% else %}"
        f"{reply}{{% endif %}}",
    )
    data, settings = chat.dataset(), config("out", assistant_only_loss=True)
    collator = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=processor).data_collator
    plain, cut = collator([data[1]]), SplitWords(collator, processor, 1)([data[1]])
    assert cut["input_ids"].numel() > plain["input_ids"].numel()
    assert processor.decode(cut["labels"][cut["labels"] != -100]) == " It is blue."


def test_the_cuts_follow_the_seed(config):
    collator, processor, data = collator_of(config)

    def ids(seed):
        torch.manual_seed(seed)
        return SplitWords(collator, processor.tokenizer, 0.5)([data[1] for _ in range(8)])["input_ids"].tolist()

    assert ids(0) == ids(0) != ids(1)


def test_batches_whose_questions_cannot_be_told_are_refused(config):
    collator, processor, data = collator_of(config, "messages")
    with pytest.raises(ValueError, match="the labels cover the questions"):
        SplitWords(collator, processor)(list(data))
    with pytest.raises(ValueError, match="give SplitWords question="):
        SplitWords(collator, processor)([{"input_ids": [1]}])
    with pytest.raises(ValueError, match="rate must be from 0 to 1"):
        SplitWords(collator, processor, 25)


@pytest.fixture(scope="module")
def undecided():
    """A model that answers "no" twice as readily as "Yes", with its processor and a batch of two questions."""
    model, processor = chat.smolvlm()
    texts, images = ["Is it red?"] * 3 + ["How many?"] * 3, [Image.new("RGB", (8, 8))] * 6
    batch = DECODER.batch(processor, model.config, images, texts, ["no", "no", "Yes"] * 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad(), model(**batch).loss.backward(), optimizer.step()
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    return model.eval(), processor, DECODER.batch(processor, model.config, images[:2], texts[2:4], None)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_generate_turns_to_the_answer_that_was_rare_for_the_questions_type(undecided, options):
    model, processor, batch = undecided
    prior = AnswerPrior(processor, [("Is it big?", "no")] * 9 + [("is it round?", "Yes"), ("How many?", "no")])

    def answers(strength):
        correction = PriorCorrection(prior, ["Is it red?", "How many?"], strength)
        ids = model.generate(**batch, max_new_tokens=4, logits_processor=[correction], **options)
        return processor.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)

    assert answers(0) == [" no", " no"] and answers(0.7) == [" Yes", " no"]
    with pytest.raises(ValueError, match="3 questions for a batch"):
        model.generate(**batch, max_new_tokens=1, logits_processor=[PriorCorrection(prior, ["a", "b", "c"])])


def test_the_manuals_prior_correction(undecided, capsys):
    model, processor, _ = undecided
    exec(blocks("audit.md", "python")[1], {"model": model, "processor": processor, "image": Image.new("RGB", (8, 8))})
    assert capsys.readouterr().out.strip() == "Yes"


def test_blips_answers_are_counted_in_its_own_tokens():
    tokenizer = hf.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
    prior = AnswerPrior(
        hf.BlipProcessor(hf.BlipImageProcessorPil(), tokenizer), [("is it", a) for a in ("no", "no", "yes")]
    )
    gains = PriorCorrection(prior, ["is it red"], 1)(torch.tensor([[1]]), torch.zeros(1, len(WORDS)))[0].exp()
    assert {WORDS[i]: gain for i, gain in enumerate(gains.tolist()) if gain != 1} == {"yes": pytest.approx(2)}


@pytest.mark.slow
def test_they_need_no_optional_package():
    blocked = ["accelerate", "datasets", "h5py", "matplotlib", "openpyxl", "peft", "PIL", "pyarrow", "scipy"]
    code = f"import sys; sys.modules |= dict.fromkeys({blocked}); from cibext.vqa import PriorCorrection, SplitWords"
    subprocess.run([sys.executable, "-c", code], check=True)
