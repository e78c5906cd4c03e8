"""Images, from folders or from the table that holds them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cibext.vqa._data.arrow import image_bytes
from cibext.vqa._data.names import IMAGE_SUFFIXES, ImageIndex
from cibext.vqa._data.records import Question, image_name
from cibext.vqa._files import walk, writing
from cibext.vqa._identity import of_file
from cibext.vqa._messages import SettingError, located, some


class ImageFiles:
    """The images under `folders`, at any depth; without folders, those that `questions` bring along.

    The latter are unpacked into `scratch`. `raw` ignores transparency, and stretches each deep scan to its own range.
    """

    def __init__(
        self, folders: Sequence[Path], questions: Sequence[Question], scratch: Path, *, raw: bool = False
    ) -> None:
        self._raw = raw
        self._paths: list[Path] = []
        names: list[str] = []
        for folder in folders:
            if not folder.is_dir():
                raise ValueError(f"{folder} is not a folder of images")
            self._paths += (paths := walk(folder, IMAGE_SUFFIXES))
            names += [path.relative_to(folder if len(folders) == 1 else folder.parent).as_posix() for path in paths]
        if folders:
            if not names:
                raise ValueError(f"{some(folders)} holds no images ({', '.join(IMAGE_SUFFIXES)})")
            self._index = ImageIndex(names, some(folders), self._paths)
            self._labels: Sequence[object] = self._paths
            return
        embedded = {str(image_name(q)): q._embedded for q in questions if q._embedded}
        if absent := {str(q.image_id) for q in questions if not q._embedded}:
            raise SettingError(
                f"the data names images but does not hold them ({some(sorted(absent))})", "give {images}"
            )
        with writing(scratch):
            for image, content in image_bytes({p.digest: p for p in embedded.values()}.values()):
                (scratch / image.digest).write_bytes(content)
        self._paths = [scratch / image.digest for image in embedded.values()]
        self._labels = [f"{image.file}, row {image.row + 1}," for image in embedded.values()]
        self._index = ImageIndex(list(embedded), "the data")

    def read(self, position: int) -> Image.Image:
        """The image in RGB, or a deep scan in mode F, so that it keeps its precision. White is 255 in both."""
        fault = f"{self._labels[position]} is not a readable image"
        # Pillow's decoders raise SyntaxError, struct.error and more.
        with located(fault, Exception), Image.open(self._paths[position]) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith(("I", "F")):  # convert() would clip these to white
                return self._scan(np.asarray(image, np.float32), whole_numbers=image.mode != "F")
            return _opaque(image) if image.has_transparency_data and not self._raw else image.convert("RGB")

    def _scan(self, values: np.ndarray, *, whole_numbers: bool) -> Image.Image:
        if whole_numbers and np.abs(values).max() < 1 << 16 and not self._raw:
            return Image.fromarray(values / 257)
        # Other numbers have no white of their own. NaN stands for no data.
        known = np.isfinite(values)
        low, span = values[known].min(), np.ptp(values[known])
        stretched = (np.where(known, values, low) - low) * 255 / (span or 1)
        return Image.fromarray(stretched.astype(np.uint8)).convert("RGB")

    def _digest(self, position: int) -> str:
        return of_file(self._paths[position])


def _opaque(image: Image.Image) -> Image.Image:
    """On white, or on black if the drawing is itself white."""
    image = image.convert("RGBA")
    on_white, on_black = (Image.alpha_composite(Image.new("RGBA", image.size, c), image) for c in ("white", "black"))
    vanishes = np.asarray(on_white).min() >= 240 and image.getchannel("A").getbbox()
    return (on_black if vanishes else on_white).convert("RGB")


def pixels(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """float32 [height, width, 3], with white at 255."""
    values = np.array(image.resize(size, Image.Resampling.BICUBIC), np.float32)
    return values if values.ndim == 3 else np.stack([values] * 3, -1)
