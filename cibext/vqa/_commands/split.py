"""`cibext split`."""

from pathlib import Path

from cibext.vqa._commands.outputs import check_outputs
from cibext.vqa._commands.reading import read_split
from cibext.vqa._config import Data, Seed, Share, required, setting, switched_on
from cibext.vqa._data.questions import split_sizes
from cibext.vqa._data.writing import check_format
from cibext.vqa._messages import say


class Split(Data):
    """Divide a whole data set by image into train, val and test, optionally with shifted answer frequencies."""

    output: Path = required("the .csv, .tsv, .json, .jsonl or .parquet file to write")
    validation: Share = setting(0.15, "the fraction of the images to hold out for validation")
    test: Share = setting(0.15, "the fraction of the images to hold out for testing")
    changed_priors: bool = setting(
        False, "also make val_shifted and test_shifted, in which answers that are common in training are rare"
    )
    keep: Share = setting(
        0.15,
        "with --changed-priors, the fraction of an answer's questions to keep where it is made rare",
        switched_on("changed_priors"),
    )
    seed: Seed = setting(0, "the seed of the random split")

    def run(self) -> str:
        from cibext.vqa._audit import splits

        check_outputs(self, self.output)
        check_format(self.output)
        self.check()
        questions, shares = read_split(self, "all")[0], {"val": self.validation, "test": self.test}
        if len({question.split for question in questions}) > 1:
            say(f"the data's own parts ({split_sizes(questions)}) are mixed; --split takes one of them alone")
        parts = splits.split(questions, shares, keep=self.keep if self.changed_priors else None, seed=self.seed)
        splits.write_questions(self.output, parts)
        dropped = f"; {len(questions) - len(parts):,} are left out to change the priors" if self.changed_priors else ""
        return f"questions in {self.output}: {split_sizes(parts)}{dropped}"
