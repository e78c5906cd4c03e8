"""The handle's life cycle, models of users' own, and the set-ups that must not pass silently."""

import copy
import dataclasses
import pickle
import subprocess
import sys
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cibext
from cibext._adapters import _registry
from cibext.backbones import ModuleAdapter, Site, find_handle, paused, register_adapter

from . import families as f
from .families import attach, build


class Toy(nn.Module):
    def __init__(self, embed=lambda words, ids: words(ids), pack=lambda loss, scores: {"loss": loss, "scores": scores}):
        super().__init__()
        self.regions, self.words, self.head = nn.Linear(3, 8), nn.Embedding(10, 6), nn.Linear(14, 2)
        self.embed, self.pack = embed, pack

    def forward(self, image, ids, image_mask=None):
        scores = self.head(torch.cat([self.regions(image).mean(1), self.embed(self.words, ids).mean(1)], 1))
        return self.pack(scores.square().mean(), scores)


def toy_adapter(model=None, **changes):
    options = {"visual": "regions", "text": "words", "visual_dim": 8, "text_dim": 6, "visual_mask": "image_mask"}
    return ModuleAdapter(**options | changes, text_mask=lambda batch: batch["ids"] != 0, text_channels_first=False)


def toy(**options):
    torch.manual_seed(0)
    model = Toy(**options)
    return model, attach(model, beta=0.1, adapter=toy_adapter()), (torch.randn(4, 5, 3), f.ids() % 10)


def hooks(model):
    return [
        (len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m)), list(m._modules)) for m in model.modules()
    ]


def test_a_plain_loop_equals_the_loss_written_out_by_hand(without_clipping):
    (model, batch), (twin, _) = build("lxmert"), build("lxmert")
    handle, cib = cibext.attach(model, beta=0.1, queue=0), cibext.CIBLoss(16, beta=0.1)
    cib.load_state_dict(handle.cib.state_dict())
    critic = torch.optim.Adam(cib.parameters(), lr=1e-3, eps=1e-9)  # the gradient here has the factor beta

    def by_hand():
        t_v = twin.lxmert.encoder.visn_fc(batch["visual_feats"], batch["visual_pos"])
        t_l = twin.lxmert.embeddings(batch["input_ids"], torch.zeros_like(batch["input_ids"]))
        return twin(**batch).loss + cib(t_v, t_l, batch["visual_attention_mask"], batch["attention_mask"]).loss

    for each, loss in ((model, lambda: model(**batch).loss), (twin, by_hand)):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            critic.step()
            critic.zero_grad()
    assert_close(list(model.parameters()), list(twin.parameters()))
    assert_close(handle.cib.state_dict(), cib.state_dict())


def test_two_named_modules_with_masks_by_name_by_function_and_by_position():
    model, handle, (image, ids) = toy()
    for image_mask in (f.mask(f.REGION_COUNTS), f.mask(f.REGION_COUNTS).float()):
        model(image, ids, image_mask)
        assert_close(handle.output, handle.cib(model.regions(image), model.words(ids), image_mask.long(), ids != 0))
    model(image, ids)
    assert_close(handle.output, handle.cib(model.regions(image), model.words(ids), None, ids != 0))


@dataclasses.dataclass(frozen=True)
class Record:
    scores: torch.Tensor
    loss: torch.Tensor


Named = namedtuple("Named", "scores loss")


@pytest.mark.parametrize(
    ("pack", "read"),
    [
        (lambda loss, scores: loss, lambda out: out),
        (lambda loss, scores: (loss, scores), lambda out: out[0]),
        (lambda loss, scores: {"scores": scores, "loss": loss}, lambda out: out["loss"]),
        (lambda loss, scores: Named(scores, loss), lambda out: out.loss),
        (lambda loss, scores: Record(scores, loss), lambda out: out.loss),
    ],
)
def test_the_loss_is_found_in_any_container(pack, read):
    model, handle, inputs = toy(pack=pack)
    with paused(model):
        plain = model(*inputs)
    out = model(*inputs)
    assert type(out) is type(plain)
    assert_close(read(out), read(plain) + handle.output.loss)


def test_an_unreduced_loss_is_refused():
    model, _, inputs = toy(pack=lambda loss, scores: {"loss": scores})
    with pytest.raises(ValueError, match="add_to_loss=False"):
        model(*inputs)


def test_without_a_loss_or_with_add_to_loss_off_the_output_is_untouched():
    model, batch = build("lxmert")
    plain = model(**batch)
    handle = cibext.attach(model, add_to_loss=False)
    assert torch.equal(model(**batch).loss, plain.loss)
    handle.remove()
    handle = cibext.attach(model)
    (scores,) = model(**batch | {"labels": None}, return_dict=False)
    assert torch.equal(scores, plain.question_answering_score)
    (scores.sum() + handle.output.loss).backward()
    out = model(**batch)
    assert out.keys() == plain.keys()
    assert out.loss is out["loss"]


def test_forgetting_to_add_the_regulariser_or_to_call_train_warns():
    model, _, inputs = toy(pack=lambda loss, scores: scores)
    with pytest.warns(UserWarning, match=r"add handle\.output\.loss"):
        model(*inputs).sum().backward()
    model, _, inputs = toy()
    with pytest.warns(UserWarning, match=r"call model\.train"):
        model.eval()(*inputs)["loss"].backward()


def test_an_unknown_model_is_shown_the_way_and_can_be_registered(monkeypatch):
    monkeypatch.setattr(_registry, "_ADAPTERS", dict(_registry._ADAPTERS))
    with pytest.raises(TypeError, match=r"(?s)no adapter for Toy.*ModuleAdapter.*regions, words, head"):
        cibext.attach(Toy())
    register_adapter(Toy, toy_adapter)
    assert cibext.attach(type("Child", (Toy,), {})()).cib.text_dim == 6


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"adapter": toy_adapter(text="wrods")}, ValueError, "no module 'wrods'"),
        ({"adapter": toy_adapter(), "tap": "final"}, ValueError, "no tap 'final'"),
        ({"adapter": toy_adapter(), "lower": "nce"}, ValueError, "lower must be"),
        ({"adapter": ModuleAdapter}, TypeError, "Adapter instance"),
    ],
)
def test_a_failed_attach_leaves_nothing_behind(options, error, message):
    model = Toy()
    before = hooks(model)
    with pytest.raises(error, match=message):
        cibext.attach(model, **options)
    assert hooks(model) == before


@pytest.mark.parametrize(
    ("embed", "message"),
    [
        (lambda words, ids: words.weight[ids], "did not fire"),
        (lambda words, ids: words(ids) + words(ids), "fired 2 times"),
        (lambda words, ids: words(ids).relu_(), "in-place"),
        (torch.no_grad()(lambda words, ids: words(ids)), "detached"),
        (
            lambda words, ids: checkpoint(
                lambda x: words(ids) + x, torch.zeros(()).requires_grad_(), use_reentrant=True
            ),
            "use_reentrant=False",
        ),
    ],
)
def test_a_tap_that_cannot_be_trusted_raises(embed, message):
    model, _, inputs = toy(embed=embed)
    with pytest.raises(RuntimeError, match=f"'words'.*{message}"):
        model(*inputs)


def test_a_module_that_detaches_its_output_raises():
    model, _, inputs = toy()
    model.words.register_forward_hook(lambda module, args, out: out.detach(), prepend=True)
    with pytest.raises(RuntimeError, match="'words' is detached"):
        model(*inputs)


def test_a_wrong_mask_name_or_item_is_named():
    for changes, message in (
        ({"visual_mask": "mask"}, "'mask' is not among"),
        ({"text": Site("head", 3, True)}, "item 3"),
    ):
        model = Toy()
        cibext.attach(model, adapter=toy_adapter(**changes))
        with pytest.raises((ValueError, TypeError), match=message):
            model(torch.randn(4, 5, 3), f.ids() % 10)


def test_one_frozen_side_warns_once():
    model, _, inputs = toy()
    model.regions.requires_grad_(False)
    with pytest.warns(UserWarning, match="visual side"):
        model(*inputs)
    model(*inputs)


def test_attaching_twice_or_to_a_wrapper_raises():
    model, _ = build("lxmert")
    cibext.attach(model.lxmert)
    for target in (model, model.lxmert):
        with pytest.raises(RuntimeError, match="already attached"):
            cibext.attach(target)
    with pytest.raises(ValueError, match="torchrun"):
        cibext.attach(nn.DataParallel(Toy()), adapter=toy_adapter())


def test_data_parallel_replicas_are_refused():
    model, _, inputs = toy()
    with pytest.raises(RuntimeError, match="torchrun"):
        model._replicate_for_data_parallel()(*inputs)


@pytest.mark.parametrize("family", ["lxmert", "uniter", "llava"])
def test_remove_restores_the_model_exactly(family):
    model, batch = build(family)
    loss = model(**batch).loss
    before, keys, rng = hooks(model), list(model.state_dict()), torch.get_rng_state()
    handle = cibext.attach(model, tap="final", density="learned")
    assert torch.equal(torch.get_rng_state(), rng)
    model(**batch)
    handle.remove()
    assert (hooks(model), list(model.state_dict())) == (before, keys)
    assert torch.equal(model(**batch).loss, loss)
    again = cibext.attach(model)
    handle.remove()
    assert find_handle(model) is again


@pytest.mark.parametrize("family", ["blip", "idefics3"])
def test_evaluation_and_generate_never_run_the_loss(family):
    model, batch = build(family)
    prompt = {key: value for key, value in batch.items() if key != "labels"}

    def results():
        return [
            (model.train(mode).generate(**prompt, max_new_tokens=2), model.eval()(**batch).loss)
            for mode in (True, False)
        ]

    expected = results()
    handle = cibext.attach(model)
    assert_close(results(), expected, rtol=0, atol=0)
    assert handle.output is None
    assert all(hook.value is None for hook in handle._tap_hooks._hooks.values())


def test_a_failed_forward_pass_does_not_poison_the_next():
    model, handle, (image, ids) = toy()
    expected = model(image, ids)["loss"]
    with pytest.raises(IndexError):
        model(image, ids + 100)
    assert torch.equal(model(image, ids)["loss"], expected)
    with pytest.raises(IndexError):
        model(image, ids + 100)
    assert_close(model.eval()(image, ids)["loss"], expected - handle.output.loss)


def test_paused_passes_change_neither_the_terms_nor_the_gradient():
    model, batch = build("lxmert")
    handle = attach(model, beta=0.1)
    expected = f.gradients(model, model(**batch).loss)
    loss, terms = model(**batch).loss, handle.output
    with paused(model):
        with paused(model):
            pass
        assert_close(model(**batch).loss, loss - terms.loss)
        model(**handle.adapter.recombine(batch, image=torch.tensor([1, 2, 3, 0])))
    assert handle.output is terms
    assert_close(f.gradients(model, loss), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_handle(clone):
    model, batch = build("lxmert")
    handle = attach(model, beta=0.1)
    expected, terms = f.gradients(model, model(**batch).loss), handle.output
    twin = clone(model)
    assert_close(f.gradients(twin, twin(**batch).loss), expected)
    assert handle.output is terms
    assert find_handle(twin).cib is twin.cib is not model.cib
    find_handle(twin).remove()
    assert hooks(twin) == hooks(build("lxmert")[0])
    assert_close(model(**batch).loss, twin(**batch).loss + terms.loss)


@pytest.mark.slow
def test_the_ops_the_loss_and_attach_need_nothing_of_hugging_face():
    code = """
import sys
sys.modules.update(dict.fromkeys(["transformers", "accelerate", "huggingface_hub", "safetensors"]))  # import fails
import cibext, torch
cibext.attach
visual = torch.randn(4, 5, 8, requires_grad=True)
(cibext.club(visual) + cibext.CIBLoss(8)(visual, torch.randn(4, 3, 8)).loss).backward()
sys.exit(not visual.grad.any())
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
