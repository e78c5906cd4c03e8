"""What only a GPU does, acted on the CPU: values that arrive late, and graphs that overwrite their outputs."""

from types import SimpleNamespace

import pytest
import torch

import cibext
from cibext import _deferred_reads
from cibext.dvqa import DVQA, KnownAnswers

from . import chat
from .families import build
from .test_trainer import trainer_for


@pytest.fixture
def slow_device(monkeypatch):
    """A value arrives only when someone waits for it."""
    on_host, event = _deferred_reads.on_host, SimpleNamespace(query=lambda: False, synchronize=lambda: None)

    def from_afar(owner, value, action):
        on_host(
            owner, SimpleNamespace(device=torch.device("cuda", 0), is_cuda=False, to=lambda *_, **__: value), action
        )

    monkeypatch.setattr(_deferred_reads, "on_host", from_afar)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: SimpleNamespace(record_event=lambda: event))


def test_a_late_error_is_raised_in_its_own_run_and_in_no_other(slow_device, tmp_path):
    (first, good), (second, _) = build("llava"), build("llava")
    handle, other = cibext.attach(first), cibext.attach(second)

    def spoil():
        for batch in (good, good, good | {"labels": good["input_ids"]}, good | {"labels": good["input_ids"]}):
            first(**batch).loss.backward()

    spoil()
    second(**good).loss.backward()
    other.metrics()
    with pytest.raises(ValueError, match="supervise the prompt"):
        handle.metrics()
    handle.metrics()  # the second error ended with the first
    spoil()
    trainer = trainer_for(first, good, tmp_path)
    cibext.backbones.prepare_trainer(trainer)
    trainer.train()
    spoil()
    handle.remove()
    cibext.attach(first, adapter=handle.adapter)
    first(**good).loss.backward()


class CudaGraphs:
    """A compiler back end that, like mode="reduce-overhead", overwrites a step's outputs when the next one starts."""

    def __init__(self):
        self.made = []

    def __call__(self, graph, _):
        def run(*inputs):
            given = {x.untyped_storage().data_ptr() for x in inputs if isinstance(x, torch.Tensor)}
            outputs = graph(*inputs)
            tensors = (x for x in outputs if isinstance(x, torch.Tensor))
            self.made += [x for x in tensors if x.untyped_storage().data_ptr() not in given]
            return outputs

        return run

    def next_step(self):
        while self.made:
            self.made.pop().untyped_storage().fill_(255)  # NaN, -1 and true


def test_nothing_that_cib_keeps_belongs_to_a_graph():
    def metrics(compiled):
        (model, processor), graphs, found = chat.smolvlm(), CudaGraphs(), []
        batch = processor.tokenizer(
            [f"User: {x}<end_of_utterance>\nAssistant: no" for x in ("Why", "How")], return_tensors="pt", padding=True
        )
        batch["input_ids"][:, 0] = processor.image_token_id
        handle = cibext.attach(model.train(), processor=processor, lower="mine", tap="final")
        run = torch.compile(model, backend=graphs) if compiled else model
        for _ in range(3):
            run(**batch, labels=batch["input_ids"], use_cache=False).loss.backward()
            graphs.next_step()
            found.append({key: x for key, x in handle.metrics().items() if "ratio" not in key})
        return [*found, model.state_dict()]

    torch.compiler.reset()
    torch.testing.assert_close(metrics(True), metrics(False), rtol=1e-4, atol=1e-5)
    torch.compiler.reset()


def test_nothing_that_d_vqa_keeps_belongs_to_a_graph():
    def logged(compiled):
        (model, batch), graphs = build("visualbert"), CudaGraphs()
        ids = {"image_ids": torch.arange(4), "question_ids": torch.arange(4)}
        batch |= ids | {"labels": torch.arange(4)}
        dvqa = DVQA(model, tau=0, known_answers=KnownAnswers(*ids.values(), batch["labels"]))
        callback, logs = dvqa.trainer_callback(), {"loss": 0}
        given = SimpleNamespace(remove_unused_columns=False, device="cpu"), SimpleNamespace(log_history=[{}]), None
        callback.on_train_begin(*given)
        run = torch.compile(dvqa, backend=graphs) if compiled else dvqa
        for step in range(3):
            torch.manual_seed(step)
            run(**batch).loss.backward()
            callback.on_step_end(*given)
            graphs.next_step()
        callback.on_log(*given, logs)
        return logs

    torch.compiler.reset()
    assert len(expected := logged(False)) > 5 and logged(True) == pytest.approx(expected, rel=1e-4)
    torch.compiler.reset()
