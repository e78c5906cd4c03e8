"""`cibext predict`."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from cibext.vqa._commands.outputs import check_outputs
from cibext.vqa._commands.reading import read_split, read_training
from cibext.vqa._config import CLASSIFIER, Answering, Data, required, setting, switched_on
from cibext.vqa._data.predictions import write_predictions
from cibext.vqa._data.records import Question, grouped, type_key
from cibext.vqa._data.writing import check_format
from cibext.vqa._files import scratch_folder, write_json
from cibext.vqa._messages import is_main, say


class Predict(Answering, Data):
    """Answer questions with a model, and write the answers in the official VQA results format."""

    model: Path = required("a run, one of its checkpoints, a model's folder or a hub name")
    output: Path = required("the .json, .jsonl, .csv, .tsv or .parquet file to write")
    train_annotations: Sequence[Path] = setting(
        (),
        "the training set that --prior-correction counts answers in (default: the run's stored counts)",
        switched_on("prior_correction"),
    )
    bias_weights: Path | None = setting(
        None,
        "write to this JSON file how much bias D-VQA's branches detect in each question type and each image",
        CLASSIFIER,
    )

    def run(self) -> str:
        from cibext.vqa._training.answering import Model
        from cibext.vqa._training.classifier.predict import Predictor
        from cibext.vqa._training.generative import generate

        check_outputs(self, self.output, self.bias_weights)
        check_format(self.output)
        questions, everything = read_split(self, "test")
        model = Model(self.model, self, read_training(self, self.train_annotations))
        model.settings.check()
        if self.bias_weights:
            check_format(self.bias_weights, json_only=True)
            with scratch_folder() as scratch:
                predictor = Predictor(self.model, questions, self, scratch)
                weights = _mean_weights(questions, predictor.detection_weights())
                answers = predictor.answers(self.prior_correction, model.training)
        else:
            answers = model.answers(questions, self.output)
        if is_main():
            write_predictions(self.output, questions, answers, everything, generated=model.generative)
            generate.forget(self.output)
            if self.bias_weights:
                write_json(self.bias_weights, weights)
                say(f"the detection weights are in {self.bias_weights}")
        return f"{len(answers):,} answers in {self.output}"


def _mean_weights(questions: list[Question], weights: dict[str, list[float]]) -> dict[str, dict[str, float]]:
    names = {"question": [type_key(q) or "all" for q in questions], "vision": [str(q.image_id) for q in questions]}
    groups = {branch: grouped(zip(names[branch], values, strict=True)) for branch, values in weights.items()}
    return {branch: {name: statistics.fmean(own) for name, own in group.items()} for branch, group in groups.items()}
