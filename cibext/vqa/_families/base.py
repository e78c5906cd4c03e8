"""What the commands need to know of a model family: how to build, feed and prompt it."""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from cibext._adapters import Adapter, watching

Inputs = dict[str, Tensor]
Config = dict[str, Any]


class Padded(NamedTuple):
    """A batch in no family's layout."""

    ids: Tensor  # [B, L]
    text_mask: Tensor  # [B, L]
    features: Tensor  # [B, K, dim]; for a model that reads pixels, [B, 3, H, W]
    boxes: Tensor  # [B, K, 4], fractions of the image; for pixels, empty
    visual_mask: Tensor  # [B, K]; for pixels, [B, H, W]

    def with_whole_image(self) -> "Padded":
        """Puts first a region that has the mean feature and the whole image as its box."""
        mean = self.features.sum(1, keepdim=True) / self.visual_mask.sum(1)[:, None, None]  # padding is zero
        whole = self.boxes.new_tensor([0, 0, 1, 1]).expand(len(mean), 1, 4)
        features, boxes = torch.cat([mean, self.features], 1), torch.cat([whole, self.boxes], 1)
        return self._replace(features=features, boxes=boxes, visual_mask=pad(self.visual_mask, (1, 0), value=1))

    def without(self, region: int) -> "Padded":
        """Makes one region padding. An image's only region is blanked instead, as models need one."""
        features, mask = self.features.clone(), self.visual_mask.clone()
        features[:, region] = mask[:, region] = 0
        return self._replace(features=features, visual_mask=mask.where(mask.any(1, keepdim=True), self.visual_mask))


class Family:
    name: str  # what users and a run's folder call it
    module = "transformers"
    model_class: str

    def load_class(self) -> Any:
        return getattr(importlib.import_module(self.module), self.model_class)


class Classifier(Family):
    """How the commands build a family's answer classifier, and feed it."""

    model_type: str  # in config.json
    feature_field: str | None  # the config's width of a region feature; None for a model that reads pixels
    answers_field = "num_labels"
    tokenizer = "google-bert/bert-base-uncased"  # for checkpoints that come without one
    special_tokens = True
    fixed_length = False  # whether questions are padded to the limit, not to the batch's longest
    whole_image_first = False  # whether `inputs` puts a region before the image's own
    text_encoder: str | None = None  # the module that can start from BERT's weights
    word_table: str | None = None  # the parameter that can start from word vectors

    def inputs(self, x: Padded) -> Inputs:
        """The model's arguments."""
        raise NotImplementedError

    def from_bert(self, config: Config) -> Config:
        """BERT's settings under this family's names."""
        return config

    def complete(self, config: Config, tokenizer: Any) -> Config:
        """The config with whatever else this family needs. Raises ValueError for one that it cannot train."""
        return config

    def build(self, config: Config) -> nn.Module:
        """A randomly initialised model."""
        cls = self.load_class()
        return self.with_head(cls(cls.config_class(**config)))

    def with_head(self, model: nn.Module) -> nn.Module:
        """Where the class's own answer head is not the paper's, puts that one in its place."""
        return model

    def attention(self, model: nn.Module, adapter: Adapter, batch: Inputs) -> Tensor:
        """A weight for each region: softmax(Z·Xᵀ/√d) over the embedded regions X (the CIB paper's section 3.5).

        No layer or loss compares Z with X, so this need not find the regions that the answer uses.
        """
        with watching(model, adapter.taps["embedding"]) as hooks:
            joint = adapter.run(model, batch).joint
            regions, _, mask, _ = adapter.tokens(hooks.read(need_grad=False), batch)
        if regions.shape[2] != joint.shape[1]:
            raise ValueError(f"the joint feature has width {joint.shape[1]} and the regions {regions.shape[2]}")
        scores = (regions @ joint[..., None])[..., 0] / math.sqrt(joint.shape[1])
        if mask is not None:
            scores = scores.masked_fill(mask == 0, -math.inf)
        return scores[:, int(self.whole_image_first) :].softmax(1)


Rescore = Callable[[Sequence[int]], list[Any]]  # gives `generate` its `logits_processor` for some rows of a batch


class Generator(Family):
    """How the commands prompt a family's generative model, and read its answers."""

    prompt = "{question}"

    def takes(self, config: Config) -> bool:
        raise NotImplementedError

    def takes_processor(self, processor: Any) -> bool:
        return True

    def language_parts(self, model: Any) -> list[str]:
        """The modules that read text, without the head."""
        raise NotImplementedError

    def fit_images(self, processor: Any, config: Any, size: int | None) -> None:
        """Sets the processor for images of at most `size` pixels a side, where it would otherwise enlarge them."""

    def batch(
        self, processor: Any, config: Any, images: Sequence[Any], prompts: Sequence[str], answers: Sequence[str] | None
    ) -> Inputs:
        """The model's arguments: for training, with labels on the answers alone, or else for `answer`."""
        raise NotImplementedError

    def answer_ids(self, processor: Any, answer: str) -> list[int]:
        """The tokens that the model generates for an answer, the one that ends it included."""
        raise NotImplementedError

    def answer(self, model: Any, processor: Any, batch: Inputs, most_tokens: int, rescore: Rescore) -> list[str]:
        """The best-scored token at each step. A row's answer must not depend on the batch's other rows."""
        raise NotImplementedError
