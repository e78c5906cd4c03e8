"""How the commands build, feed and prompt each model family."""

from cibext.vqa._families.base import Classifier, Generator, Inputs, Padded, Rescore
from cibext.vqa._families.blip import BlipGenerator
from cibext.vqa._families.classifiers import CLASSIFIERS
from cibext.vqa._families.decoder import DecoderGenerator

__all__ = ["CLASSIFIERS", "GENERATORS", "Classifier", "Generator", "Inputs", "Padded", "Rescore"]

GENERATORS: list[Generator] = [BlipGenerator(), DecoderGenerator()]
