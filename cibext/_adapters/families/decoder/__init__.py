"""Decoder VLMs, which splice image tokens into a language model's input. They are found by structure, not by name."""

from .._family import Family
from ._adapter import DecoderAdapter, is_generative_vlm

FAMILY = Family((), DecoderAdapter, claims=is_generative_vlm)
