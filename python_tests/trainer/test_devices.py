"""A model that `device_map` has spread over two GPUs, acted on the CPU."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils import _pytree
from torch.utils.weak import WeakIdKeyDictionary

import cibext
from cibext.dvqa import DVQA, add_sample_loss

from ..backbones.families import attach, build
from ..backbones.test_trainer import trainer_for

HOME, AWAY = torch.device("cpu"), torch.device("cuda", 1)


class TwoGpus(TorchFunctionMode):
    """The tensors in `away` say that they lie on a second GPU. Their results do too, and only `to` crosses over."""

    def __init__(self):
        super().__init__()
        self.away = WeakIdKeyDictionary()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        leaves, layout = _pytree.tree_flatten((args, kwargs or {}))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        if func == torch.Tensor.device.__get__:
            return self.away.get(args[0], HOME)
        places = {self.away.get(x, HOME) for x in tensors if x.dim() or x.requires_grad or x in self.away}
        asked = [x for x in leaves if isinstance(x, torch.device)]
        if func is torch.Tensor.to:
            places = {self.away.get(tensors[-1], HOME)}
        elif func is torch.Tensor.view_as:
            places = {self.away.get(args[0], HOME)}
        if len(places) > 1:
            raise RuntimeError(f"{func.__name__} mixes two devices")
        place = next(iter(asked or places), HOME)
        args, kwargs = _pytree.tree_unflatten([HOME if isinstance(x, torch.device) else x for x in leaves], layout)
        result = func(*args, **kwargs)
        if func is torch.Tensor.to and place != self.away.get(result, HOME):
            result = result.clone()
        if place == AWAY:
            self.away.update({x: AWAY for x in _pytree.tree_leaves(result) if isinstance(x, torch.Tensor)})
        return result

    def spread(self, model, names):
        """As accelerate does: a module fetches its inputs, and the model's output comes home."""

        def moved(values, device):
            return _pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), values)

        for module in map(model.get_submodule, names):
            self.away.update(dict.fromkeys([*module.parameters(), *module.buffers()], AWAY))
            module.register_forward_pre_hook(lambda _, *given: moved(given, AWAY), with_kwargs=True)
        if hasattr(model, "cib"):  # on real devices it follows the tokens by itself
            own = nn.ModuleList([model.cib, model.cib.fitter])
            self.away.update(dict.fromkeys([*own.parameters(), *own.buffers()], AWAY))
        model.get_submodule(names[-1]).register_forward_hook(lambda _, args, out: moved(out, HOME))


SECOND = {
    "idefics3": ["model.text_model.layers.1", "model.text_model.norm", "lm_head"],
    "lxmert": ["lxmert.encoder.x_layers.0", "lxmert.pooler", "answer_head"],
}


@pytest.mark.parametrize("family", SECOND)
def test_cib_and_d_vqa_give_the_terms_of_one_device(family, monkeypatch):
    launch = cibext.ops.fitting.launch
    monkeypatch.setattr(cibext.ops.fitting, "launch", lambda name, values, device: launch(name, values, HOME))
    monkeypatch.setattr(cibext.ops.fitting, "_plans", {})
    monkeypatch.setattr(cibext.ops._trial, "is_due", lambda device: False)

    def terms(split):
        (model, batch), gpus = build(family), TwoGpus()
        cibext.attach(model, tap="final", queue=0, normalize=True, noise_std=0.1)
        dvqa = DVQA(model, tau=0, hinge=True)
        if split:
            gpus.spread(model, SECOND[family])
        with gpus:
            output = dvqa(**batch)
        return output.terms | {"loss": output.loss}

    assert_close(terms(split=True), terms(split=False))
    with TwoGpus(), pytest.raises(RuntimeError, match="mixes two devices"):
        torch.ones(2).to(AWAY) + torch.ones(2)


def test_a_trainer_adds_both(tmp_path):
    model, batch = build("idefics3")
    trainer = trainer_for(model, batch, tmp_path)
    attach(model, tap="final")
    cibext.backbones.prepare_trainer(trainer)
    add_sample_loss(trainer, tau=0)
    trainer.current_gradient_accumulation_steps = 1
    expected = DVQA(model, tau=0, generator=torch.manual_seed(0))(**batch).loss
    (gpus := TwoGpus()).spread(model, SECOND["idefics3"])
    torch.manual_seed(0)
    with gpus:
        loss = trainer.training_step(model, batch)
    assert_close(loss, expected.detach())
