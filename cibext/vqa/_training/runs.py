"""The folder of one training run.

`run.json` is written before the first step. It has `format`, `version`, `cibext`, `backbone`, `config`, `answers`,
`settings`, `data` (a digest of the tokens, targets and image names), `inputs` (digests of the other inputs' content)
and `origin` (of the features). `settings` has only those options of CIB that were given. With its first log, a run
with CIB gains `cib`: the tap, the critic's rate and `CIBLoss`'s attributes, as it is trained with them.

`checkpoint-N/` is Trainer's, and counts only once it holds the file `whole`. `log.json` lists the logged terms.
`model.safetensors`, the backbone alone, is written last and marks the run as finished; beside it are `config.json`, the
tokenizer, `priors.json` and, after D-VQA, `branches.safetensors`. A generative model's run has no `config` or
`answers`, may lack `priors.json`, and ends as a transformers folder, or as a PEFT folder whose
`adapter_model.safetensors` is written last. Until a run ends, `best.safetensors` holds the trained weights with the
best validation, and `encoded-pictures/` the vision tower's outputs.

Version 1 lacks `origin` and `priors.json`, and gains `inputs` when it is resumed. Up to version 2, checkpoints have
CIB's critic in the model and its optimiser, not in `cib_state.pt`. `Legacy` has the rules that older runs keep.
"""

import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from cibext.vqa._config import Settings
from cibext.vqa._data.records import Question, image_name
from cibext.vqa._files import LOCK, PARTIAL, claimed, saving, temporary, whole, write_json
from cibext.vqa._formats import Format
from cibext.vqa._identity import digest
from cibext.vqa._legacy import TODAY, Legacy
from cibext.vqa._messages import SettingError, some

FORMAT = Format("run", 5, "run.json")
_KEYS = {"backbone", "config", "answers", "settings", "data"}
CACHE = "grid-features-"
_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")
_CACHE = re.compile(rf"{CACHE}[0-9a-f]{{12}}")
OWN_NAMES = re.compile(
    r"chat_template\.jinja|encoded-pictures|(vocab|merges)\.txt|.*\.safetensors|run\.json\.partial.*"
    r"|(run|log|priors|(adapter_|generation_|\w*processor_)?config|tokenizer\w*|special_tokens_map|added_tokens|vocab)"
    rf"\.json|{_CHECKPOINT.pattern}|{_CACHE.pattern}(\.partial.*)?|{re.escape(LOCK)}"
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.weights, self.branches = path / "model.safetensors", path / "branches.safetensors"
        self.best, self.encodings = path / "best.safetensors", path / "encoded-pictures"

    def finished(self) -> bool:
        return self.weights.exists() or (self.path / "adapter_model.safetensors").exists()

    def started(self) -> bool:
        return (self.path / "run.json").exists()

    def legacy(self) -> Legacy:
        return Legacy.of("run", self.description()["version"]) if is_run(self.path) else TODAY

    def description(self) -> dict[str, Any]:
        if not self.started():
            raise ValueError(f"{self.path} is not the folder of a training run: it has no run.json")
        run = FORMAT.read(self.path)
        if absent := _KEYS - set(run):
            raise ValueError(f"{self.path / 'run.json'} is damaged: it lacks {', '.join(sorted(absent))}")
        return run

    def held(self) -> AbstractContextManager[None]:
        if self.started():
            self.description()  # nothing is cleared from the folder of another program, or of a newer cibext
        return claimed(self.path, FORMAT.file, rf"{_CACHE.pattern}(\.partial.*)?")

    def check_same(self, description: Mapping[str, Any]) -> None:
        """Refuses to mix two experiments. `description` may hold some of a run's keys only."""
        if not self.started():
            return
        old, new = self.description(), json.loads(json.dumps(description))
        before = json.loads(json.dumps(Settings().recorded())) | old["settings"]
        before = self.legacy().recorded(before, generative=not old["answers"])
        if "inputs" in old:  # whose content counts, not their names
            before = {name: value for name, value in before.items() if name not in ("model", "network")}
        changes = [
            f"{name} was {before[name]}, now {new['settings'][name]}" for name in _differing(before, new, "settings")
        ]
        changes += [f"the {name} differ" for name in _differing(old.get("inputs", {}), new, "inputs")]
        changes += [f"{name} differs" for name in _differing(old["config"], new, "config")]
        changes += ["the backbone differs"] * (new.get("backbone", old["backbone"]) != old["backbone"])
        changes += ["the data differs"] * any(new.get(key, old[key]) != old[key] for key in ("answers", "data"))
        if changes:
            raise self._another_run(some(changes, 8))

    def _another_run(self, changes: str) -> SettingError:
        return SettingError(
            f"{self.path} holds another run ({changes})", "repeat its command, or choose another {output}"
        )

    def claim(self, description: Mapping[str, Any]) -> None:
        """Starts a run, or checks that the one here is the same and removes what a kill left of it."""
        self.check_same(description)
        if not self.started():
            write_json(self.path / FORMAT.file, {**FORMAT.head(), **description})
        elif not self.finished():
            self.add_once("inputs", description["inputs"])
        if self.finished():
            self.tidy()
        self.keep_only(self.last_checkpoint())

    def add_once(self, key: str, value: Any) -> None:
        if key not in (description := self.description()):
            write_json(self.path / FORMAT.file, description | {key: value})

    def keep_only_cache(self, name: str) -> None:
        """Other grid features are of an attempt that took no step, or show that a run of version 1 had other images."""
        for other in (path for path in self.path.iterdir() if _CACHE.fullmatch(path.name) and path.name != name):
            if not self.started():
                _remove(other)
            elif not (self.path / name).exists():
                raise self._another_run("the images differ")

    def last_checkpoint(self) -> Path | None:
        whole_ones = (folder for folder in self._checkpoints() if (folder / "whole").exists())
        return max(whole_ones, key=lambda folder: int(folder.name.rpartition("-")[2]), default=None)

    def keep_only(self, checkpoint: Path | None) -> None:
        for folder in self._checkpoints():
            if folder != checkpoint:
                _remove(folder)

    def tidy(self) -> None:
        """Removes what only an unfinished run needs."""
        self.keep_only(None)
        self.best.unlink(missing_ok=True)
        if self.encodings.exists():
            _remove(self.encodings)

    @contextmanager
    def adding(self) -> Iterator[Path]:
        """Yields a folder to save a model in. Its files then join the run's, the weights last."""
        with temporary(self.path / f"model{PARTIAL}", self.path) as folder:
            yield folder
            for file in sorted(folder.iterdir(), key=lambda file: file.suffix == ".safetensors"):
                if file.name != "README.md":  # PEFT's empty form of a model card
                    file.replace(self.path / file.name)

    def _checkpoints(self) -> Iterator[Path]:
        """Trainer's own, whole or begun: it writes the weights first. Not a user's checkpoint-best or notes."""
        for folder in self.path.glob("checkpoint-*"):
            if _CHECKPOINT.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
                names = [entry.name for entry in folder.iterdir()]
                if not names or any(name.endswith(".safetensors") or name.startswith(".tmp") for name in names):
                    yield folder


def questions_digest(questions: Sequence[Question]) -> str:
    """Of their words, answers and image names. Runs and sweeps store it, so it must not change."""
    return digest(repr((image_name(q), q.text, q.answers, q.soft_scores)).encode() for q in questions)


def write_weights(path: Path, state: Mapping[str, Any], **notes: str) -> None:
    with whole(path) as partial, saving(path):
        copies = {key: value.detach().cpu().contiguous().clone() for key, value in state.items()}
        save_file(copies, partial, {"format": "pt", **notes})


def run_around(model: Path) -> RunFolder | None:
    """The run that `model` is, which must be finished, or that it is a whole checkpoint of."""
    if is_run(model):
        (run := RunFolder(model)).description()
        if not run.finished():
            raise ValueError(f"{model} has not finished training: repeat its `cibext train` command to resume")
        return run
    folder = model.resolve()
    if not (_CHECKPOINT.fullmatch(folder.name) and folder.is_dir() and is_run(folder.parent)):
        return None
    if not (folder / "whole").exists():
        raise ValueError(f"{model} was not written to its end")
    return RunFolder(folder.parent)


def is_run(folder: Path) -> bool:
    """A results file, or another program's, may be called run.json too."""
    with suppress(OSError), (folder / "run.json").open("rb") as file:
        return b'"cibext-run"' in file.read(1 << 24)
    return False


def _remove(folder: Path) -> None:
    """Renames first, so that a kill never leaves half of a folder under its own name."""
    shutil.rmtree(folder.replace(folder.with_name(folder.name + PARTIAL)))


def _differing(old: Mapping[str, Any], description: Mapping[str, Any], key: str) -> list[str]:
    """Only of the names that both have: another transformers may know more of a config's."""
    return [name for name, value in description.get(key, {}).items() if old.get(name, value) != value]
