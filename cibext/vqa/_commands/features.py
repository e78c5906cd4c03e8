"""`cibext convert` and `extract`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from cibext.vqa._commands.outputs import check_unowned
from cibext.vqa._commands.reading import read_split
from cibext.vqa._config import Config, Data, Grid, required, setting
from cibext.vqa._features.sources import convert
from cibext.vqa._files import scratch_folder


class Convert(Config):
    """Convert region features into a feature store, from which training reads one image at a time."""

    sources: Sequence[Path] = required("TSV files, h5 files or folders of npz files", bare=True)
    output: Path = required("a new folder for the feature store")
    dtype: Literal["float32", "float16"] = setting("float32", "the stored features' type; float16 halves the size")
    skip_damaged: bool = setting(False, "report and skip unreadable images instead of stopping")

    def run(self) -> str:
        check_unowned(self.output)
        count = convert(self.sources, self.output, dtype=self.dtype, skip_damaged=self.skip_damaged)
        return f"{count:,} images in {self.output}"


class Extract(Grid, Data):
    """Compute grid features of images with a pretrained network, and save them as a feature store for --features."""

    images: Sequence[Path] = setting(
        (), "folders of images; with a data set, only those that its questions name, in all splits by default"
    )
    output: Path = required("a new folder for the feature store")

    def run(self) -> str:
        from cibext.vqa._features.grid import GridNetwork
        from cibext.vqa._features.image_files import ImageFiles

        check_unowned(self.output)
        questions = read_split(self, "all")[0] if self.chosen(Data) or not self.images else []
        with scratch_folder() as scratch:
            images = ImageFiles(self.images, questions, scratch)
            wanted = sorted(set(images._index.of(questions))) or range(len(images._paths))
            count = GridNetwork(self).extract(images, wanted, self.output)
        return f"{count:,} images in {self.output}"
