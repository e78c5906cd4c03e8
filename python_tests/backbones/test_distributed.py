"""Two ranks under DDP and FSDP2, against one process on the joined batch. One launch runs every check."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.nn.parallel import DistributedDataParallel

import cibext

from ..ranks import on_two_ranks
from .families import assert_same, build

CASES = [
    ("ddp", "lxmert", "embedding", True),
    ("ddp", "lxmert", "final", False),
    ("ddp", "uniter", "embedding", True),
    ("fsdp", "lxmert", "unimodal", True),
    ("fsdp", "lxmert", "final", True),
    ("fsdp", "vilbert", "final", False),
    ("fsdp", "llava", "embedding", True),
]


def two_steps(stack, family, tap, add_to_loss, rows):
    """The gradients of the second of two SGD steps, since DDP reports unused parameters one step late."""
    model, batch = build(family)
    batch = {key: value[rows] for key, value in batch.items()}
    handle = cibext.attach(model, beta=0.1, tap=tap, add_to_loss=add_to_loss, gather=stack is not None, hidden_dim=8)
    start = [weight.detach().clone() for weight in handle.cib.parameters()]
    wrapped = model
    if stack == "ddp":
        wrapped = DistributedDataParallel(model, find_unused_parameters=family == "lxmert")
    elif stack == "fsdp":
        mesh = init_device_mesh("cpu", (2,))
        for module in reversed(list(model.modules())):
            if type(module).__name__.endswith("Layer"):
                fully_shard(module, mesh=mesh)
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        loss = wrapped(**batch).loss
        (loss if add_to_loss else loss + handle.output.loss).backward()
        optimizer.step()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    moves = torch.cat(
        [(now - then).detach().flatten() for now, then in zip(handle.cib.parameters(), start, strict=True)]
    )
    return {name: grad.full_tensor() if stack == "fsdp" else grad for name, grad in grads.items()}, moves


def resumes_through_distributed_checkpoint(folder):
    def start(seed):
        model, batch = build("llava")
        torch.manual_seed(seed + torch.distributed.get_rank())
        handle = cibext.attach(fully_shard(model, mesh=init_device_mesh("cpu", (2,))))
        return model, lambda: (model(**batch).loss.backward(), handle.metrics()["cib/lower_vl"])[1]

    (model, step), (again, resumed) = start(1), start(5)
    step(), step()
    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    dcp.load(state := get_model_state_dict(again), checkpoint_id=folder)
    set_model_state_dict(again, state)
    assert [resumed(), resumed()] == [step(), step()]


def fitted_critic(rank, by_kernels):
    model, batch = build("llava")
    handle = cibext.attach(model)
    with mock.patch.object(cibext.ops, "fit", cibext.ops.fit if by_kernels else lambda *_: None):
        for rows in (slice(rank, rank + 1), slice(0, 1 + 2 * rank), slice(2, 4)):
            model(**{key: value[rows] for key, value in batch.items()})
    return {key: x for key, x in model.state_dict().items() if key.startswith("cib.")} | {
        "steps": handle.cib.fitter.critic_step
    }


def worker(folder, rank):
    results = {case: two_steps(*case, slice(2 * rank, 2 * rank + 2)) for case in CASES}
    for wrap in (DistributedDataParallel, lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,)))):
        grads = []
        for early in (True, False):  # the order of attaching and wrapping makes no difference
            model, batch = build("uniter")
            wrapped = None if early else wrap(model)
            cibext.attach(wrapped or model, beta=0.1)
            (wrapped or wrap(model))(**batch).loss.backward()
            grads.append([p.grad for p in model.parameters()])
        torch.testing.assert_close(*grads, rtol=0, atol=0)
    results["critics"] = [fitted_critic(rank, by_kernels) for by_kernels in (True, False, rank == 0)]
    resumes_through_distributed_checkpoint(folder)
    shards_work_or_name_a_remedy_that_does()
    return results


def shards_work_or_name_a_remedy_that_does():
    torch.manual_seed(0)
    mesh, x, y = init_device_mesh("cpu", (2,)), torch.randn(8, 4), torch.randn(8, 4)
    for estimator in (cibext.nn.CLUB(4, 4, 8), cibext.nn.CLUBMean(4, 4), cibext.nn.NWJ(4, 4, 8)):
        expected = estimator.learning_loss(x, y)
        fully_shard(estimator, mesh=mesh)
        with pytest.raises(RuntimeError, match="register_fsdp_forward_method"):
            estimator.learning_loss(x, y)
        register_fsdp_forward_method(estimator, "learning_loss")
        torch.testing.assert_close(loss := estimator.learning_loss(x, y), expected)
        loss.backward()
    model, batch = build("llava")
    cibext.attach(model)
    start = model.cib.critic.readout.weight.detach().clone()
    fully_shard(model.bfloat16().cib, mesh=mesh)  # needless, and harmless
    fully_shard(model, mesh=mesh)(**batch).loss.backward()
    torch.testing.assert_close((model.cib.critic.readout.weight - start).abs().max().item(), 1e-3)


def test_two_ranks_equal_one_process(tmp_path):
    ranks = on_two_ranks(partial(worker, tmp_path / "state"), tmp_path)
    (first, *others), second = (results["critics"] for results in ranks)
    torch.testing.assert_close(first, second[0], rtol=0, atol=0)
    torch.testing.assert_close([*others, *second], [first] * 5, rtol=1e-4, atol=2e-5)
    assert first["steps"] == 2
    for case in CASES:
        expected, moves = two_steps(None, *case[1:], slice(None))
        for results in ranks:
            assert_same(results[case][0], expected)
            assert (results[case][1] - moves).norm() < 0.01 * moves.norm()


@pytest.mark.slow
def test_ddp_in_a_group_of_one_finds_the_weights_that_only_the_regulariser_uses(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    case = "lxmert", "final", False, slice(None)
    expected = two_steps(None, *case)[0]
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        assert_same(two_steps("ddp", *case)[0], expected)
    finally:
        torch.distributed.destroy_process_group()
