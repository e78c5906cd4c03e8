"""The check that CIB took effect, and the warnings for a term that is idle, under a Trainer and in a plain loop."""

import copy
import gc
import warnings
import weakref
from functools import partial

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Trainer

import cibext
from cibext.backbones import paused, prepare_trainer

from ..backbones import families as f
from ..backbones.families import build
from ..backbones.test_attach import toy
from ..backbones.test_trainer import trainer_for, weights
from .setups import Call, enable_checkpointing, prepared, with_lora


def loop(model, batch, steps, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(steps):
        output = model(**batch) if isinstance(batch, dict) else model(*batch)
        output["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("kind", ["reentrant", "offloaded"])
def test_a_plain_loop_is_judged_by_what_arrives_inside_any_checkpoint(kind):
    def step(tap):
        model, batch = with_lora(connector=False)
        enable_checkpointing(model, kind)
        cibext.attach(model, tap=tap, normalize=True)
        loop(model, batch, 4)

    step("final")
    with pytest.raises(RuntimeError, match=r"'embedding' tap reaches no trainable.*modules_to_save"):
        step("embedding")


def test_a_compiled_model_is_judged_too(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")  # TrainingArguments may write it, for the whole process
    model, batch = with_lora(connector=False)
    enable_checkpointing(model, "non-reentrant")
    with pytest.raises(RuntimeError, match="reaches no trainable"):
        prepared(model, batch, tmp_path, {"tap": "embedding"}, torch_compile_backend="aot_eager")[0].train()


def test_a_gradient_that_is_stopped_before_the_weights_is_noticed():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    model, _, inputs = toy()
    model.regions.register_forward_hook(lambda module, args, out: Stop.apply(out), prepend=True)
    with pytest.warns(UserWarning, match="visual side"):
        loop(model, inputs, 1)


def test_a_gradient_of_zero_on_the_only_side_that_trains_raises_but_a_warm_up_does_not(tmp_path):
    options = {"terms": "compression", "visual_weight": 0}
    with pytest.raises(RuntimeError, match=r"Only the visual side.*exactly 0.*visual_weight"):
        prepared(*with_lora(), tmp_path, options, max_steps=3)[0].train()
    model, handle, inputs = toy()
    for factor, beta in [(0.0, 0.1)] * 4 + [(1.0, 0.0), (1.0, torch.tensor(0.0))] * 4:
        handle.cib.beta = beta
        (factor * model(*inputs)["loss"]).backward()


def test_a_first_backward_pass_that_fails_leaves_no_hook_behind():
    model, _, inputs = toy()
    model.words.register_full_backward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Full backward hook")
        model(*inputs)["loss"].backward()
    assert not cibext._torch.has_global_hooks()
    assert not any(weight._backward_hooks for weight in model.parameters())


def test_a_look_at_some_gradients_is_no_verdict():
    model, handle, (image, ids) = toy()
    image.requires_grad_()
    for mode in (True, True, True, False):
        torch.autograd.grad(model.train(mode)(image, ids)["loss"], image)
    assert handle.output.loss > 0


@pytest.mark.parametrize("rate", [None, 0.0])
def test_an_optimiser_without_the_weights_before_the_tap_is_named(rate, tmp_path):
    def optimizer_of(model):
        groups = [{"params": [p for name, p in model.named_parameters() if "lora_" in name]}]
        connector = [p for name, p in model.named_parameters() if "connector" in name and p.requires_grad]
        return torch.optim.AdamW(groups if rate is None else [*groups, {"params": connector, "lr": rate}])

    model, batch = with_lora()
    trainer, _ = prepared(model, batch, tmp_path, make=partial(Trainer, optimizers=(optimizer_of(model), None)))
    with pytest.raises(RuntimeError, match=r"optimiser does not step, such as '.*connector"):
        trainer.train()
    with pytest.warns(UserWarning, match="optimiser does not step"):
        loop(model, batch, 3, optimizer_of(model))


def test_two_optimisers_may_take_turns():
    model, handle, inputs = toy()
    head, rest = torch.optim.AdamW(model.head.parameters()), torch.optim.AdamW(model.regions.parameters())
    for optimizer in (head, rest) * 3:
        loop(model, inputs, 1, optimizer)
    assert handle._diagnostics.effect._steps is None  # it no longer listens


def test_a_short_run_in_which_cib_was_negligible_says_so_as_it_ends(tmp_path):
    with pytest.warns(UserWarning, match="negligible in this run") as caught:
        prepared(*with_lora(), tmp_path, {"beta": 1e-6}, max_steps=3)[0].train()
    assert len(caught) == 1


def test_a_regulariser_that_stops_joining_the_loss_warns(tmp_path):
    class Own(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss + (0 if self.state.global_step else handle.scaled_loss())

    trainer, handle = prepared(*with_lora(), tmp_path, {"add_to_loss": False}, make=Own, max_steps=51)
    with pytest.warns(UserWarning, match="ran in the last 50 batches, but did not reach the loss"):
        trainer.train()


def test_images_that_never_arrive_or_stop_arriving_warn(tmp_path):
    model, batch = with_lora()
    text = f.conversation((0, 0, 0, 0))
    with pytest.warns(UserWarning, match="no image in the last 3 batches"):
        prepared(model, text, tmp_path, max_steps=3)[0].train()
    loop(model, text, 19)
    loop(model, batch, 1)
    loop(model, text, 49)
    loop(model, batch, 1)
    with pytest.warns(UserWarning, match="no image in the last 50 batches"):
        loop(model, text, 50)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda image, ids: (image[:1], ids[:1]), "no negatives in the last 20"),
        (lambda image, ids: (image, ids, torch.eye(4, 5)), "upper_v was 0.*two different visual tokens"),
        (
            lambda image, ids: (image, (ids + 1).clamp(max=9) * torch.eye(4, 6).long()),
            "upper_l was 0.*two different text tokens",
        ),
    ],
)
def test_a_term_with_nothing_to_compare_warns_once(change, message):
    model, handle, inputs = toy()
    handle.cib.beta = 1e-2
    with pytest.warns(UserWarning, match=message) as caught:
        loop(model, change(*inputs), 60)
    assert len(caught) == 1


def test_terms_that_are_left_out_draw_no_warning():
    for terms, rows, tokens in (("no_lower", 1, 5), ("alignment", 4, 1)):
        model, handle, (image, ids) = toy()
        handle.cib.beta, handle.cib.terms = 1e-2, terms
        loop(model, (image[:rows, :tokens], ids[:rows]), 20)
        assert handle.output.loss != 0


def test_an_upper_bound_that_falls_a_hundredfold_warns():
    model, handle, (image, ids) = toy()
    handle.cib.beta = 1e-2
    loop(model, (image, ids), 1)
    loop(model, (image / 9, ids), 19)
    with pytest.warns(UserWarning, match="upper_v has fallen to under 1/100"):
        loop(model, (image / 11, ids), 20)


def test_a_critic_that_is_stuck_at_its_cap_warns_and_one_that_recovers_does_not():
    model, handle, inputs = toy()
    handle.cib.beta, bias = 1e-2, handle.cib.critic.readout.bias.data
    for value, steps in (-1000, 40), (0, 20), (-1000, 40):
        bias.fill_(value)
        loop(model, inputs, steps)
    with pytest.warns(UserWarning, match="critic has diverged"):
        loop(model, inputs, 20)
    assert handle.output.lower_vl.item() == pytest.approx(-10, abs=0.01)


def test_a_collapse_that_hovers_around_the_limit_warns_and_one_odd_batch_does_not():
    model, handle, (image, ids) = toy()
    handle.cib.beta = 1e-2
    loop(model, (image, ids), 1)
    loop(model, (image / 11, ids), 1)
    loop(model, (image / 6, ids), 18)
    loop(model, (image / 11, ids), 1)
    with pytest.warns(UserWarning, match="upper_v has fallen to under 1/100"):
        loop(model, (image / 9, ids), 19)


@pytest.mark.parametrize(
    "pack", [lambda loss, scores: {"loss": loss}, lambda loss, scores: {"loss": scores.sum()[None]}]
)
def test_evaluation_mode_warns_at_any_time_unless_paused(pack):
    model, _, inputs = toy(pack=pack)
    loop(model, inputs, 3)
    with paused(model):
        loop(model.eval(), inputs, 1)
    with pytest.warns(UserWarning, match="evaluation mode"):
        loop(model, inputs, 1)


def tuned(**options):
    model, batch = build("llava")
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, **options)
    return get_peft_model(model, config), batch


def test_prompt_tunings_virtual_tokens_belong_to_neither_side(tmp_path):
    model, batch = tuned()
    handle = f.attach(model, noise_std=(0, 1e-9))
    states = model(**batch, output_hidden_states=True).hidden_states[-1][:, 3:]
    image = batch["input_ids"] == f.IMAGE_TOKEN
    question = ~image & (batch["labels"] == -100) & (batch["attention_mask"] != 0)
    assert_close(handle.output, handle.cib(states, states, image, question))

    with pytest.raises(RuntimeError, match="virtual tokens"):
        prepared(*tuned(), tmp_path, {"tap": "embedding"})[0].train()
    ends = []
    for beta in (0, 1e-3):
        (trainer := prepared(*tuned(), tmp_path, {"tap": "final", "beta": beta}, optim="sgd")[0]).train()
        ends.append(trainer.model.prompt_encoder.default.embedding.weight)
    assert not torch.equal(*ends)


def test_d_vqa_scores_the_answer_behind_virtual_tokens():
    model, batch = tuned()
    batch = {key: value[:2] for key, value in batch.items()}  # each row has one partner
    negative = cibext.dvqa.negative_batches(model, batch).image.batch
    expected = cibext.dvqa.sequence_sample_loss(model(**negative).logits[:, 3:], negative["labels"])
    assert_close(cibext.dvqa.DVQA(model, tau=0)(**batch).terms["negative_image"], expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("fails_in", ["forward", "backward"])
def test_a_retry_with_a_smaller_batch_starts_with_nothing_left_of_the_failed_one(fails_in, tmp_path):
    def run(size, fail):
        options = {"auto_find_batch_size": True, "per_device_train_batch_size": size}
        trainer, handle = prepared(*with_lora(), tmp_path, {"tap": "final", "estimator_lr": 0, "queue": 0}, **options)
        kept, alive = [], []

        def overflow(*_):
            raise RuntimeError("CUDA out of memory.")

        def on_head(module, args, logits):
            if fail and not kept:
                kept.append(weakref.ref(args[0]))
                overflow() if fails_in == "forward" else logits.register_hook(overflow)

        trainer.model.get_output_embeddings().register_forward_hook(on_head)
        trainer.add_callback(Call(on_train_begin=lambda _: (gc.collect(), alive.extend(each() for each in kept))))
        trainer.train()
        assert alive == [None] * fail
        return weights(trainer.model), handle.output

    assert_close(run(4, fail=True), run(3, fail=False), rtol=0, atol=0)


def test_small_slips_work_or_raise_at_the_line():
    model, handle, (image, ids) = toy()
    with pytest.raises(IndexError):
        model(image, ids + 100)
    assert_close(copy.deepcopy(model)(image, ids)["loss"], model(image, ids)["loss"])
    for bad, error in ((-1.0, ValueError), (float("nan"), ValueError), ("1e-4", TypeError)):
        with pytest.raises(error, match="beta"):
            handle.cib.beta = bad
    model.cib = new = cibext.CIBLoss(8, 6)
    model(image, ids)["loss"].backward()
    assert handle.cib is new is model.cib and new.fitter is not None and len(list(model.parameters())) == 5


def test_the_link_for_ddp_copies_nothing_and_its_result_can_be_changed_in_place():
    class Sizes(TorchDispatchMode):
        copies = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            self.copies += out.numel() > 1 and not func.is_view
            return out

    weight, extra = torch.ones(3, 5, requires_grad=True), torch.ones((), requires_grad=True)
    logits, grad = weight + 1, torch.ones(3, 5)
    with Sizes() as sizes:
        linked = cibext._outputs.link({"logits": logits}, extra)["logits"]
        found = torch.autograd.grad(linked, [logits, extra], grad, retain_graph=True)
    assert sizes.copies == 0
    assert_close(found, (grad, torch.zeros(())))
    linked.mul_(2).sum().backward()
    assert_close(weight.grad, 2 * grad)


def test_prepare_trainer_leaves_a_trainer_without_cib_after_remove(tmp_path):
    trainer, handle = prepared(*with_lora(), tmp_path, save_strategy="steps", save_steps=1)
    prepare_trainer(trainer)
    handle.remove()
    trainer.train()
    (plain := trainer_for(*with_lora(), tmp_path / "plain")).train()
    assert_close(weights(trainer.model), weights(plain.model), rtol=0, atol=0)
    assert not list(tmp_path.rglob("cib*"))
