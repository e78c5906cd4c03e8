"""The folder of one training run.

Version 1: `run.json` (format, version, backbone, config, answers, settings, data) is written before the first step.
`checkpoint-N/` is Trainer's, and counts only once it holds the file `whole`. `log.json` lists the logged terms.
`model.safetensors`, the backbone alone, is written last and marks the run as finished; beside it are `config.json`,
the tokenizer and, after D-VQA, `branches.safetensors`.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from cibext._formats import refuse_newer
from cibext.vqa.rows import read_json

VERSION = 1
_FORMAT = "cibext-run"
_KEYS = {"backbone", "config", "answers", "settings", "data"}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.weights, self.branches = path / "model.safetensors", path / "branches.safetensors"

    def description(self) -> dict[str, Any]:
        if not (self.path / "run.json").exists():
            raise ValueError(f"{self.path} is not the --output of `cibext train`: it has no run.json")
        run = read_json(self.path / "run.json")
        if not isinstance(run, dict) or run.get("format") != _FORMAT or not isinstance(run.get("version"), int):
            raise ValueError(f"{self.path / 'run.json'} was not written by `cibext train`")
        refuse_newer(self.path, run["version"], VERSION)
        if absent := _KEYS - set(run):
            raise ValueError(f"{self.path / 'run.json'} is damaged: it lacks {', '.join(sorted(absent))}")
        return run

    def check_usable(self) -> None:
        """Refuses a folder that holds someone else's files."""
        if (self.path / "run.json").exists():
            self.description()
        elif self.path.exists() and any(not _is_early(entry.name) for entry in self.path.iterdir()):
            raise ValueError(f"{self.path} holds other files; give --output a new or empty folder")

    def claim(self, description: Mapping[str, Any]) -> None:
        """Starts a run, or checks that the one here is the same, so that resuming cannot mix two experiments."""
        new = json.loads(json.dumps({"format": _FORMAT, "version": VERSION, **description}))
        if not (self.path / "run.json").exists():
            self.write_json("run.json", new)
            return
        old = self.description()
        changes = [
            f"{name} was {old['settings'][name]}, now {value}"
            for name, value in new["settings"].items()
            if old["settings"].get(name, value) != value
        ]
        # Only shared fields: another transformers may know more of them.
        changes += [f"{key} differs" for key, value in new["config"].items() if old["config"].get(key, value) != value]
        changes += ["the data differs"] * any(old[key] != new[key] for key in ("answers", "data"))
        if changes:
            raise ValueError(
                f"{self.path} holds another run ({'; '.join(changes)}): repeat its command, or choose another --output"
            )

    def last_checkpoint(self) -> Path | None:
        whole = (marker.parent for marker in self.path.glob("checkpoint-*/whole"))
        return max(whole, key=lambda folder: int(folder.name.rpartition("-")[2]), default=None)

    def keep_only(self, checkpoint: Path | None) -> None:
        for folder in self.path.glob("checkpoint-*"):
            if folder != checkpoint:
                (folder / "whole").unlink(missing_ok=True)
                shutil.rmtree(folder)

    def write_json(self, name: str, value: Any) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        partial = self.path / f"{name}.partial"
        partial.write_text(json.dumps(value, indent=1), encoding="utf-8")
        partial.replace(self.path / name)

    def write_weights(self, path: Path, state: Mapping[str, Tensor]) -> None:
        from safetensors.torch import save_file

        partial = path.with_suffix(".partial")
        save_file({key: value.detach().cpu().clone() for key, value in state.items()}, partial, {"format": "pt"})
        partial.replace(path)


def _is_early(name: str) -> bool:
    """Whether a run that was killed before its first step could have left this."""
    return name == "run.json.partial" or name.startswith("grid-features-")
