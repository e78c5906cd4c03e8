"""What the negatives run again, and how often they wait for the device. The benchmarks have the ratios."""

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from benchmarks import dvqa as benchmark
from cibext.backbones import adapter_for
from cibext.dvqa import DVQA
from python_tests.backbones import families
from python_tests.backbones.families import attach
from python_tests.waits import counting_waits

from .test_algorithm import build, seeded

ENCODERS = {
    "lxmert": ["lxmert.encoder.layer.0", "lxmert.encoder.r_layers.0"],
    "updn": ["q_emb", "gv_att_2.v_proj"],
    "blip": ["vision_model"],
    "idefics3": ["model.vision_model", "model.connector"],
    "qwen3": ["model.visual"],
}


def calls_of(model, names):
    calls = []
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda module, args, out: calls.append(out))
    return calls


@pytest.mark.parametrize("family", ENCODERS)
def test_each_side_is_encoded_once_for_the_same_loss_and_gradients(family):
    model, batch, targets = build(family)
    calls, unsplit = calls_of(model, ENCODERS[family]), adapter_for(model)
    unsplit.encodings = {}
    found = []
    for adapter, passes in ((None, 1), (unsplit, 3)):
        calls.clear()
        terms = DVQA(model, tau=0, generator=seeded(), adapter=adapter)(**batch, labels=targets).terms
        assert len(calls) == passes * len(ENCODERS[family])
        found.append((terms["sample"], families.gradients(model, terms["sample"])))
    assert_close(found[0][0], found[1][0], rtol=1e-4, atol=0)
    families.assert_same(found[0][1], found[1][1])


def test_a_subclass_with_its_own_forward_is_run_whole():
    class Dimmed(hf.LxmertForQuestionAnswering):
        def forward(self, visual_feats, **rest):
            return super().forward(visual_feats=visual_feats / 2, **rest)

    model, batch, targets = build("lxmert")
    model = Dimmed(model.config).train()
    calls = calls_of(model, ["lxmert.encoder.layer.0"])
    DVQA(model, tau=0)(**batch, labels=targets)
    assert len(calls) == 3


def test_a_decoder_makes_logits_for_the_answers_only():
    model, batch, labels = build("llava")
    calls = calls_of(model, ["lm_head"])
    DVQA(model, tau=0)(**batch, labels=labels)
    assert [logits.shape[1] for logits in calls] == [10, 2, 2]


def test_a_fused_head_needs_no_logits():
    pytest.importorskip("trl", minversion="1.20")
    from trl.trainer.utils import add_fused_lm_head

    model, batch, labels = build("llava")
    expected = DVQA(model, tau=0, generator=seeded(), hinge=True)(**batch, labels=labels).terms
    add_fused_lm_head(model)
    out = DVQA(model, tau=0, generator=seeded(), hinge=True)(**batch, labels=labels, fused_lm_head=True)
    assert out.logits is None
    assert_close(out.terms, expected)


@pytest.mark.parametrize("tap", ["embedding", "final"])
@pytest.mark.parametrize("family", ["lxmert", "llava"])
def test_negatives_get_cibs_noise_too(family, tap):
    def sample(noise_std):
        model, batch, targets = build(family)
        attach(model, tap=tap, noise_std=noise_std)
        return DVQA(model, tau=0, generator=seeded())(**batch, labels=targets).terms["sample"]

    assert_close(sample(1e-7), sample(0.0), rtol=1e-4, atol=0)
    assert not torch.allclose(sample(1.0), sample(0.0), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("family", "hinge", "own"), [("lxmert", False, 0), ("llava", False, 1), ("llava", True, 1)])
def test_a_step_waits_at_most_once_beside_the_models_own_waits(family, hinge, own):
    model, batch, targets = build(family)
    dvqa = DVQA(model, tau=1, hinge=hinge)
    for epoch, expected in ((0, own), (0, 0), (1, own)):
        dvqa.set_epoch(epoch)
        with counting_waits() as counter:
            inside = []
            hooks = [
                model.register_forward_pre_hook(lambda *_, c=counter, i=inside: i.append(-c.count)),
                model.register_forward_hook(lambda *_, c=counter, i=inside: i.append(c.count)),
            ]
            dvqa(**batch, labels=targets)
        assert counter.count - sum(inside) == expected
        for hook in hooks:
            hook.remove()


def test_before_tau_only_the_first_batch_is_looked_at(monkeypatch):
    model, batch, targets = build("lxmert")
    dvqa = DVQA(model, tau=1, adapter=(adapter := adapter_for(model)))
    dvqa.set_epoch(0)
    dvqa(**batch, labels=targets)
    monkeypatch.setattr(adapter, "pairing", None)
    assert dvqa(**batch, labels=targets).terms["sample"] == 0


def test_the_benchmark_runs_and_the_manuals_table_is_its_result():
    found = benchmark.measure(lambda: families.build("blip"), torch.device("cpu"))["flops"]
    assert found["plain"] < found["split"] < found["whole"] == pytest.approx(3 * found["plain"], rel=0.01)
    assert benchmark.page(benchmark.RESULTS) == benchmark.MANUAL.read_text(encoding="utf-8")
