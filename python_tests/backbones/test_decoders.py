"""Decoder VLMs: which models are taken, and which tokens of a batch the regulariser reads."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from cibext.backbones import DecoderAdapter

from . import chat
from . import families as f
from .families import attach, build, received


@pytest.mark.parametrize("tap", ["embedding", "final"])
@pytest.mark.parametrize("family", f.MORE_DECODERS)
def test_a_decoder_is_found_by_its_structure(family, tap):
    model, batch = build(family)
    plain = model(**batch).loss
    handle = attach(model, beta=0.1, tap=tap, normalize=True)
    (sequence, _, visual, question), _ = received(handle, model, batch)
    assert torch.equal(visual, batch["input_ids"] == f.IMAGE_TOKEN)
    assert question.sum(1).tolist() == f.QUESTION_LENGTHS
    assert_close(model(**batch).loss, plain + handle.output.loss)
    assert any(grad.any() for name, grad in f.gradients(model, handle.output.loss).items() if "cib" not in name)
    (other, *_), _ = received(handle, model, batch | {"pixel_values": batch["pixel_values"].flip(0)})
    assert not torch.allclose(other[visual], sequence[visual])


def test_models_that_do_not_splice_images_are_refused_with_the_reason():
    vision = f.VISION | {"num_global_layers": 1, "attention_heads": 2, "vision_output_dim": 32}
    text = f.LANGUAGE | {"cross_attention_layers": [1]}
    with pytest.raises(TypeError, match="feeds its images by cross-attention"):
        attach(hf.MllamaForConditionalGeneration(hf.MllamaConfig(vision_config=vision, text_config=text)))
    t5 = hf.T5Config(vocab_size=f.VOCAB, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    with pytest.raises(TypeError, match="encoder-decoder"):
        attach(build("blip2", language=t5)[0])
    model, batch = build("llava")
    model.config.image_token_id = None
    with pytest.raises(TypeError, match="no image_token_id"):
        attach(model)
    adapter = DecoderAdapter(model, visual_token_ids=[f.IMAGE_TOKEN], language_model="model.language_model")
    model.config.image_token_id = f.IMAGE_TOKEN
    (_, _, visual, _), _ = received(attach(model, adapter=adapter), model, batch)
    assert visual.sum() == 16


@pytest.fixture
def llava():
    """A function from changes of the batch to the terms, the batch, and its terms."""
    model, batch = build("llava")
    handle = attach(model)

    def terms(**changes):
        model(**batch | changes)
        return handle.output

    return terms, batch, terms()


def test_padding_and_what_follows_the_answer_are_not_read(llava):
    terms, batch, expected = llava
    shifts = (batch["attention_mask"] == 0).sum(1).tolist()
    keys = ("input_ids", "attention_mask", "labels")
    left = {key: torch.stack([row.roll(shift) for row, shift in zip(batch[key], shifts, strict=True)]) for key in keys}
    assert_close(terms(**left), expected)
    assert_close(
        terms(**left, position_ids=(left["attention_mask"].cumsum(1) - 1).where(left[keys[1]] > 0, 1)), expected
    )
    assert_close(terms(attention_mask=None), expected)
    assert_close(terms(labels=None, shift_labels=pad(batch["labels"][:, 1:], (0, 1), value=-100)), expected)


@pytest.mark.parametrize("unlabelled", [[], [f.IMAGE_TOKEN], [1], [1, f.IMAGE_TOKEN]], ids=str)
def test_labels_on_the_prompt_need_a_question_mask(llava, unlabelled):
    terms, batch, expected = llava
    ids, question = batch["input_ids"], batch["labels"] == -100
    labels = ids.masked_fill(torch.isin(ids, torch.tensor([0, *unlabelled])), -100)
    with pytest.raises(ValueError, match="question_mask"):
        terms(labels=labels)
    assert_close(terms(labels=labels, question_mask=question), expected)
    with pytest.raises(ValueError, match=r"question_mask is \[4, 9\]"):
        terms(question_mask=question[:, 1:])


def test_a_question_mask_can_leave_out_template_tokens_and_never_reaches_the_model():
    model, batch = build("idefics3")
    passed = []
    model.model.register_forward_pre_hook(lambda _, args, kwargs: passed.extend(kwargs), with_kwargs=True)
    batch["question_mask"] = (batch["labels"] == -100) & (batch["input_ids"] != 1)
    (*_, mask_l), _ = received(attach(model), model, batch)
    assert mask_l.sum(1).tolist() == [n - 1 for n in f.QUESTION_LENGTHS]
    model.eval()(**batch)
    assert "input_ids" in passed
    assert "question_mask" not in passed


def test_batches_that_hide_the_question_are_reported(llava):
    terms, batch, _ = llava
    with pytest.warns(UserWarning, match="neither labels nor question_mask"):
        terms(labels=None)
    with pytest.raises(ValueError, match="Packed sequences need position_ids"):
        terms(attention_mask=batch["attention_mask"].cumsum(1))
    with pytest.raises(ValueError, match="needs input_ids"):
        terms(input_ids=None, pixel_values=None, inputs_embeds=torch.randn(4, 10, f.WIDTH))


def pack(batch, rows, padding):
    """The four samples in `rows` rows, each with some padding, and a mask that numbers them."""
    real = batch["attention_mask"] != 0
    values = {"input_ids": batch["input_ids"], "labels": batch["labels"], "position_ids": real.cumsum(1) - 1}
    values["attention_mask"] = real * torch.arange(1, 5)[:, None]
    groups = torch.arange(4).view(rows, -1)
    width = max(int(real[group].sum()) for group in groups) + padding

    def row(key, group):
        joined = values[key][group][real[group]]
        return pad(joined, (0, width - len(joined)), value=-100 * (key == "labels"))

    return {key: torch.stack([row(key, group) for group in groups]) for key in values}


@pytest.mark.parametrize("options", [{"normalize": True}, {"upper": "l1out", "scope": "batch"}], ids=str)
@pytest.mark.parametrize(("rows", "padding"), [(1, 0), (2, 3)])
@pytest.mark.parametrize(
    "marks", ["positions", "numbered mask", "mask of ones", "open mask", "square mask", "cu_seq_lens_q", "three axes"]
)
def test_packed_rows_give_the_padded_terms_and_gradients(marks, rows, padding, options):
    model, batch = build("qwen" if marks == "three axes" else "llava")
    handle = attach(model, **options)
    model(**batch)
    terms, grads = handle.output, f.gradients(model, handle.output.loss)
    packed = batch | pack(batch, rows, padding)
    numbers = packed.pop("attention_mask")
    if marks == "square mask":  # as LLaMA-Factory's neat_packing makes it
        sees = (numbers[:, :, None] == numbers[:, None]).tril() & (numbers[:, None] != 0)
        packed["attention_mask"] = torch.where(sees, 0.0, torch.finfo().min)[:, None]
    elif marks == "open mask":  # on the padding too
        packed["attention_mask"] = torch.ones_like(numbers)
    elif "mask" in marks:
        packed["attention_mask"] = numbers if marks == "numbered mask" else numbers.clamp(max=1)
    elif marks == "cu_seq_lens_q":
        starts = (numbers.flatten().diff() != 0).nonzero()[:, 0] + 1
        packed["cu_seq_lens_q"] = pad(pad(starts, (1, 0)), (0, 3), value=numbers.numel()).int()
    elif marks == "three axes":
        images = packed["input_ids"] == f.IMAGE_TOKEN
        grid = packed["position_ids"].where(~images, 1 + (packed["position_ids"] - 1) % 2)  # falls within an image
        packed["position_ids"] = torch.stack([packed["position_ids"].where(~images, 1), grid, grid])
        packed["mm_token_type_ids"] = images.int()
    model(**packed)
    assert_close(handle.output, terms)
    f.assert_same(f.gradients(model, handle.output.loss), grads)


def test_a_square_mask_hides_left_padding_that_sees_everything_and_needs_positions():
    adapter, real = DecoderAdapter(build("llava")[0]), torch.tensor([[False, False, True, True, True]])
    sees = (torch.ones(1, 5, 5, dtype=torch.bool).tril() & real[:, None]) | ~real[:, :, None]
    batch = {"input_ids": torch.tensor([[0, 0, 5, 6, 7]]), "labels": torch.tensor([[-100, -100, -100, -100, 7]])}
    batch["attention_mask"] = sees[:, None]
    with pytest.raises(ValueError, match="Beside position_ids"):
        adapter.tokens({"sequence": None}, batch)
    batch["position_ids"] = torch.tensor([[0, 0, 0, 1, 2]])
    assert adapter.tokens({"sequence": None}, batch).mask_l.tolist() == [[False, False, True, True, False]]


def test_too_many_packed_samples_are_refused():
    adapter, ids = DecoderAdapter(build("llava")[0]), torch.ones(1, 2000, dtype=torch.long)
    with pytest.raises(ValueError, match="more than 512 samples"):
        adapter.sample_boundaries({"input_ids": ids, "position_ids": torch.arange(2000)[None] % 3})


def question_text(adapter, tokenizer, text, labels=lambda ids: ids):
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    mask = adapter.tokens({"sequence": None}, {"input_ids": ids, "labels": labels(ids)}).mask_l
    return tokenizer.decode(ids[mask])


ENDS = ["<|im_end|>", "<start_of_turn>", "<end_of_turn>", "<|turn>", "<turn|>", "[INST]", "[/INST]", "</s>", "<|user|>"]


@pytest.mark.parametrize(
    "name", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5_think", "gemma3", "gemma4", "llava_next", "qwen3", "lfm2"]
)
def test_released_chat_templates_give_every_question_and_no_answer(name):
    trl = pytest.importorskip("trl", minversion="1.20" if name == "smolvlm" else None)
    templates = Path(trl.__file__).parent / "chat_templates"
    tokenizer = chat.tokenizer([*chat.SPECIAL, "<think>", "</think>", *ENDS])
    tokenizer.chat_template = (templates / f"{name}.jinja").read_text(encoding="utf-8")
    adapter = DecoderAdapter(build("llava")[0], visual_token_ids=[tokenizer.convert_tokens_to_ids("<image>")])
    adapter.use_processor(tokenizer)
    turns = ["Is it red?", "XX (yes)", "and why", "7 ZZ"]
    contents = turns if name in ("qwen3", "lfm2") else [[{"type": "text", "text": text}] for text in turns]
    messages = [{"role": role, "content": x} for role, x in zip(["user", "assistant"] * 2, contents, strict=True)]
    read = question_text(adapter, tokenizer, tokenizer.apply_chat_template(messages, tokenize=False))
    assert [text in read for text in ("Is it red?", "and why", "XX", "yes", "7", "ZZ")] == [True] * 2 + [False] * 4


def test_the_template_serves_only_where_the_labels_do_not():
    model, processor = chat.smolvlm()
    adapter, tokenizer = attach(model, processor=processor).adapter, processor.tokenizer
    prompt = "<|im_start|>User: How many?<end_of_utterance>\nAssistant:"
    with pytest.raises(ValueError, match="no assistant turn"):
        question_text(adapter, tokenizer, "Q: How many? A: 4")
    for unlabelled in (0, 1, 3):
        labels = lambda ids, n=unlabelled: ids.masked_fill(torch.arange(ids.shape[1]) < n, -100)  # noqa: E731
        assert question_text(adapter, tokenizer, f"{prompt} 4<end_of_utterance>\n", labels) == prompt
    assert question_text(adapter, tokenizer, prompt[:20]) == ""  # cut short
    last = lambda ids: ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 1, -100)  # noqa: E731
    assert question_text(adapter, tokenizer, f"{prompt} It is blue", last) == f"{prompt} It is"

    plain = DecoderAdapter(model)
    plain.use_processor(SimpleNamespace(chat_template="{{", apply_chat_template=None, tokenizer=tokenizer))
    with pytest.raises(ValueError, match="pass processor="):
        question_text(plain, tokenizer, f"{prompt} 4")


def test_labels_that_are_cut_down_to_the_kept_logits_give_the_same_roles():
    model, batch = build("llava")
    adapter, kept = DecoderAdapter(model), 10 - int((batch["labels"] != -100).any(0).nonzero()[0]) + 1
    trimmed = batch | {"labels": batch["labels"][:, -kept:], "logits_to_keep": kept}
    assert_close(*(adapter.tokens({"sequence": None}, each)[2:] for each in (trimmed, batch)))
    with pytest.raises(ValueError, match=rf"labels is \[4, {kept}\], but input_ids is \[4, 10\]"):
        adapter.tokens({"sequence": None}, trimmed | {"logits_to_keep": 0})


class Expanding(hf.LlamaForCausalLM):
    """As the LLaVA authors' model: the id −200 stands for a whole image, and the connector is inside the decoder."""

    def __init__(self, side="right", longest=None):
        super().__init__(hf.LlamaConfig(**f.LANGUAGE, mm_vision_tower="tower", tokenizer_model_max_length=longest))
        self.model.mm_projector, self.side = torch.nn.Linear(6, f.WIDTH), side

    def forward(self, input_ids, attention_mask, labels, images):
        rows, self.kinds, patches = [], [], iter(self.model.mm_projector(images))
        for ids, wanted, real in zip(input_ids, labels, attention_mask.bool(), strict=True):
            parts = [next(patches) if x == -200 else self.model.embed_tokens(x[None]) for x in ids[real]]
            kinds = torch.where(ids[real] == -200, 1, torch.where(wanted[real] == -100, 2, 3))
            rows.append(torch.cat(parts)[: self.config.tokenizer_model_max_length])
            self.kinds.append(kinds.repeat_interleave(torch.tensor([len(x) for x in parts]))[: len(rows[-1])])
        rows, self.kinds = (pad_sequence(x, True, padding_side=self.side) for x in (rows, self.kinds))
        targets = torch.where(self.kinds == 3, 5, -100)
        return super().forward(inputs_embeds=rows, attention_mask=self.kinds > 0, labels=targets)


@pytest.mark.parametrize(("side", "longest"), [("right", None), ("left", None), ("right", 12)])
@pytest.mark.parametrize("trained", ["mm_projector", "layers"])
def test_a_placeholder_that_the_model_expands_into_its_images_rows(side, longest, trained):
    ids = torch.tensor([[1, -200, 7, 8, 9, 0, 0], [1, 6, -200, 7, -200, 8, 9], [1, 6, 7, 9, 0, 0, 0]])
    batch = {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.where(ids == 9, -100)}
    model, batch["images"] = Expanding(side, longest).train(), torch.randn(3, 5, 6)
    for name, weight in model.named_parameters():
        weight.requires_grad_(trained in name)
    handle = attach(model, noise_std=0.1)
    (_, _, visual, question), _ = received(handle, model, batch)
    kinds = model.kinds * torch.tensor([[1], [longest is None], [1]])  # a sample that was cut short is left out
    assert torch.equal(visual, kinds == 1) and torch.equal(question, kinds == 2)
    assert handle.tap == ("embedding" if trained == "mm_projector" else "final")
    assert any(grad.any() for grad in f.gradients(model, handle.output.loss).values())


class WithItsOwnCode(hf.PreTrainedModel):
    """As InternVL's: the config has neither the width nor the placeholder, and the decoder is a whole causal LM."""

    def __init__(self):
        super().__init__(hf.PretrainedConfig())
        self.language_model, self.mlp1 = hf.LlamaForCausalLM(hf.LlamaConfig(**f.LANGUAGE)), torch.nn.Linear(6, f.WIDTH)
        self.img_context_token_id = f.IMAGE_TOKEN

    def forward(self, pixel_values, input_ids, **rest):
        rows = self.language_model.get_input_embeddings()(input_ids)
        rows = rows.masked_scatter((input_ids == f.IMAGE_TOKEN)[..., None], self.mlp1(pixel_values))
        return self.language_model(inputs_embeds=rows, **rest)


def test_a_model_with_its_own_code_is_read_from_its_modules():
    model, batch = WithItsOwnCode().train(), build("llava")[1] | {"pixel_values": torch.randn(16, 6)}
    handle = attach(model)
    (_, _, visual, question), _ = received(handle, model, batch)
    assert visual.sum() == 16 and question.sum(1).tolist() == f.QUESTION_LENGTHS
    assert handle.tap == "embedding" and f.gradients(model, handle.output.loss)["mlp1.weight"].any()
