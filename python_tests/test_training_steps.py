"""Training steps on each device and in each precision, against float32 on the CPU. `make gpu-check` runs these."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from transformers import Trainer, TrainingArguments

import cibext
from cibext.dvqa import DVQA

from .backbones.families import build, soft

# With tolerances. Over twelve seeds, rounding alone flips enough ReLUs for errors of 0.13 and 0.04.
PRECISIONS = {"fp32": (None, 1e-3), "bf16": (torch.bfloat16, 0.2), "fp16": (torch.float16, 0.06)}
every_precision = pytest.mark.parametrize("precision", PRECISIONS)


def flat(tensors):
    return torch.cat([x.detach().flatten().float().cpu() for x in tensors])


def assert_near(actual, expected, precision):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= PRECISIONS[precision][1] * expected.norm()


def scaled_gradients(module, batch, pick_loss, device, precision):
    """The model's, as a GradScaler would find them, and the critic's, from Adam's running mean."""
    dtype, module = PRECISIONS[precision][0], module.to(device)
    with torch.autocast(device, dtype) if dtype else nullcontext():
        loss = pick_loss(module(**{key: value.to(device) for key, value in batch.items()}))
    (64 * loss).backward()
    return flat(p.grad / 64 for p in module.parameters() if p.grad is not None), critic_gradient(module)


def critic_gradient(module):
    return flat(value for key, value in module.state_dict().items() if key.endswith("exp_avg"))


@every_precision
@pytest.mark.parametrize(("family", "normalize"), [("idefics3", True), ("lxmert", False)])
def test_attach(device, precision, family, normalize):
    def step(device, precision):
        model, batch = build(family)
        handle = cibext.attach(model.to(device), beta=0.1, normalize=normalize, hidden_dim=64)
        return scaled_gradients(model, batch, lambda output: handle.output.loss, device, precision)

    for actual, expected in zip(step(device, precision), step("cpu", "fp32"), strict=True):
        assert_near(actual, expected, precision)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_attach_adds_no_wait_for_cuda():
    model, batch = build("llava")
    model, batch = model.cuda(), {key: value.cuda() for key, value in batch.items()}

    def waits():
        model(**batch).loss.backward()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for _ in range(6):
                    model(**batch).loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in caught)

    own = waits()
    cibext.attach(model, normalize=True, noise_std=0.1)
    assert waits() == own


@every_precision
@pytest.mark.parametrize("family", ["lxmert", "llava"])
def test_dvqa_with_cib(device, precision, family):
    def step(device, precision):
        model, batch = build(family)
        batch = {key: value[:2] for key, value in batch.items()}  # each row has one partner: no draw matters
        cibext.attach(model, beta=0.1, normalize=True, hidden_dim=64)
        if family == "lxmert":
            batch["labels"] = soft()[:2]
        dvqa = DVQA(model, tau=0)
        for module in dvqa.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        return scaled_gradients(dvqa, batch, lambda output: output.loss, device, precision)

    for actual, expected in zip(step(device, precision), step("cpu", "fp32"), strict=True):
        assert_near(actual, expected, precision)


@every_precision
def test_trainer(device, precision, tmp_path, monkeypatch):
    if (device, precision) == ("cpu", "fp16"):
        pytest.skip("Trainer has no float16 on a CPU")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # TrainingArguments may write it, for the whole process

    def start():
        model, batch = build("llava")
        handle = cibext.attach(model, beta=1.0, normalize=True, hidden_dim=64)
        return model, batch, handle

    model, batch, handle = start()
    expected = scaled_gradients(model, batch, lambda output: output.loss, "cpu", "fp32")
    terms = flat(handle.output)

    model, batch, handle = start()
    settings = {"max_steps": 1, "per_device_train_batch_size": 4, "save_strategy": "no", "logging_steps": 1}
    settings |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "disable_tqdm": True, "report_to": []}
    args = TrainingArguments(
        tmp_path, use_cpu=device == "cpu", bf16=precision == "bf16", fp16=precision == "fp16", **settings
    )
    args._n_gpu = min(args.n_gpu, 1)  # on several, Trainer would pick nn.DataParallel
    trainer = Trainer(model, args, train_dataset=[{key: value[i] for key, value in batch.items()} for i in range(4)])
    cibext.backbones.prepare_trainer(trainer)
    if trainer.accelerator.scaler is not None:
        trainer.accelerator.scaler._init_scale = 64.0  # at the default, a first step may overflow and be skipped
    trainer.train()

    assert handle.output.loss.device.type == device
    logged = torch.tensor([trainer.state.log_history[0][f"cib/{term}"] for term in cibext.CIBOutput._fields])
    assert_near(logged, terms, precision)
    assert_near(critic_gradient(model), expected[1], precision)
