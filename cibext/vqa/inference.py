"""A finished run's answers, and the features behind them."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoTokenizer, PreTrainedConfig

from cibext.backbones import adapter_for
from cibext.backbones.families import CLASSIFIERS, Inputs
from cibext.dvqa import DVQA
from cibext.vqa import models
from cibext.vqa.batches import Batcher
from cibext.vqa.images import open_images
from cibext.vqa.records import Question
from cibext.vqa.runs import RunFolder


class Predictor:
    """Runs a trained model over `questions`, in order. Under torchrun each process takes a share."""

    def __init__(self, folder: Path, questions: Sequence[Question], args: Namespace) -> None:
        self._run = RunFolder(folder)
        run = self._run.description()
        if not self._run.weights.exists():
            raise ValueError(f"{folder} has not finished training: repeat its `cibext train` command to resume")
        self._state = PartialState(cpu=not torch.accelerator.is_available())
        self.is_main = self._state.is_main_process
        self._backbone, self._answers, self._settings = run["backbone"], run["answers"], run["settings"]
        self._args, self._count = args, len(questions)
        self._model = CLASSIFIERS[self._backbone].build(run["config"]).eval()
        models.load_weights(self._model, models.read_weights(self._run.weights), self._run.weights)
        self._model.to(self._state.device)
        self._adapter = adapter_for(self._model)

        self._scratch = tempfile.TemporaryDirectory()
        extractor = (self._settings["network"], self._settings["grid"]) if self._settings["from_images"] else None
        self.images = open_images(args, questions, self._backbone, extractor, cache=Path(self._scratch.name))
        # The tokenizer's own files name its class; config.json may be of a type that transformers does not know.
        tokenizer = AutoTokenizer.from_pretrained(folder, config=PreTrainedConfig())
        options = {"backbone": self._backbone, "config": run["config"], "max_tokens": self._settings["max_tokens"]}
        self._batcher = Batcher(questions, self.images, tokenizer, **options)

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *error: object) -> None:
        self._scratch.cleanup()

    def answers(self) -> list[str]:
        best = self._each(lambda batch: self._adapter.run(self._model, batch).scores.argmax(1))
        return [self._answers[index] for index in best]

    def joint_features(self) -> Tensor:
        """Z, the input of the answer head: [questions, d]."""
        return torch.tensor(self._each(lambda batch: self._adapter.run(self._model, batch).joint))

    def attention(self) -> list[list[float]]:
        """softmax(Z·Xᵀ/√d) over each image's embedded regions X (the CIB paper's section 3.5); UpDn's own attention."""
        return self._each(lambda batch: CLASSIFIERS[self._backbone].attention(self._model, self._adapter, batch))

    def detection_weights(self) -> dict[str, list[float]]:
        """b_q under "question" and b_v under "vision", for the branches that the run had."""
        if not self._run.branches.exists():
            raise ValueError(f"{self._run.path} was trained without D-VQA's bias branches")
        dvqa = DVQA(self._model, **self._settings["dvqa"])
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
            self._args.batch_size,
            collate_fn=self._batcher,
            num_workers=self._args.workers,
        )
        rows = []
        for batch in tqdm(loader, unit="batch", disable=not self.is_main, leave=False):
            rows += compute({key: value.to(self._state.device) for key, value in batch.items()}).tolist()
        return gather_object(rows)
