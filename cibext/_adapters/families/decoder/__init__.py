"""Decoder VLMs, which splice image tokens into a language model's input. They are found by structure, not by name."""

from ._adapter import DecoderAdapter, chosen_options, is_generative_vlm
