"""Adapters for the UNITER, ViLBERT and VL-BERT of `cibext.backbones.models`, and the masks they share with them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._adapter import Adapter, Batch, Seen, Tokens
from ._probes import Site


def uniter_masks(batch: Batch) -> tuple[Tensor, Tensor]:
    """The visual [B, K] and text [B, L] masks, given as such or as the original's packed mask and gather index."""
    ids, regions = batch["input_ids"], batch["img_feat"]
    packed, index = batch.get("attn_masks"), batch.get("gather_index")
    if packed is None and index is None:
        visual, text = batch.get("visual_mask"), batch.get("text_mask")
        visual = ids.new_ones(regions.shape[:2]) if visual is None else visual
        return visual != 0, (torch.ones_like(ids) if text is None else text) != 0
    if packed is None or index is None:
        raise ValueError("attn_masks and gather_index go together. Pass both, or text_mask and visual_mask instead.")
    length = ids.shape[1]
    # Added rather than assigned: the padding's indices repeat those of real rows.
    real = index.new_zeros(len(ids), length + regions.shape[1]).scatter_add(1, index, (packed != 0).long()) != 0
    return real[:, length:], real[:, :length]


def vlbert_masks(batch: Batch) -> tuple[Tensor, Tensor]:
    """The visual [B, K] mask, and the text [B, L + 4] mask over CLS, the question, SEP, MASK and SEP."""
    question = batch["question"]
    length = (question != 0).sum(1, keepdim=True) + 4
    return batch["boxes"][..., 0] > -1.5, torch.arange(question.shape[1] + 4, device=question.device) < length


class UniterAdapter(Adapter):
    image_keys = ("img_feat", "img_pos_feat", "visual_mask")
    question_keys = ("input_ids", "position_ids", "text_mask")

    def __init__(self, model: Any) -> None:
        self.visual_dim = self.text_dim = self.joint_dim = model.config.hidden_size
        self.num_answers = model.config.num_labels
        self.taps = {
            "embedding": {"visual": Site("uniter.img_embeddings"), "text": Site("uniter.embeddings")},
            "final": {"visual": Site("uniter", 1), "text": Site("uniter", 0)},
        }
        self.head = {"joint": Site("vqa_output", input=True), "scores": Site("vqa_output")}

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        return Tokens(seen["visual"], seen["text"], *uniter_masks(batch))

    def recombine(self, batch: Batch, *, image: Tensor | None = None, question: Tensor | None = None) -> dict[str, Any]:
        # The packed mask and its index describe one pairing, so they give way to a mask per side.
        unpacked = {key: value for key, value in batch.items() if key not in ("attn_masks", "gather_index")}
        unpacked["visual_mask"], unpacked["text_mask"] = uniter_masks(batch)
        return super().recombine(unpacked, image=image, question=question)


class VilbertAdapter(Adapter):
    image_keys = ("input_imgs", "image_loc", "image_attention_mask")
    question_keys = ("input_txt", "token_type_ids", "attention_mask", "task_ids")

    def __init__(self, model: Any) -> None:
        config = model.config
        self.visual_dim, self.text_dim, self.joint_dim = config.v_hidden_size, config.hidden_size, config.bi_hidden_size
        self.num_answers = config.num_labels
        self._task_token = config.task_specific_tokens
        visual, text = Site("bert.v_embeddings"), Site("bert.embeddings")
        visual_layers, text_layers = config.v_biattention_id[0], config.t_biattention_id[0]
        self.taps = {
            "embedding": {"visual": visual, "text": text},
            "unimodal": {
                "visual": Site(f"bert.encoder.v_layer.{visual_layers - 1}") if visual_layers else visual,
                "text": Site(f"bert.encoder.layer.{text_layers - 1}") if text_layers else text,
            },
            "final": {"visual": Site("bert.encoder", 1), "text": Site("bert.encoder", 0)},
        }
        self.head = {"joint": Site("vil_prediction", input=True), "scores": Site("vil_prediction")}

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        mask = batch.get("attention_mask")
        if mask is not None and self._task_token:
            mask = pad(mask, (1, 0), value=1)
        return Tokens(seen["visual"], seen["text"], batch.get("image_attention_mask"), mask)


class VLBertAdapter(Adapter):
    image_keys = ("boxes", "im_info")
    question_keys = ("question",)

    def __init__(self, model: Any) -> None:
        self.visual_dim = self.text_dim = self.joint_dim = model.config.hidden_size
        self.num_answers = model.config.num_labels
        self.taps = {
            "embedding": {"sequence": Site("vlbert.embedding_dropout")},
            "final": {"sequence": Site("vlbert")},
        }
        self.head = {"joint": Site("final_mlp", input=True), "scores": Site("final_mlp")}

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        mask_v, mask_l = vlbert_masks(batch)
        sequence, length = seen["sequence"], mask_l.shape[1]  # text, regions, END
        return Tokens(sequence[:, length:-1], sequence[:, :length], mask_v, mask_l)

    def _separate_sites(self) -> Mapping[str, Site]:
        # At the embedding tap every word holds the whole-image feature, and every region the question's length.
        return {"visual": Site("image_feature_extractor"), "text": Site("vlbert.word_embeddings")}

    def _separate_tokens(self, seen: Seen, batch: Batch) -> Tokens:
        return Tokens(seen["visual"], seen["text"], *vlbert_masks(batch))
