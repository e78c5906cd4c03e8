"""Building a backbone and its tokenizer: from a checkpoint, from a text encoder, or from nothing."""

import inspect
import pickle
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoTokenizer, BertConfig, BertModel, BertTokenizer, PreTrainedConfig

from cibext.vqa._config import Settings
from cibext.vqa._families import Classifier
from cibext.vqa._features.pretrained import check_present, load_quietly, quiet_loading
from cibext.vqa._messages import located, some, warn
from cibext.vqa._training.kinds import pretrained_config
from cibext.vqa._training.runs import RunFolder, is_run, run_around

_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_BERT_FIELDS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_act"),
    *("max_position_embeddings", "type_vocab_size", "layer_norm_eps", "pad_token_id"),
)
_DERIVED = ("id2label", "label2id", "model_type", "architectures", "dtype", "torch_dtype", "transformers_version")


def earlier_run(model: str | None) -> RunFolder | None:
    """The run that `model` names, if it is one. It must be finished."""
    return run_around(Path(model)) if model is not None and is_run(Path(model)) else None


def saved_tokenizer(run: RunFolder) -> Any:
    # The tokenizer's own files name its class; config.json may be of a type that transformers does not know.
    return AutoTokenizer.from_pretrained(run.path, config=PreTrainedConfig())


def load_tokenizer(name: str | None, model: str | None, family: Classifier, texts: Iterable[str]) -> Any:
    """`name`'s tokenizer, or the model's, or with no model ("words") one made of the words in `texts`."""
    if name == "words" or (name is None and model is None):
        splitter = BertTokenizer().backend_tokenizer
        words = {
            word
            for text in set(texts)
            for word, _ in splitter.pre_tokenizer.pre_tokenize_str(splitter.normalizer.normalize_str(text))
        }
        return BertTokenizer(vocab={word: i for i, word in enumerate([*_SPECIAL_TOKENS, *sorted(words)])})
    source = name or (model if model and not Path(model).is_file() else family.tokenizer)
    run = earlier_run(source)
    tokenizer = saved_tokenizer(run) if run else AutoTokenizer.from_pretrained(source)
    if len(tokenizer) > len(tokenizer.all_special_tokens):
        return tokenizer
    # Given a folder without a vocabulary, transformers returns a tokenizer that knows no word.
    if name is not None:
        raise ValueError(f"tokenizer {name} has no vocabulary")
    return AutoTokenizer.from_pretrained(family.tokenizer)


def make_config(
    family: Classifier,
    base: Mapping[str, Any],
    overrides: Mapping[str, Any],
    tokenizer: Any,
    answers: int,
    dim: int | None,
) -> dict[str, Any]:
    """The whole config: the checkpoint's, then the user's changes, then the sizes that the data decides."""
    if base.get("model_type") == "bert":
        defaults = BertConfig(**base)
        base = family.from_bert({field: getattr(defaults, field) for field in _BERT_FIELDS})
    config = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, **base, **overrides}
    config = {key: value for key, value in config.items() if key not in _DERIVED and not key.startswith("_")}
    if len(tokenizer) > config["vocab_size"]:
        raise ValueError(f"the tokenizer has {len(tokenizer):,} tokens and the model {config['vocab_size']:,}")
    config[family.answers_field] = answers
    if family.feature_field is not None:
        if base.get(family.feature_field, dim) != dim:
            message = f"the model takes {base[family.feature_field]} features a region, not {dim}"
            warn(f"{message}: its projection of them starts from random weights")
        config[family.feature_field] = dim
    config = family.complete(config, tokenizer)
    # Defaults are written out, so that a run keeps its shape if a later release changes one, and knows other values.
    if (config_class := getattr(family.load_class(), "config_class", None)) is None:  # not a transformers model
        parameters = inspect.signature(family.load_class()).parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty} | config
    defaults = config_class().to_dict()
    if unknown := set(overrides) - {"num_labels", *defaults, *base, *_DERIVED}:
        raise ValueError(f"config: {family.name} has no setting {some(sorted(unknown), 20)}")
    with located("config", StrictDataclassError):
        config_class(**config)
    return {key: value for key, value in defaults.items() if key not in _DERIVED and key[0] != "_"} | config


@quiet_loading()
def initial_model(family: Classifier, config: Mapping[str, Any], settings: Settings) -> nn.Module:
    """The model that training starts from."""
    model_type = pretrained_config(source := settings.model).get("model_type")
    if model_type not in (None, "bert") and hasattr(family.load_class(), "from_pretrained"):
        return _pretrained(family, config, str(source), settings)
    model: Any = family.build(dict(config))
    if model_type == "bert":
        bert = load_quietly(BertModel, str(source), settings)[0]
        _copy_text_encoder(bert, model.get_submodule(family.text_encoder))
    elif source is not None:
        state = read_weights(Path(source) if Path(source).is_file() else Path(source) / "model.safetensors")
        if hasattr(model, "load_original"):
            model.load_original(state)
        else:
            load_weights(model, state, source)
    return model


def _pretrained(family: Classifier, config: Mapping[str, Any], source: str, settings: Settings) -> nn.Module:
    """A new head is to be expected. So are new weights where the data or the user's config changes their shape."""
    cls = family.load_class()
    options = {"ignore_mismatched_sizes": True, "dtype": torch.float32, "output_loading_info": True}
    model, report = cls.from_pretrained(source, config=cls.config_class(**config), **options)
    base = f"{model.base_model_prefix}."
    check_present(source, (key for key in report["missing_keys"] if key.startswith(base)), settings)
    if reshaped := sorted(key for key, *_ in report["mismatched_keys"] if key.startswith(base)):
        warn(f"{source} has weights of another shape for {some(reshaped, 3)}: they are trained from random ones")
    return family.with_head(model)


def _copy_text_encoder(bert: nn.Module, target: nn.Module) -> None:
    """Copies the embeddings and as many of the first layers as `target` has."""
    own = target.state_dict()
    state = {key: value for key, value in bert.state_dict().items() if key in own}
    if unfit := [key for key, value in state.items() if value.shape != own[key].shape]:
        raise ValueError(f"the config changes the shape of the text encoder's {some(unfit, 2)}")
    for table in ("token_type_embeddings", "position_embeddings"):  # as VisualBERT starts its visual tables
        if f"embeddings.visual_{table}.weight" in own:
            state[f"embeddings.visual_{table}.weight"] = state[f"embeddings.{table}.weight"]
    target.load_state_dict(state, strict=False)


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise ValueError(f"{path} is damaged, or holds more than weights: {str(error).splitlines()[:1]}") from None


def load_weights(model: nn.Module, state: Mapping[str, Tensor], source: object) -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{source} does not fit the model: {' '.join(str(error).split())[:400]}") from None


def load_word_vectors(table: Tensor, tokenizer: Any, path: Path) -> int:
    """Copies GloVe-style lines (a word, then its numbers) into a word table. Returns how many words it found."""
    table, vocabulary, found = table.detach(), tokenizer.get_vocab(), 0
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            word, _, rest = line.partition(" ")
            if word in vocabulary and re.match(r"[-\d]", rest):  # some GloVe entries are several words
                try:
                    table[vocabulary[word]] = torch.tensor(list(map(float, rest.split()))).view(table.shape[1])
                except (ValueError, RuntimeError):
                    raise ValueError(f"{path}, line {number}: expected a word and {table.shape[1]} numbers") from None
                found += 1
    if not found:
        raise ValueError(f"{path} has a vector for none of the questions' words")
    return found
