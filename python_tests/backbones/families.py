"""A tiny model and a padded batch for every family."""

import torch
import transformers as hf

import cibext
from cibext.backbones import models

WIDTH, ANSWERS, VOCAB, IMAGE_TOKEN = 16, 5, 40, 39
TEXT_LENGTHS, REGION_COUNTS = [6, 3, 5, 4], [3, 5, 4, 2]
QUESTION_LENGTHS = [4, 2, 3, 3]  # of the decoders' prompts, which also hold four image tokens
SIZES = {"hidden_size": WIDTH, "num_attention_heads": 2, "intermediate_size": 24}
BERT = {**SIZES, "vocab_size": VOCAB, "max_position_embeddings": 32, "initializer_range": 0.2}
BERT |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
LANGUAGE = {**SIZES, "vocab_size": VOCAB, "num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
LANGUAGE |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = {**SIZES, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4, "initializer_range": 0.2}


def mask(lengths):
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()


def ids():
    return torch.randint(5, 30, (4, 6)) * mask(TEXT_LENGTHS)


def text():
    return {"input_ids": ids(), "attention_mask": mask(TEXT_LENGTHS)}


def soft():
    return torch.rand(4, ANSWERS).softmax(1)


def lxmert():
    config = hf.LxmertConfig(**BERT, l_layers=2, r_layers=1, x_layers=1, visual_feat_dim=7, num_qa_labels=ANSWERS)
    image = {"visual_feats": torch.randn(4, 5, 7), "visual_pos": torch.rand(4, 5, 4)}
    rest = {"visual_attention_mask": mask(REGION_COUNTS), "labels": torch.tensor([0, 3, 1, 4])}
    return hf.LxmertForQuestionAnswering(config), text() | image | rest


def visualbert():
    config = hf.VisualBertConfig(**BERT, num_hidden_layers=2, visual_embedding_dim=7, num_labels=ANSWERS)
    image = {"visual_embeds": torch.randn(4, 5, 7), "visual_attention_mask": mask(REGION_COUNTS)}
    return hf.VisualBertForQuestionAnswering(config), text() | image | {"labels": soft()}


def vilt():
    config = hf.ViltConfig(**BERT, num_hidden_layers=2, image_size=8, patch_size=4, num_labels=ANSWERS)
    pixel_mask = torch.ones(4, 8, 8, dtype=torch.long)
    pixel_mask[1, 4:] = 0
    image = {"pixel_values": torch.randn(4, 3, 8, 8), "pixel_mask": pixel_mask}
    return hf.ViltForQuestionAnswering(config), text() | image | {"labels": soft()}


def blip():
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "sep_token_id": 2}
    config = hf.BlipConfig(text_config={**BERT, **tokens, "num_hidden_layers": 1}, vision_config=VISION)
    rest = {"pixel_values": torch.randn(4, 3, 8, 8), "labels": torch.randint(5, 30, (4, 3))}
    return hf.BlipForQuestionAnswering(config), text() | rest


def uniter():
    config = models.UniterConfig(**BERT, num_hidden_layers=2, img_dim=7, num_labels=ANSWERS)
    packed = mask([n + k for n, k in zip(TEXT_LENGTHS, REGION_COUNTS, strict=True)])
    index = torch.arange(packed.shape[1]).repeat(4, 1)
    for row, n, k in zip(index, TEXT_LENGTHS, REGION_COUNTS, strict=True):
        row[n : n + k] = 6 + torch.arange(k)
    batch = {"input_ids": ids(), "img_feat": torch.randn(4, 5, 7), "img_pos_feat": torch.rand(4, 5, 7)}
    batch |= {"attn_masks": packed, "gather_index": index, "labels": soft()}
    return models.UniterForQuestionAnswering(config), batch


def vilbert(**changes):
    visual = {"v_feature_size": 7, "v_hidden_size": 12, "v_num_attention_heads": 2, "v_intermediate_size": 20}
    visual |= {"v_num_hidden_layers": 1, "v_hidden_dropout_prob": 0.0, "v_attention_probs_dropout_prob": 0.0}
    joined = {"bi_hidden_size": 8, "bi_num_attention_heads": 2, "v_biattention_id": [0], "t_biattention_id": [1]}
    config = models.VilbertConfig(**BERT | visual | joined | changes, num_hidden_layers=2, num_labels=ANSWERS)
    batch = {"input_txt": ids(), "input_imgs": torch.randn(4, 5, 7), "image_loc": torch.rand(4, 5, 5)}
    batch |= {"attention_mask": mask(TEXT_LENGTHS), "image_attention_mask": mask(REGION_COUNTS), "labels": soft()}
    return models.VilbertForQuestionAnswering(config), batch


def vlbert(gain=1.0):
    tokens = {"cls_token_id": 2, "sep_token_id": 3, "mask_token_id": 4}
    gains = {"visual_scale_text_init": gain, "visual_scale_object_init": gain}
    config = models.VLBertConfig(**BERT, **tokens, **gains, num_hidden_layers=2, feature_size=7, num_labels=ANSWERS)
    boxes = torch.rand(4, 5, 11).masked_fill(mask(REGION_COUNTS)[..., None] == 0, -2)
    batch = {"boxes": boxes, "im_info": torch.full((4, 2), 2.0), "question": ids(), "labels": soft()}
    return models.VLBertForQuestionAnswering(config), batch


def conversation(image_tokens=(4, 4, 4, 4)):
    """Rows of: a start token, the image, the rest of the question, a two-token answer, padding."""
    rows = [
        torch.cat([torch.tensor([1] + [IMAGE_TOKEN] * k), torch.randint(5, 30, (n + 1,))])
        for k, n in zip(image_tokens, QUESTION_LENGTHS, strict=True)
    ]
    input_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = torch.full_like(input_ids, -100)
    for label, row in zip(labels, rows, strict=True):
        label[len(row) - 2 : len(row)] = row[-2:]
    return {"input_ids": input_ids, "attention_mask": (input_ids != 0).long(), "labels": labels}


def llava():
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**LANGUAGE),
        image_token_index=IMAGE_TOKEN,
        vision_feature_layer=-1,
    )
    return hf.LlavaForConditionalGeneration(config), conversation() | {"pixel_values": torch.randn(4, 3, 8, 8)}


def idefics3(family="Idefics3"):
    options = {"image_token_id": IMAGE_TOKEN, "scale_factor": 1, "pad_token_id": 0}
    config = getattr(hf, f"{family}Config")(vision_config=VISION, text_config=hf.LlamaConfig(**LANGUAGE), **options)
    pixels = torch.randn(4, 2, 3, 8, 8)
    pixels[1:, 1] = 0  # the first sample has two tiles, the others one
    model = getattr(hf, f"{family}ForConditionalGeneration")(config)
    return model, conversation((8, 4, 4, 4)) | {"pixel_values": pixels}


def smolvlm():
    return idefics3("SmolVLM")


def paligemma():
    config = hf.PaliGemmaConfig(
        vision_config=hf.SiglipVisionConfig(**VISION, vision_use_head=False),
        text_config=hf.GemmaConfig(**LANGUAGE, head_dim=8),
        image_token_index=IMAGE_TOKEN,
        projection_dim=WIDTH,
        hidden_size=WIDTH,
    )
    batch = conversation() | {"pixel_values": torch.randn(4, 3, 8, 8)}
    return hf.PaliGemmaForConditionalGeneration(config), batch | {"token_type_ids": (batch["labels"] != -100).long()}


def qwen(family="Qwen2_5_VL"):
    vision = {"depth": 1, "num_heads": 2, "patch_size": 2, "hidden_size": WIDTH, "initializer_range": 0.2}
    if family == "Qwen2VL":
        vision |= {"embed_dim": WIDTH}
    elif family == "Qwen3VL":
        vision |= {"intermediate_size": 24, "out_hidden_size": WIDTH, "deepstack_visual_indexes": [0]}
        vision |= {"num_position_embeddings": 16, "initializer_range": 0.1}
    else:
        vision |= {"intermediate_size": 24, "out_hidden_size": WIDTH, "window_size": 4, "fullatt_block_indexes": [0]}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = getattr(hf, f"{family}Config")(
        vision_config=vision,
        text_config={**LANGUAGE, "rope_parameters": rope} | ({"head_dim": 8} if family == "Qwen3VL" else {}),
        image_token_id=IMAGE_TOKEN,
        video_token_id=38,
        vision_start_token_id=1,
    )
    batch = conversation() | {"pixel_values": torch.randn(64, 24), "image_grid_thw": torch.tensor([[1, 4, 4]] * 4)}
    batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE_TOKEN).int()
    return getattr(hf, f"{family}ForConditionalGeneration")(config), batch


def qwen2():
    return qwen("Qwen2VL")


def qwen3():
    return qwen("Qwen3VL")


def decoder(family, image=None, image_tokens=4, **config):
    """Any other decoder VLM, from what its config needs beside the placeholder's id."""
    config = getattr(hf, f"{family}Config")(**config)
    config.image_token_id = IMAGE_TOKEN
    batch = conversation([image_tokens] * 4) | (image or {"pixel_values": torch.randn(4, 3, 8, 8)})
    return getattr(hf, f"{family}ForConditionalGeneration")(config), batch


def gemma3():
    text_config = LANGUAGE | {"head_dim": 8}
    model, batch = decoder("Gemma3", text_config=text_config, vision_config=VISION, mm_tokens_per_image=4)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)  # it starts at 0
    return model, batch | {"token_type_ids": (batch["input_ids"] == IMAGE_TOKEN).long()}


def gemma4():
    text_config = LANGUAGE | {"head_dim": 8, "global_head_dim": 8, "vocab_size_per_layer_input": VOCAB}
    vision = SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2}
    vision |= {"pooling_kernel_size": 2, "position_embedding_size": 4}
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).repeat(4, 1, 1)
    image = {"pixel_values": torch.rand(4, 16, 12), "image_position_ids": places}
    model, batch = decoder("Gemma4", image, text_config=text_config, vision_config=vision)
    return model, batch | {"mm_token_type_ids": (batch["input_ids"] == IMAGE_TOKEN).int()}


def internvl():
    vision = VISION | {"image_size": [16, 16], "patch_size": [4, 4]}
    image = {"pixel_values": torch.randn(4, 3, 16, 16)}
    return decoder("InternVL", image, text_config=hf.Qwen2Config(**LANGUAGE), vision_config=vision)


def llava_next():
    image = {"pixel_values": torch.randn(4, 2, 3, 8, 8), "image_sizes": torch.full((4, 2), 8)}
    towers = {"text_config": hf.LlamaConfig(**LANGUAGE), "vision_config": hf.CLIPVisionConfig(**VISION)}
    return decoder("LlavaNext", image, 10, **towers, image_grid_pinpoints=[[8, 8]], vision_feature_layer=-1)


def blip2(language=None):
    """Its `get_decoder()` is a whole causal LM."""
    language = language or hf.OPTConfig(**LANGUAGE, ffn_dim=24, word_embed_proj_dim=WIDTH, dropout=0.0)
    options = {"vision_config": VISION, "qformer_config": BERT | {"num_hidden_layers": 1}, "num_query_tokens": 4}
    model, batch = decoder("Blip2", text_config=language.to_dict(), initializer_range=0.2, **options)
    torch.nn.init.normal_(model.query_tokens)  # they start at 0
    return model, batch


def llama4():
    text_config = LANGUAGE | {"head_dim": 8, "intermediate_size_mlp": 24, "num_local_experts": 2}
    vision = VISION | {"image_size": 16, "intermediate_size": 4 * WIDTH, "vision_output_dim": WIDTH}
    vision |= {"projector_input_dim": WIDTH, "projector_output_dim": WIDTH}
    image = {"pixel_values": torch.randn(4, 3, 16, 16)}
    return decoder("Llama4", image, text_config=text_config, vision_config=vision)


CLASSIFIERS = ["lxmert", "visualbert", "vilt", "uniter", "vilbert", "vlbert"]
DECODERS = ["llava", "idefics3", "smolvlm", "paligemma", "qwen", "qwen2"]
MORE_DECODERS = ["qwen3", "gemma3", "gemma4", "internvl", "llava_next", "blip2", "llama4"]
FAMILIES = [*CLASSIFIERS, "blip", *DECODERS]


def attach(model, **options):
    """With a critic that stays as it is, so that one pass can be compared with the next."""
    return cibext.attach(model, **{"estimator_lr": 0, "queue": 0} | options)


def build(family, **options):
    """The same model, in training mode, and the same batch on every call."""
    torch.manual_seed(0)
    model, batch = globals()[family](**options)
    return model.train(), batch


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same(actual, expected, *, rtol=1e-4):
    """Dicts of tensors agree, relative to the largest entry of all (some gradients are zero but for rounding)."""
    assert actual.keys() == expected.keys()
    scale = max(value.abs().max().item() for value in expected.values())
    assert scale > 0
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=scale * rtol / 10)


def received(handle, model, batch):
    """The positional and keyword arguments that the loss gets in one forward pass."""
    calls = []
    hook = handle.cib.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    torch.manual_seed(1)  # ViLT draws its patches
    model(**batch)
    hook.remove()
    (call,) = calls
    return call
