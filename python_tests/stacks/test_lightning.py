"""Lightning's own Trainer. `make test-stacks` installs it."""

import pytest
import torch

import cibext

from ..backbones.families import build
from ..backbones.test_trainer import weights

lightning = pytest.importorskip("lightning")
QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, index):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-6)


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_the_critic_stays_in_float32_and_takes_steps_that_bfloat16_would_round_away(precision, tmp_path):
    model, batch = build("llava")
    handle = cibext.attach(model, estimator_lr=1e-5)
    start = weights(handle.cib)
    trainer = lightning.Trainer(accelerator="cpu", precision=precision, max_steps=1, default_root_dir=tmp_path, **QUIET)
    trainer.fit(Module(model), iter([batch]))
    assert model.dtype == (torch.bfloat16 if precision == "bf16-true" else torch.float32)
    assert {handle.output.loss.dtype, *(p.dtype for p in handle.cib.parameters())} == {torch.float32}
    moved = handle.cib.critic.hidden_v.weight - start["critic.hidden_v.weight"]
    assert moved.abs().median().item() == pytest.approx(1e-5, rel=0.01)


def test_a_checkpoint_resumes_exactly(tmp_path):
    def fit(steps, seed, checkpoint=None):
        model, batch = build("llava")
        torch.manual_seed(seed)
        cibext.attach(model)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=steps, default_root_dir=tmp_path, **QUIET)
        trainer.fit(Module(model), torch.utils.data.DataLoader([batch], batch_size=None), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return model.state_dict()

    fit(2, seed=0)
    torch.testing.assert_close(fit(4, 1, tmp_path / "2.ckpt"), fit(4, 0), rtol=0, atol=0)
