"""The feature perspective: two bias branches, their mix, and the debiased branch (Eq. 4 to 7)."""

from collections.abc import Hashable, Iterable
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _checks
from .._formats import version_state
from .._layers import NormedLinear
from ._losses import answer_loss, contrastive_loss


class BranchOutput(NamedTuple):
    """What `BiasBranches` computes. The fields of a branch that is switched off are None."""

    question_logits: Tensor | None  # [B, A]
    question_hidden: Tensor | None  # h_q, [B, d]
    question_weight: Tensor | None  # b_q, [B]
    vision_logits: Tensor | None
    vision_hidden: Tensor | None
    vision_weight: Tensor | None
    mixing: Tensor  # [B, branches], the question's share first
    bias: Tensor  # f_bias, [B, d]
    debiased: Tensor  # f_c, [B, d]
    debiased_logits: Tensor  # [B, A]
    losses: dict[str, Tensor]  # "question", "vision", "debiased" and "contrastive"; empty without targets


class _Branch(nn.Module):
    """Answers from one modality alone, and says how much of what it found is bias."""

    def __init__(self, input_dim: int, width: int, num_answers: int) -> None:
        super().__init__()
        self.first = NormedLinear(input_dim, width)
        self.second = NormedLinear(width, width)
        self.head = NormedLinear(width, num_answers)
        self.detector = NormedLinear(width, 1)

    def forward(self, feature: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.second(self.first(feature).relu()).relu()
        return self.head(hidden), hidden, self.detector(hidden).sigmoid()[:, 0]


class BiasBranches(nn.Module):
    """D-VQA's two bias branches, which answer from the question alone and the image alone, and its debiased branch.

    With f the model's joint image-question feature, and m standing for q (the question) or v (the image):

    ```text
    h_m    = two ReLU layers on detach(feature_m)
    b_m    = sigmoid(linear(h_m))                     the detection weight
    f_bias = Σ_m softmax_m(score(b_m·h_m))·b_m·h_m    the bias feature
    f_c    = one ReLU layer on detach(f) − f_bias     the debiased feature
    ```

    `h_q`, `h_v` and `f_c` each have an answer head with a binary cross-entropy loss, which trains only this module. The
    one loss that reaches the base model is `contrastive_loss`, through f.

    The weight-normalised layers use Kaiming normal initialisation. The authors' code asks for it too, but under weight
    normalisation its call has no effect, so its initial weights are 2.45 times smaller than these.

    Args:
        question_dim: The width of the question feature, or None to switch the question branch off.
        vision_dim: The width of the image feature, or None to switch the vision branch off.
        joint_dim: The width of f.
        num_answers: The number of answers to classify.
        temperature: The temperature of the contrastive loss.
        detach_joint: If True, the contrastive loss does not reach the base model either, as in the authors' code for
            LXMERT.

    Examples:
        >>> branches = BiasBranches(question_dim=8, vision_dim=6, joint_dim=8, num_answers=5)
        >>> out = branches(torch.randn(3, 8), torch.randn(3, 6), torch.randn(3, 8), torch.rand(3, 5))
        >>> list(out.losses)
        ['question', 'vision', 'debiased', 'contrastive']
    """

    def __init__(
        self,
        *,
        question_dim: int | None,
        vision_dim: int | None,
        joint_dim: int,
        num_answers: int,
        temperature: float = 1.0,
        detach_joint: bool = False,
    ) -> None:
        super().__init__()
        _checks.sizes(question_dim=question_dim, vision_dim=vision_dim, joint_dim=joint_dim, num_answers=num_answers)
        _checks.number("temperature", temperature)
        if question_dim is None and vision_dim is None:
            raise ValueError("question_dim and vision_dim are both None, which leaves no bias branch")
        self.temperature, self.detach_joint = temperature, detach_joint
        self._widths = {"joint": joint_dim, "question": question_dim, "vision": vision_dim}
        self.question = _Branch(question_dim, joint_dim, num_answers) if question_dim else None
        self.vision = _Branch(vision_dim, joint_dim, num_answers) if vision_dim else None
        self.mixer = NormedLinear(joint_dim, 1) if question_dim and vision_dim else None
        self.debiaser = NormedLinear(joint_dim, joint_dim)
        self.head = NormedLinear(joint_dim, num_answers)
        version_state(self)

    def forward(
        self, question: Tensor | None, vision: Tensor | None, joint: Tensor, targets: Tensor | None = None
    ) -> BranchOutput:
        """Run the branches on one batch of features.

        The output has `question_logits`, `question_hidden` (`h_q`) and `question_weight` (`b_q`), and the same three
        for `vision`. It also has `mixing` (the softmax over the branches), `bias` (`f_bias`), `debiased` (`f_c`),
        `debiased_logits` and `losses`, a dict of each loss by name.

        Each feature is `[B, its width]`, and that of a branch that is off may be None. `targets` are soft targets,
        `[B, num_answers]`. Without them, `losses` is empty.
        """
        self._check(joint=joint, question=question, vision=vision)
        like = self.head.weight_v  # the features may be in half precision, or on another device
        joint = joint.to(like.device)
        off = (None, None, None)
        q = off if self.question is None or question is None else self.question(question.detach().to(like))
        v = off if self.vision is None or vision is None else self.vision(vision.detach().to(like))

        found = torch.stack([hidden * weight[:, None] for _, hidden, weight in (q, v) if weight is not None], dim=1)
        mixing = found.new_ones(len(joint), 1) if self.mixer is None else self.mixer(found)[..., 0].softmax(dim=1)
        bias = (mixing[..., None] * found).sum(dim=1)
        debiased = self.debiaser(joint.detach().to(like) - bias).relu()
        logits = self.head(debiased)

        losses = {}
        if targets is not None:
            heads = {"question": q[0], "vision": v[0], "debiased": logits}
            losses = {name: answer_loss(scores, targets) for name, scores in heads.items() if scores is not None}
            anchor = joint.detach() if self.detach_joint else joint
            losses["contrastive"] = contrastive_loss(anchor, debiased, bias, self.temperature)
        return BranchOutput(q[0], q[1], q[2], v[0], v[1], v[2], mixing, bias, debiased, logits, losses)

    def _check(self, **features: Tensor | None) -> None:
        rows = None
        for name, feature in features.items():
            width = self._widths[name]
            if width is None:
                continue
            shape = None if feature is None else list(feature.shape)
            rows = shape[0] if rows is None and shape else rows
            if shape != [rows, width]:
                raise ValueError(f"{name} must be [B, {name}_dim] = [{rows}, {width}], got {shape}")


def mean_by_group(weights: Tensor, groups: Iterable[Hashable] | Tensor) -> dict[Hashable, float]:
    """Average `weights`, `[N]`, within each group, and return the groups in order of first appearance.

    `groups` has one entry per weight, such as a question type or an image id. With the question detection weights and
    question types, this gives Table 2 of the D-VQA supplement. With the vision detection weights and image ids, it
    gives Figure 3.

    Examples:
        >>> mean_by_group(torch.tensor([0.25, 0.5, 0.75]), ["is this", "how many", "is this"])
        {'is this': 0.5, 'how many': 0.5}
    """
    # Tensors hash by identity, so two equal ids would land in different groups.
    keys = [group.item() if isinstance(group, Tensor) else group for group in groups]
    if weights.shape != (len(keys),):
        raise ValueError(f"weights must be [{len(keys)}], one per entry of groups, got {list(weights.shape)}")
    members: dict[Hashable, list[float]] = {}
    for key, weight in zip(keys, weights.tolist(), strict=True):
        members.setdefault(key, []).append(weight)
    return {key: fmean(values) for key, values in members.items()}
