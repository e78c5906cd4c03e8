"""A trained classifier's answers, and the features behind them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cibext.backbones import adapter_for
from cibext.dvqa import DVQA
from cibext.vqa._config import Grid, Loading, Weights
from cibext.vqa._data.records import Question, blinded, check_texts
from cibext.vqa._families import CLASSIFIERS, Inputs, Padded
from cibext.vqa._features.pretrained import load_quietly
from cibext.vqa._features.regions import Origin
from cibext.vqa._messages import SettingError
from cibext.vqa._training import kinds, priors, sharing, targets
from cibext.vqa._training.classifier import models
from cibext.vqa._training.classifier.batches import Batcher
from cibext.vqa._training.images import Images
from cibext.vqa._training.runs import RunFolder, is_run, run_around


def classify(model: nn.Module, batcher: Batcher, answers: Sequence[str], loading: Loading, prior: Any = None) -> list:
    """`prior` gives what is taken from the scores of some samples."""
    adapter = adapter_for(model)

    def choose(batch: Inputs, samples: list[int]) -> Tensor:
        scores = adapter.run(model, batch).scores
        return (scores if prior is None else scores - prior(samples).to(scores.device)).argmax(1)

    return [answers[i] for i in sharing.each(range(len(batcher.text_rows)), batcher, choose, loading)]


def _load(source: Path, weights: Weights) -> tuple[dict[str, Any], nn.Module, Any]:
    """What a run's description says of the model, the model and its tokenizer."""
    if (folder := run_around(source)) is None:
        return _load_pretrained(str(source), weights)
    run, path = folder.description(), source / "model.safetensors"
    if run["backbone"] not in CLASSIFIERS:
        raise ValueError(f"{source} holds a generative model, and this needs an answer classifier")
    if not (folder.path / "tokenizer_config.json").exists():
        raise ValueError(f"{folder.path} has no tokenizer yet: repeat its `cibext train` command")
    model, state = CLASSIFIERS[run["backbone"]].build(run["config"]), models.read_weights(path)
    if not is_run(source):  # a checkpoint has D-VQA's weights too, and may have CIB's
        own = {key.removeprefix("model."): value for key, value in state.items() if key.startswith("model.")}
        state = {key: value for key, value in own.items() if not key.startswith("cib.")}
    models.load_weights(model, state, path)
    return run, model, models.saved_tokenizer(folder)


def _load_pretrained(source: str, weights: Weights) -> tuple[dict[str, Any], nn.Module, Any]:
    """A transformers classifier whose config names its answers."""
    config = kinds.pretrained_config(source)
    answers = [answer for _, answer in sorted((int(i), answer) for i, answer in config.get("id2label", {}).items())]
    if not answers or answers[0] == "LABEL_0":
        raise ValueError(f"{source} is no training run or generative model, and its config lists no answers (id2label)")
    family = kinds.choose_family(None, config)
    model, _ = load_quietly(family.load_class(), source, weights)
    config = model.config.to_dict()
    settings = {"max_tokens": min(config["max_position_embeddings"], 64), "from_images": False}
    run = {"backbone": family.name, "answers": answers, "config": config, "settings": settings}
    return run, model, models.load_tokenizer(None, source, family, ())


class Predictor:
    """Runs a trained classifier over `questions`, in order. It may keep images and their features in `scratch`."""

    def __init__(self, folder: Path, questions: Sequence[Question], loading: Loading, scratch: Path) -> None:
        check_texts(questions)
        self._run, self._questions = run_around(folder) or RunFolder(folder), questions
        run, model, tokenizer = _load(folder, loading)
        self._model = model.eval().to(sharing.processes().device)
        self._adapter, self._loading = adapter_for(self._model), loading
        self._family, self._answers, self._settings = CLASSIFIERS[run["backbone"]], run["answers"], run["settings"]
        shown = blinded(questions) if self._settings.get("blind") else questions
        self.images, shown = self._open_images(run, shown, scratch)
        limit = loading.max_tokens if "max_tokens" in loading.given else self._settings["max_tokens"]
        self._batcher = Batcher(self.images, tokenizer, self._family, run["config"], limit, shown)

    def _open_images(self, run: dict[str, Any], questions: Sequence[Question], scratch: Path) -> Any:
        """Images as the run was trained on them, and the questions under their names."""
        loading, trained = self._loading, Origin(**run["origin"]) if run.get("origin") else None
        if regions := self._family.feature_field is not None:
            if trained is None and self._settings["from_images"]:
                trained = Origin(self._settings["grid"], self._settings["network"])
            if not loading.features:
                if trained is None or trained.network is None:
                    raise SettingError(f"{self._run.path} was trained on stored features", "give {features}")
                loading = replace(loading, network=trained.network, grid=trained.grid).changed(**loading.chosen(Grid))
        images = Images(questions, loading, scratch, regions=regions, legacy=self._run.legacy())
        if images.origin and trained and not images.origin.fits(trained):
            raise ValueError(f"{self._run.path} was trained on features of {trained}, and these are of {images.origin}")
        return images.ready(loading.shared or scratch), images.questions

    def answers(self, correction: float | None = None, training: Sequence[Question] = ()) -> list[str]:
        """After `correction` times log p(answer | question type) is taken from each score. The prior is that of
        `training`, or else the run's own."""
        if not correction:
            return classify(self._model, self._batcher, self._answers, self._loading)
        if training:
            rows = targets.sparse_targets(training, self._answers, targets.listed_spelling(self._answers, training))
            counted = priors.count(training, rows, self._answers)
        else:
            counted = priors.recorded(self._run.path)
        prior = priors.log_prior(counted, self._questions, self._answers)
        return classify(self._model, self._batcher, self._answers, self._loading, lambda s: correction * prior(s))

    def joint_features(self) -> Tensor:
        """Z, the input of the answer head: [questions, d]."""
        return torch.tensor(self._each(lambda batch: self._adapter.run(self._model, batch).joint))

    def attention(self) -> list[list[float]]:
        """softmax(Z·Xᵀ/√d) over each image's embedded regions X (the CIB paper's section 3.5); UpDn's own attention."""
        return self._each(lambda batch: self._family.attention(self._model, self._adapter, batch))

    def dependence(self) -> list[list[float]]:
        """For each region k, the probability that moves when it is left out: ½ Σ_a |p(a) − p(a | no k)|."""

        def probabilities(x: Padded) -> Tensor:  # in float32, a confident answer's would round to 1
            return self._adapter.run(self._model, self._family.inputs(x)).scores.cpu().double().softmax(1)

        def moved(fields: Inputs) -> Tensor:
            whole = probabilities(x := Padded(**fields))
            parts = [(probabilities(x.without(k)) - whole).abs().sum(1) / 2 for k in range(x.features.shape[1])]
            return torch.stack(parts, 1)

        return self._each(moved, self._batcher.padded)

    def detection_weights(self) -> dict[str, list[float]]:
        """b_q under "question" and b_v under "vision", for the branches that the run had."""
        if not self._run.branches.exists():
            raise ValueError(f"{self._run.path} was trained without D-VQA's bias branches")
        switches = {name: on for name, on in self._settings["dvqa"].items() if name.endswith("_branch")}
        dvqa = DVQA(self._model, tau=0, **switches)
        assert dvqa.branches is not None
        models.load_weights(dvqa.branches, models.read_weights(self._run.branches), self._run.branches)
        names = [name for name in ("question", "vision") if getattr(dvqa.branches, name) is not None]
        rows = self._each(lambda batch: torch.stack([w for w in dvqa.detection_weights(**batch) if w is not None], 1))
        return {name: [row[i] for row in rows] for i, name in enumerate(names)}

    def _each(self, compute: Callable[[Inputs], Tensor], collate: Callable | None = None) -> list:
        samples = range(len(self._questions))
        return sharing.each(samples, collate or self._batcher, lambda batch, _: compute(batch), self._loading)
