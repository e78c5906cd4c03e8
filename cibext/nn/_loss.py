"""The Correlation Information Bottleneck regulariser."""

import inspect
import warnings
from typing import Any, Literal, NamedTuple, get_args, get_origin

import torch
from torch import Tensor, nn

from .. import _checks, _torch, ops
from .._bounds import BOUNDS
from ._base import Estimator, no_autocast
from ._critic import Critic
from ._density import Density
from ._options import check_critic, check_together, needs_other_weights
from ._packing import end_to_end, unpack
from ._pairing import fold, match, split_gaussian


class CIBOutput(NamedTuple):
    """The result of `CIBLoss`: five scalars. The four terms are in nats, and are not multiplied by beta.

    Attributes:
        loss: The regulariser, already multiplied by beta. Add it to the task loss, unless `attach` does.
        upper_v: An upper bound on the information that the visual tokens keep of the image.
        upper_l: An upper bound on the information that the text tokens keep of the question.
        lower_vl: A lower bound on the information that the visual and text tokens share.
        skl: The symmetric KL divergence between the densities of the visual and text tokens.
    """

    loss: Tensor
    upper_v: Tensor
    upper_l: Tensor
    lower_vl: Tensor
    skl: Tensor


class _Side(NamedTuple):
    """One modality's tokens and the Gaussian p(t | x) of each: `None` is centred on the token, with unit variance."""

    t: Tensor
    mask: Tensor | None
    mu: Tensor | None = None
    logvar: Tensor | None = None


def _check_sides(
    t_v: Tensor, t_l: Tensor, mask_v: Tensor | None, mask_l: Tensor | None, *, packed: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the masks as booleans."""
    if t_v.shape[0] != t_l.shape[0]:
        raise ValueError(f"t_v and t_l must have the same batch size, got {t_v.shape[0]} and {t_l.shape[0]}")
    if packed and t_v.shape[1] != t_l.shape[1]:
        raise ValueError(f"cu_seqlens needs t_v and t_l to have the same length, got {t_v.shape[1]} and {t_l.shape[1]}")
    _checks.same_device("t_l", t_l, "t_v", t_v)
    return _checks.boolean_mask("mask_v", mask_v, t_v), _checks.boolean_mask("mask_l", mask_l, t_l)


@_torch.also_while_tracing
def _warn_of_one_token(term: str) -> None:
    warnings.warn(
        f"CIB's {term} is 0 whatever the input: each sample has one token, as with pooled features, and the bound "
        'compares tokens within a sample. Use scope="batch".',
        stacklevel=2,
    )


class CIBLoss(Estimator):
    """The Correlation Information Bottleneck regulariser of Jiang, Liu and Zheng, on visual and text tokens.

    It computes `loss = beta * (upper_v + upper_l - lower_vl + skl)`. `upper_v` and `upper_l` are upper bounds on the
    information that the visual and the text tokens keep of their input. `lower_vl` is a lower bound on the information
    that these two *sides* share, and `skl` is the symmetric KL divergence between their densities. `lower_vl` needs the
    *critic*, a small network inside this module that scores whether an image and a question belong together.

    `cibext.attach` builds this loss, with other defaults where they suit the model, and fits its critic. If you build
    it yourself, make your optimiser from `cibext.param_groups` so that the critic learns. The state dict then holds no
    options, so use the same arguments before you load one.

    Each option but `critic` is also an attribute, which you may set between steps unless it needs different weights.

    A sample whose tokens on one side are all padding counts only in the other side's upper bound. `"l1out"` needs two
    unpadded tokens, and the critic two pairs. A term with nothing to compute from is 0, with zero gradients.

    Tokens may be float16, bfloat16, float32 or float64, and the two sides may differ in dtype. Terms are summed in
    float32 or wider. The module's own layers ignore autocast and any cast of a model around it to half precision, in
    which their small gradients and updates would vanish. Only a cast of the module itself lowers its precision.

    Args:
        visual_dim: The width of the visual tokens.
        text_dim: The width of the text tokens. The default is `visual_dim`.
        beta: The weight of the regulariser. At 0 the terms are still computed, but pass on no gradient.
        upper: The estimator of the upper bounds, `"club"` or `"l1out"`.
        lower: The estimator of the lower bound: `"nwj"`, `"infonce"`, `"mine"` (with the moving average of
            `cibext.nn.MINE`) or `"jsd"`.
        terms: Which terms make up the loss. `"full"` uses all four, `"compression"` uses `1.5 * (upper_v + upper_l)`,
            `"alignment"` uses `skl - lower_vl`, and `"no_lower"` uses all but `lower_vl`. A term that is left out has
            no parameters and is reported as 0. Setting an option that affects only such a term is an error.
        scope: Whether the upper bounds compare tokens within each `"sample"`, or across the whole `"batch"`.
        pairing: What the critic and `skl` compare. With `"pooled"`, the critic reads each sample's mean visual token
            and mean text token. `"matched"` pairs each token with the most similar token of the other side, and reads
            the two halves of a token as a mean and a standard deviation, so it needs equal, even widths. `"cib-vqa"`
            matches likewise, but as the authors' code does, it divides `skl` by the number of pairs again and counts
            true pairs among NWJ's negatives. It needs `scope="batch"` and `score_cap=None`.
        density: The density p(t | x) of a token t given its input x. `"unit"` is a Gaussian of unit variance centred on
            the token. `"learned"` is predicted from `x_v` and `x_l` by small networks, whose negative log-likelihood,
            times beta, is then part of `loss`.
        normalize: Whether to layer-normalise the tokens first, without learned parameters.
        hidden_dim: The hidden width of the critic and of the density networks.
        score_cap: The critic's scores become `score_cap * tanh(score / score_cap)`, so that their exponential cannot
            overflow. It must be from 1e-12 to 1e12, or None for no cap.
        gather: Whether, in training mode, the critic takes its negatives (mismatched pairs) from all ranks of the
            default process group, if there is one. Every rank must then call the loss equally often. After DDP's
            averaging, `lower_vl` has the gradient of one process on the combined batch, even if the ranks' batches are
            unequal or empty. The other terms remain means over each rank's own batch. It needs host synchronisation, so
            it does not suit CUDA graphs or `torch.compile(fullgraph=True)`.
        min_std: The smallest standard deviation under `pairing="matched"` or `"cib-vqa"`.
        visual_input_dim: The width of `x_v` under `density="learned"`. The default is `visual_dim`.
        text_input_dim: The width of `x_l` under `density="learned"`. The default is `text_dim`.
        logvar_range: The lower and upper limits of the log-variance under `density="learned"`.
        critic_embed: Whether each side's mean token passes through a d-to-d linear layer before the critic, as in the
            paper (d is the tokens' width). No nonlinearity follows that layer, so with False the critic can learn the
            same scores with 2·d² fewer parameters. The two settings train differently, and cannot load each other's
            state dicts.
        visual_weight: A factor on `upper_v` in `loss`. The reported terms stay unweighted.
        text_weight: A factor on `upper_l` in `loss`. `skl` includes half of each side's token variance whatever these
            two factors are. To act on the visual side alone, use `terms="compression", text_weight=0`.
        critic: How a pair is scored. `"concat"` is the paper's two-layer network on the concatenated pair. `"dot"` is
            the dot product of two two-layer networks, one for each side, and `"bilinear"` is a bilinear form; both suit
            large batches. You may also pass a module that takes `[N, visual_dim]` and `[M, text_dim]` and returns the
            scores of all pairs, `[N, M]`. The attribute `critic` is a wrapper module that holds the chosen network.
        queue: The number of earlier samples whose mean text tokens serve as extra negatives, scored by the current
            critic. Without it, `lower_vl` is 0 at a batch size of one. The entries are corrected for the model's drift
            since they were stored, so that the critic gains little by recognising their age. The queue is in the state
            dict. Evaluation mode neither reads nor fills it, and a call under `torch.func` only reads it.
        detach_text: Whether the text tokens are constants. Every term keeps its value, but only the visual tokens get a
            gradient.
        critic_dim: The most features of a side that the critic reads, or None for all. A wider row is first *folded*:
            feature j becomes the scaled sum of features j, j + critic_dim, and so on. The bound stays valid, and the
            critic's size no longer grows with the tokens' width.

    Examples:
        >>> cib = cibext.CIBLoss(visual_dim=64, beta=1e-4)
        >>> t_v, t_l = torch.randn(8, 36, 64, requires_grad=True), torch.randn(8, 20, 64, requires_grad=True)
        >>> out = cib(t_v, t_l, mask_l=torch.arange(20).expand(8, 20) < 9)
        >>> out.loss.backward()
    """

    # `attach` sets these. The fitter then runs the critic and the densities, and fits them.
    fitter: Any = None
    options: Any = None

    def __init__(
        self,
        visual_dim: int,
        text_dim: int | None = None,
        beta: float = 1e-4,
        *,
        upper: Literal["club", "l1out"] = "club",
        lower: str = "nwj",
        terms: Literal["full", "compression", "alignment", "no_lower"] = "full",
        scope: Literal["sample", "batch"] = "sample",
        pairing: Literal["pooled", "matched", "cib-vqa"] = "pooled",
        density: Literal["unit", "learned"] = "unit",
        normalize: bool = False,
        hidden_dim: int = 384,
        score_cap: float | None = 10.0,
        gather: bool = False,
        min_std: float = 0.01,
        visual_input_dim: int | None = None,
        text_input_dim: int | None = None,
        logvar_range: tuple[float, float] = (-4.0, 4.0),
        critic_embed: bool = True,
        visual_weight: float = 1.0,
        text_weight: float = 1.0,
        critic: Literal["concat", "dot", "bilinear"] | nn.Module = "concat",
        queue: int = 0,
        detach_text: bool = False,
        critic_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.visual_dim = dim_v = _checks.size("visual_dim", visual_dim)
        self.text_dim = dim_l = _checks.size("text_dim", dim_v if text_dim is None else text_dim)
        self.beta = _checks.number("beta", beta, allow_zero=True)
        self.upper, self.lower, self.terms, self.scope = upper, lower, terms, scope
        self.pairing, self.density, self.normalize, self.gather = pairing, density, normalize, gather
        self.critic_embed, self.detach_text = critic_embed, detach_text
        self.min_std = _checks.number("min_std", min_std)
        self.visual_input_dim = _checks.size(
            "visual_input_dim", dim_v if visual_input_dim is None else visual_input_dim
        )
        self.text_input_dim = _checks.size("text_input_dim", dim_l if text_input_dim is None else text_input_dim)
        self.hidden_dim = hidden_dim = _checks.size("hidden_dim", hidden_dim)
        self.logvar_range = logvar_range = _checks.interval("logvar_range", logvar_range)
        self.score_cap, self.visual_weight, self.text_weight = score_cap, visual_weight, text_weight
        self.queue = _checks.size("queue", queue, minimum=0)
        self.critic_dim = critic_dim if critic_dim is None else _checks.size("critic_dim", critic_dim)
        check_together(vars(self), DEFAULTS, CHOICES)
        check_critic(critic, vars(self))

        if density == "learned":
            self.density_v = Density(self.visual_input_dim, dim_v, hidden_dim, logvar_range)
            self.density_l = Density(self.text_input_dim, dim_l, hidden_dim, logvar_range)
        if terms in ("full", "alignment"):
            pooled = pairing == "pooled"
            widths = (dim_v, dim_l) if pooled else (dim_v // 2, dim_l // 2)
            embed = pooled and critic_embed
            self.critic = Critic(
                *widths,
                hidden_dim,
                lower=lower,
                score_cap=self.score_cap,
                embed=embed,
                gather=gather,
                kind=critic,
                queue=self.queue,
                widest=self.critic_dim,
                all_pairs=pairing == "cib-vqa",
            )
        self._choose_path()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("visual_weight", "text_weight") or (name == "beta" and not isinstance(value, Tensor)):
            value = _checks.number(name, value, allow_zero=True)
        elif name == "score_cap" and value is not None:
            _checks.score_cap(value)
            value = float(value)
        if name not in DEFAULTS.keys() - {"beta", "min_std"} or "_fused_upper" not in vars(self):
            return super().__setattr__(name, value)
        critic = _torch.children(self).get("critic")
        if needs_other_weights(name, getattr(self, name), value, critic is not None):
            raise AttributeError(f"{name}={value!r} needs other weights than this loss has: build a new CIBLoss")
        idle = {"queue": 0, "critic_embed": True, "critic_dim": None}  # the critic stays, even if it is no longer used
        check_together({key: getattr(self, key) for key in DEFAULTS} | {name: value} | idle, DEFAULTS, CHOICES)
        super().__setattr__(name, value)
        if critic is not None and name in ("lower", "gather", "score_cap"):
            setattr(critic, name, value)
        self._choose_path()

    def _choose_path(self) -> None:
        """Which of token_terms' results are the ones that the options ask for."""
        self._fused_upper = (self.upper, self.scope, self.density) == ("club", "sample", "unit")
        self._fused_skl = (self.pairing, self.density) == ("pooled", "unit") and self.visual_dim == self.text_dim

    def extra_repr(self) -> str:
        shown = [name for name, default in DEFAULTS.items() if name == "beta" or getattr(self, name) != default]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown if not name.endswith("input_dim"))

    def forward(
        self,
        t_v: Tensor,
        t_l: Tensor,
        mask_v: Tensor | None = None,
        mask_l: Tensor | None = None,
        *,
        x_v: Tensor | None = None,
        x_l: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> CIBOutput:
        """Compute the regulariser for one batch.

        If one sequence holds both sides, as in a decoder VLM, pass the same tensor twice with two masks. It is then
        read only once, and gets a single gradient.

        Unequal widths, and any `upper`, `scope`, `pairing` or `density` but the default, take a slower path. It unpacks
        packed samples into a padded batch, which needs host synchronisation, and runs `normalize` as a separate pass.
        `normalize` is also separate for widths above 8,192 (2,048 for float64 tokens).

        Args:
            t_v: The visual tokens, `[B, K, visual_dim]`.
            t_l: The text tokens, `[B, L, text_dim]`.
            mask_v: `[B, K]`, boolean or integer, nonzero for a real visual token and 0 for padding. Padding may hold
                any value, including NaN.
            mask_l: `[B, L]`, likewise for the text tokens.
            x_v: Under `density="learned"`, the input that produced each visual token, `[B, K, visual_input_dim]`.
            x_l: Likewise for the text tokens, `[B, L, text_input_dim]`.
            cu_seqlens: The boundaries of packed samples, `[samples + 1]`, int32 or int64, starting at 0. With the
                batch's rows laid end to end, sample i has the positions from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`
                on both sides, so K must equal L. Positions after the last boundary are padding. A repeated boundary
                adds an empty sample, which is ignored. On the CPU, boundaries that do not start at 0, that decrease or
                that pass the end raise an error. On a GPU, where that check would need host synchronisation, they make
                the terms NaN instead.
        """
        _checks.rows("t_v", t_v, "BK", self.visual_dim, "visual_dim")
        _checks.rows("t_l", t_l, "BL", self.text_dim, "text_dim")
        if self.density == "unit" and (x_v is not None or x_l is not None):
            raise ValueError("x_v and x_l are only read under density='learned'")
        if (t_v.shape[1] == 1 or t_l.shape[1] == 1) and self.scope == "sample" and self.terms != "alignment":
            _warn_of_one_token("upper_v" if t_v.shape[1] == 1 else "upper_l")
        if self.detach_text:
            t_l, x_l = t_l.detach(), None if x_l is None else x_l.detach()
        if not (self._fused_upper and (self._fused_skl or self.terms == "compression")):
            with no_autocast(t_v):
                return self._compose(t_v, t_l, mask_v, mask_l, x_v, x_l, cu_seqlens)

        text = None if t_l is t_v else t_l
        if cu_seqlens is not None and t_v.shape[0] != 1:
            _check_sides(t_v, t_l, mask_v, mask_l, packed=True)
            t_v, text, mask_v, mask_l = end_to_end(t_v, text, mask_v, mask_l)
        tokens, masks = (t_v, text), (mask_v, mask_l, cu_seqlens)
        if self.terms == "full" and (parameters := self._fusable_parameters(t_v, t_l)):
            critic = _torch.children(self)["critic"]
            options = bool(self.normalize), critic.lower, critic.score_cap, float(self.beta)
            out = CIBOutput(*ops.default_loss(*tokens, *parameters, *masks, *options))
            return out if self.visual_weight == self.text_weight == 1 else self._total(*out[1:])

        upper_v, upper_l, skl, mean_v, mean_l, paired = ops.token_terms(*tokens, *masks, bool(self.normalize))
        if self.terms == "compression":
            return self._total(upper_v, upper_l, None, None)
        means, is_usual = (mean_v, mean_l, paired), self.fitter is not None and self.terms == "full"
        is_usual = is_usual and self.visual_weight == self.text_weight == 1
        with no_autocast(t_v):
            if is_usual and (both := self.fitter.run_into_loss(means, self.beta, upper_v, upper_l, skl)):
                return CIBOutput(both[1], upper_v, upper_l, both[0], skl)
            lower_vl = None if self.terms == "no_lower" else self._run("critic", *means)
        if self.terms == "alignment":
            return self._total(None, None, lower_vl, skl)
        return self._total(upper_v, upper_l, lower_vl, skl)

    def _run(self, network: str, *inputs: Tensor | None) -> Any:
        return getattr(self, network)(*inputs) if self.fitter is None else self.fitter.run(network, *inputs)

    def _fusable_parameters(self, t_v: Tensor, t_l: Tensor) -> list[Tensor | None] | None:
        """The critic's, if the whole loss can be one op. The compiler gets the parts, so that beta may vary."""
        if self.fitter is not None or torch.compiler.is_compiling() or type(self.beta) not in (float, int):
            return None
        critic, dtype = _torch.children(self)["critic"], _checks.result_dtype(t_v, t_l)
        too_wide = self.normalize and self.visual_dim > ops.widest_normalised(t_v.dtype, t_l.dtype)
        if too_wide or type(critic) is not Critic or self.queue or critic.widest or not ops.is_native(t_v):
            return None
        return critic.fusable_parameters(dtype, t_v.device)

    def _total(
        self,
        upper_v: Tensor | None,
        upper_l: Tensor | None,
        lower_vl: Tensor | None,
        skl: Tensor | None,
        fit: Tensor | None = None,
    ) -> CIBOutput:
        """A term that is None reads 0."""
        like: Any = upper_v if skl is None else skl
        upper_v, upper_l, lower_vl, skl = (
            torch.zeros_like(like) if term is None else term for term in (upper_v, upper_l, lower_vl, skl)
        )
        visual = upper_v if self.visual_weight == 1 else self.visual_weight * upper_v
        upper = visual.add(upper_l, alpha=self.text_weight)
        total = 1.5 * upper if self.terms == "compression" else upper - lower_vl + skl
        return CIBOutput((total if fit is None else total + fit) * self.beta, upper_v, upper_l, lower_vl, skl)

    def _compose(
        self,
        t_v: Tensor,
        t_l: Tensor,
        mask_v: Tensor | None,
        mask_l: Tensor | None,
        x_v: Tensor | None,
        x_l: Tensor | None,
        cu_seqlens: Tensor | None,
    ) -> CIBOutput:
        """The loss under options that need more of the tokens than their moments, term by term."""
        mask_v, mask_l = _check_sides(t_v, t_l, mask_v, mask_l, packed=cu_seqlens is not None)
        if self.density == "learned":
            self._check_inputs(t_v, t_l, x_v, x_l)
        if cu_seqlens is not None:
            (t_v, t_l, x_v, x_l), (mask_v, mask_l) = unpack(cu_seqlens, [t_v, t_l, x_v, x_l], [mask_v, mask_l])
        if self.normalize:
            t_v, text_tokens = ops.normalised(t_v, None if t_l is t_v else t_l, mask_v, mask_l, None)
            t_l = t_v if text_tokens is None else text_tokens
        visual, text, fit = _Side(t_v, mask_v), _Side(t_l, mask_l), None
        if self.density == "learned":
            mu_v, logvar_v, fit_v = self._run("density_v", x_v, t_v, mask_v)
            mu_l, logvar_l, fit_l = self._run("density_l", x_l, t_l, mask_l)
            visual, text, fit = _Side(t_v, mask_v, mu_v, logvar_v), _Side(t_l, mask_l, mu_l, logvar_l), fit_v + fit_l

        upper_v = upper_l = lower_vl = skl = None
        if self.pairing != "pooled":
            lower_vl, skl = self._matched_terms(visual, text)
        elif self.terms != "compression":
            if self.terms != "no_lower":
                fused = ops.token_terms(t_v, None if t_l is t_v else t_l, mask_v, mask_l)
                fused_v, fused_l, fused_skl, mean_v, mean_l, paired = fused
                if self._fused_upper and self.terms != "alignment":
                    upper_v, upper_l = fused_v, fused_l
                if self._fused_skl:
                    skl = fused_skl
                lower_vl = self._run("critic", mean_v, mean_l, paired)
            if skl is None:
                skl = self._pooled_skl(visual, text)
        if upper_v is None and self.terms != "alignment":
            upper_v, upper_l = self._upper_bound(visual), self._upper_bound(text)
        return self._total(upper_v, upper_l, lower_vl, skl, fit)

    def _check_inputs(self, t_v: Tensor, t_l: Tensor, x_v: Tensor | None, x_l: Tensor | None) -> None:
        if x_v is None or x_l is None:
            raise ValueError("density='learned' needs x_v= and x_l=, the input behind each token")
        _checks.rows("x_v", x_v, "BK", self.visual_input_dim, "visual_input_dim")
        _checks.rows("x_l", x_l, "BL", self.text_input_dim, "text_input_dim")
        _checks.same_rows("x_v", x_v, "t_v", t_v)
        _checks.same_rows("x_l", x_l, "t_l", t_l)

    def _upper_bound(self, side: _Side) -> Tensor:
        t, mask, mu, logvar = side
        if self.scope == "batch":
            t = t.flatten(0, 1)
            mask, mu, logvar = (None if part is None else part.flatten(0, 1) for part in (mask, mu, logvar))
        return (ops.club if self.upper == "club" else ops.l1out)(t, mu, logvar, mask)

    def _pooled_skl(self, visual: _Side, text: _Side) -> Tensor:
        # Centred on the tokens under a learned density too: its means would give the tokens no gradient.
        width = min(self.visual_dim, self.text_dim)
        p, q = fold(visual.t, visual.logvar, width), fold(text.t, text.logvar, width)
        return ops.gaussian_skl_pairs(*p, *q, visual.mask, text.mask)

    def _matched_terms(self, visual: _Side, text: _Side) -> tuple[Tensor | None, Tensor]:
        rows_v, rows_l, real = match(visual.t, text.t, visual.mask, text.mask)
        mu_v, std_v = split_gaussian(rows_v, self.min_std)
        mu_l, std_l = split_gaussian(rows_l, self.min_std)
        skl = ops.gaussian_skl(mu_v, 2 * std_v.log(), mu_l, 2 * std_l.log(), real)
        skl = skl / real.sum().clamp(min=1) if self.pairing == "cib-vqa" else skl
        if self.terms == "no_lower":
            return None, skl
        draw_v = torch.addcmul(mu_v, std_v, torch.randn_like(std_v))
        draw_l = torch.addcmul(mu_l, std_l, torch.randn_like(std_l))
        return self._run("critic", draw_v, draw_l, real), skl


# The options that are also attributes, with their defaults, and the values that some of them are limited to.
_OPTIONS = [each for each in inspect.signature(CIBLoss).parameters.values() if each.name != "critic"]
DEFAULTS: dict[str, Any] = {each.name: each.default for each in _OPTIONS}
CHOICES: dict[str, tuple] = {
    each.name: get_args(each.annotation) or (False, True)
    for each in _OPTIONS
    if each.annotation is bool or get_origin(each.annotation) is Literal
} | {"lower": tuple(BOUNDS)}
