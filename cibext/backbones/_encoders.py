"""Adapters for the encoder families of transformers: LXMERT, VisualBERT, ViLT and BLIP-VQA."""

from typing import Any

from torch import Tensor

from ._adapter import Adapter, Batch, Seen, Tokens
from ._probes import Site

TEXT_KEYS = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids")


def _prefix(model: Any, name: str) -> str:
    """The path to the encoder, which is the model itself where users put their own head on it."""
    return f"{name}." if hasattr(model, name) else ""


class LxmertAdapter(Adapter):
    visual_mask_key = "visual_attention_mask"
    text_mask_key = "attention_mask"
    image_keys = ("visual_feats", "visual_pos", "visual_attention_mask")
    question_keys = TEXT_KEYS

    def __init__(self, model: Any) -> None:
        config, base = model.config, _prefix(model, "lxmert")
        self.visual_dim = self.text_dim = self.joint_dim = config.hidden_size
        visual, text = Site(f"{base}encoder.visn_fc"), Site(f"{base}embeddings")
        self.taps = {"embedding": {"visual": visual, "text": text}}
        if config.r_layers or config.l_layers:
            self.taps["unimodal"] = {
                "visual": Site(f"{base}encoder.r_layers.{config.r_layers - 1}") if config.r_layers else visual,
                "text": Site(f"{base}encoder.layer.{config.l_layers - 1}") if config.l_layers else text,
            }
        if config.x_layers:
            last = f"{base}encoder.x_layers.{config.x_layers - 1}"
            self.taps["final"] = {"visual": Site(last, 1), "text": Site(last, 0)}
        if hasattr(model, "answer_head"):
            self.head = {"joint": Site("answer_head", input=True), "scores": Site("answer_head")}
            self.num_answers = model.num_qa_labels


class VisualBertAdapter(Adapter):
    image_keys = ("visual_embeds", "visual_attention_mask", "visual_token_type_ids")
    question_keys = TEXT_KEYS

    def __init__(self, model: Any) -> None:
        config, base = model.config, _prefix(model, "visual_bert")
        self.visual_dim = self.text_dim = self.joint_dim = config.hidden_size
        self.taps = {
            "embedding": {"sequence": Site(f"{base}embeddings")},
            "final": {"sequence": Site(f"{base}additional_layer" if config.bypass_transformer else f"{base}encoder")},
        }
        if base:
            # The pooler is unused, and the returned logits are log-probabilities whenever labels are passed.
            self.head = {"joint": Site("cls", input=True), "scores": Site("cls")}
            self.num_answers = config.num_labels

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        sequence, length = seen["sequence"], _text_length(batch)
        masks = batch.get("visual_attention_mask"), batch.get("attention_mask")
        return Tokens(sequence[:, length:], sequence[:, :length], *masks)

    def recombine(self, batch: Batch, *, image: Tensor | None = None, question: Tensor | None = None) -> dict[str, Any]:
        if batch.get("image_text_alignment") is not None:
            raise ValueError("image_text_alignment ties each image to its own question, so the two cannot be swapped.")
        return super().recombine(batch, image=image, question=question)


class ViltAdapter(Adapter):
    image_keys = ("pixel_values", "pixel_mask", "image_embeds")
    question_keys = TEXT_KEYS

    def __init__(self, model: Any) -> None:
        base = _prefix(model, "vilt")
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
        sequence, mask, length = seen["sequence"], seen["mask"], _text_length(batch)
        return Tokens(sequence[:, length:], sequence[:, :length], mask[:, length:], mask[:, :length])


class BlipAdapter(Adapter):
    """BLIP has no unimodal tap: the first layer of its question encoder already attends to the image."""

    generative = True
    text_mask_key = "attention_mask"
    image_keys = ("pixel_values",)
    question_keys = ("input_ids", "attention_mask")
    label_keys = ("labels", "decoder_input_ids", "decoder_attention_mask")

    def __init__(self, model: Any) -> None:
        self.visual_dim = model.config.vision_config.hidden_size
        self.text_dim = self.joint_dim = model.config.text_config.hidden_size
        self.taps = {
            "embedding": {"visual": Site("vision_model.embeddings"), "text": Site("text_encoder.embeddings")},
            "final": {"visual": Site("vision_model"), "text": Site("text_encoder")},
        }
        self.head = {"joint": Site("text_encoder"), "scores": Site("text_decoder.cls")}

    def _joint(self, seen: Seen, batch: Batch) -> Tensor:
        return seen["joint"][:, 0]


def _text_length(batch: Batch) -> int:
    ids = batch.get("input_ids")
    return (batch["inputs_embeds"] if ids is None else ids).shape[1]
