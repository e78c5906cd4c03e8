"""Option sets and batches that the tests of the loss share."""

import pytest
import torch

import cibext

OPTIONS = [
    {},
    {"upper": "l1out"},
    {"lower": "infonce"},
    {"lower": "mine"},
    {"lower": "jsd", "score_cap": None},
    {"terms": "compression"},
    {"terms": "alignment"},
    {"terms": "no_lower"},
    {"scope": "batch"},
    {"normalize": True},
    {"normalize": True, "critic_embed": False, "lower": "infonce"},
    {"normalize": True, "terms": "compression", "text_dim": 3},
    {"text_dim": 3},
    {"text_dim": 16, "terms": "no_lower"},
    {"pairing": "matched"},
    {"pairing": "cib-vqa", "scope": "batch", "score_cap": None, "min_std": 1e-7},
    {"pairing": "matched", "terms": "no_lower", "min_std": 0.5},
    {"pairing": "matched", "lower": "mine", "scope": "batch", "normalize": True, "score_cap": 0.5},
    {"density": "learned"},
    {"density": "learned", "terms": "alignment"},
    {"density": "learned", "upper": "l1out", "scope": "batch", "text_dim": 6, "visual_input_dim": 5, "normalize": True},
]


def name(options):
    return ",".join(f"{key}={value}" for key, value in options.items()) or "default"


every_option = pytest.mark.parametrize("options", OPTIONS, ids=name)


def make_loss(options, seed=0):
    torch.manual_seed(seed)
    return cibext.CIBLoss(**{"visual_dim": 8, "beta": 0.5, "hidden_dim": 12, **options})


def make_batch(cib, size=6, k=5, length=4, *, dtype=torch.float32, padding=None, seed=1):
    """Keyword arguments for `cib`. From five samples up: one without text, one without either, one with one word."""
    generator = torch.Generator().manual_seed(seed)
    mask_v = torch.rand(size, k, generator=generator) > 0.3
    mask_l = torch.rand(size, length, generator=generator) > 0.3
    mask_v[:, -1:] = mask_l[:, -1:] = True
    if size >= 5:
        mask_l[1] = mask_v[3] = mask_l[3] = mask_l[4, :-1] = False
    shapes = {"t_v": (mask_v, cib.visual_dim), "t_l": (mask_l, cib.text_dim)}
    if cib.density == "learned":
        shapes |= {"x_v": (mask_v, cib.visual_input_dim), "x_l": (mask_l, cib.text_input_dim)}
    batch = {"mask_v": mask_v, "mask_l": mask_l.long() * 3}
    for key, (mask, width) in shapes.items():
        rows = torch.randn(*mask.shape, width, generator=generator)
        if padding is not None:
            rows[~mask] = padding
        batch[key] = rows.to(dtype).requires_grad_()
    return batch


def gradients(loss, cib, batch):
    """The gradient of every parameter and floating-point input, by name; zeros where there is none."""
    leaves = dict(cib.named_parameters()) | {k: v for k, v in batch.items() if v is not None and v.requires_grad}
    return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True), strict=True))


def run(cib, batch, call=None):
    torch.manual_seed(7)  # the matched recipe draws
    out = (cib if call is None else call)(**batch)
    return out, gradients(out.loss, cib, batch)


def correlated(size, dim, nats):
    """Standard normal pairs that share `nats` of information, and their correlation."""
    rho = (1 - torch.tensor(-2 * nats / dim, dtype=torch.float64).exp().item()) ** 0.5
    x = torch.randn(size, dim)
    return x, rho * x + (1 - rho**2) ** 0.5 * torch.randn(size, dim), rho
