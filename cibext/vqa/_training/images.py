"""What a model reads for each question: pixels, stored features, or grid features that are made first."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from cibext.vqa._config import Loading
from cibext.vqa._data.records import Question
from cibext.vqa._features.changed import with_changes
from cibext.vqa._features.image_files import ImageFiles
from cibext.vqa._features.regions import Origin, origin_of
from cibext.vqa._features.sources import Features, one_origin
from cibext.vqa._identity import digest, key
from cibext.vqa._legacy import TODAY, Legacy
from cibext.vqa._messages import SettingError, progress, warn
from cibext.vqa._training.runs import CACHE


class Images:
    """Finds every question's image in `source` at once, and leaves the slow work to `content` and `ready`.

    Make batches of its own `questions`: where images are changed, they have other names.
    """

    def __init__(
        self,
        questions: Sequence[Question],
        loading: Loading,
        scratch: Path,
        *,
        regions: bool,
        legacy: Legacy = TODAY,
    ) -> None:
        self._loading, self._legacy, self._extracts = loading, legacy, regions and not loading.features
        source: Features | ImageFiles
        if regions and loading.features:
            source = Features(loading.features, all_boxes=legacy.all_boxes)
        elif loading.images or any(question._embedded for question in questions):
            source = ImageFiles(loading.images, questions, scratch, raw=legacy.raw_images)
        elif regions:
            raise SettingError("no images are given", "give {features}, or {images} to extract grid features")
        else:
            raise SettingError("this model reads pixels", "give {images}")
        self.source, self.questions = with_changes(source, questions)
        self.positions = self.source._index.of(self.questions)
        self._distinct = sorted(set(self.positions))

    @cached_property
    def origin(self) -> Origin | None:
        """Of the features; None for pixels."""
        if isinstance(self.source, ImageFiles):
            return self._network.origin if self._extracts else None
        loading, where = self._loading, self.source._index.where
        if (stored := one_origin(self.source._origins, where)) is None:
            if loading.network or loading.grid:
                warn(SettingError("these features name no grid or network", "{network} and {grid} do nothing"))
            return origin_of(self.source._read(self._distinct[0]).boxes)
        asked = Origin(loading.grid or stored.grid, loading.network)
        if loading.network and stored.digest and not asked.fits(stored):  # it may be the same under another name
            asked = self._network.origin._replace(grid=asked.grid)
        if not asked.fits(stored):
            raise ValueError(f"{where} holds features of {stored}, not of {asked}")
        return stored

    @cached_property
    def by_position(self) -> dict[int, str]:
        """A digest of each image that is read."""
        return {position: self.source._digest(position) for position in progress(self._distinct, "reading images")}

    @property
    def digests(self) -> list[bytes]:
        """Of each question's image."""
        return [self.by_position[position].encode() for position in self.positions]

    @property
    def content(self) -> dict[str, str]:
        """A digest of those, and one of the network."""
        network = {"network's weights": str(self.origin.digest)} if self._extracts and self.origin else {}
        return {"images": digest(self.digests)} | network

    def check_pixels(self) -> None:
        """Decodes what only training would: an image that is mended later makes another run."""
        if not self._extracts and isinstance(self.source, ImageFiles):
            for position in progress(self._distinct, "checking images"):
                self.source.read(position)

    def cache_name(self) -> str:
        """The name of the store that holds these images' grid features; empty if none are needed."""
        if not (self._extracts and self.origin):
            return ""
        names = [self.source._index.names[position] for position in self._distinct]
        if self._legacy.cache_by_size and type(self.source) is ImageFiles:
            sizes = [self.source._paths[position].stat().st_size for position in self._distinct]
            return CACHE + key((self.origin.network, self.origin.grid), list(zip(names, sizes, strict=True)))[:12]
        return CACHE + key(self.origin.grid, self.content, names)[:12]

    def ready(self, folder: Path) -> Any:
        """What batches are read from. Grid features go to a store in `folder`, unless it is there already."""
        if not self._extracts:
            return self.source
        if not (store := folder / self.cache_name()).exists():
            self._network.extract(self.source, self._distinct, store)
        return Features([store])

    @cached_property
    def _network(self) -> Any:
        from cibext.vqa._features.grid import GridNetwork

        return GridNetwork(self._loading)
