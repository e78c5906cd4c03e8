"""A finished run's answers, and the features behind them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

from cibext.backbones import adapter_for
from cibext.backbones.families import CLASSIFIERS, Inputs
from cibext.dvqa import DVQA
from cibext.vqa._data.records import Question
from cibext.vqa._features.regions import Origin
from cibext.vqa._files import scratch_folder
from cibext.vqa._messages import SettingError
from cibext.vqa._training import models
from cibext.vqa._training.batches import Batcher, check_texts
from cibext.vqa._training.images import Images
from cibext.vqa._training.runs import RunFolder
from cibext.vqa._training.settings import Loading


class Predictor:
    """Runs a trained model over `questions`, in order. Under torchrun each process takes a share."""

    def __init__(self, folder: Path, questions: Sequence[Question], loading: Loading) -> None:
        check_texts(questions)
        self._run = RunFolder(folder)
        run = self._run.finished_description()
        self._state = PartialState(cpu=not torch.accelerator.is_available())
        self.is_main = self._state.is_main_process
        self._family, self._answers, self._settings = CLASSIFIERS[run["backbone"]], run["answers"], run["settings"]
        self._loading, self._count = loading, len(questions)
        self._model = self._family.build(run["config"]).eval()
        models.load_weights(self._model, models.read_weights(self._run.weights), self._run.weights)
        self._model.to(self._state.device)
        self._adapter = adapter_for(self._model)

        with ExitStack() as stack:
            self.images = self._open_images(run, questions, stack.enter_context(scratch_folder()))
            options = {"family": self._family, "config": run["config"], "max_tokens": self._settings["max_tokens"]}
            self._batcher = Batcher(questions, self.images, models.saved_tokenizer(self._run), **options)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def _open_images(self, run: dict[str, Any], questions: Sequence[Question], scratch: Path) -> Any:
        """Images as the run was trained on them."""
        loading, trained = self._loading, Origin(**run["origin"]) if run.get("origin") else None
        if self._family.feature_field is not None:
            if trained is None and self._settings["from_images"]:
                trained = Origin(self._settings["grid"], self._settings["network"])
            if not loading.features:
                if trained is None or trained.network is None:
                    raise SettingError(f"{self._run.path} was trained on stored features", "give {features}")
                loading = replace(loading, network=loading.network or trained.network, grid=trained.grid)
        images = Images(questions, self._family, loading, scratch, first_release=run["version"] == 1)
        if trained and images.origin and not images.origin.fits(trained):
            raise ValueError(f"{self._run.path} was trained on features of {trained}, and these are of {images.origin}")
        return images.ready(scratch / "features")

    def answers(self) -> list[str]:
        best = self._each(lambda batch: self._adapter.run(self._model, batch).scores.argmax(1))
        return [self._answers[index] for index in best]

    def joint_features(self) -> Tensor:
        """Z, the input of the answer head: [questions, d]."""
        return torch.tensor(self._each(lambda batch: self._adapter.run(self._model, batch).joint))

    def attention(self) -> list[list[float]]:
        """softmax(Z·Xᵀ/√d) over each image's embedded regions X (the CIB paper's section 3.5); UpDn's own attention."""
        return self._each(lambda batch: self._family.attention(self._model, self._adapter, batch))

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

    @torch.no_grad()
    def _each(self, compute: Callable[[Inputs], Tensor]) -> list:
        rank, processes = self._state.process_index, self._state.num_processes
        share = range(self._count * rank // processes, self._count * (rank + 1) // processes)
        loader: DataLoader = DataLoader(
            share,  # type: ignore[arg-type]
            self._loading.batch_size,
            collate_fn=self._batcher,
            num_workers=self._loading.workers,
        )
        rows = []
        for batch in tqdm(loader, unit="batch", disable=not self.is_main, leave=False):
            rows += compute({key: value.to(self._state.device) for key, value in batch.items()}).tolist()
        return gather_object(rows)
