"""ViLT: one sequence of words, then patches of the picture."""

from typing import Any

from torch import Tensor, nn

from .._adapter import Adapter, Batch, Seen, Tokens
from .._probes import Site
from ._family import TEXT_KEYS, Classifier, Family, Inputs, Padded, prefix, text_length

_NO_REGIONS = "ViLT has no regions to draw: it samples its patches at random"


class ViltAdapter(Adapter):
    image_keys = ("pixel_values", "pixel_mask", "image_embeds")
    question_keys = TEXT_KEYS

    def __init__(self, model: Any) -> None:
        base = prefix(model, "vilt")
        self.visual_dim = self.text_dim = self.joint_dim = model.config.hidden_size
        mask = Site(f"{base}embeddings", 1)  # patches are drawn at random, so no input describes the visual rows
        self.taps = {
            "embedding": {"sequence": Site(f"{base}embeddings"), "mask": mask},
            "final": {"sequence": Site(f"{base}layernorm"), "mask": mask},
        }
        if base:
            self.head = {"joint": Site("classifier", input=True), "scores": Site("classifier")}
            self.num_answers = model.config.num_labels

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        sequence, mask, length = seen["sequence"], seen["mask"], text_length(batch)
        return Tokens(sequence[:, length:], sequence[:, :length], mask[:, length:], mask[:, :length])


class ViltClassifier(Classifier):
    name = "vilt"
    model_class, model_type = "ViltForQuestionAnswering", "vilt"
    feature_field = None

    def inputs(self, x: Padded) -> Inputs:
        return {
            "input_ids": x.ids,
            "attention_mask": x.text_mask,
            "pixel_values": x.features,
            "pixel_mask": x.visual_mask,
        }

    def attention(self, model: nn.Module, adapter: Adapter, batch: Inputs) -> Tensor:
        raise ValueError(_NO_REGIONS)

    def dependence(self, model: nn.Module, adapter: Adapter, x: Padded) -> Tensor:
        raise ValueError(_NO_REGIONS)


FAMILY = Family(("ViltForQuestionAnswering", "ViltModel"), ViltAdapter, ViltClassifier())
