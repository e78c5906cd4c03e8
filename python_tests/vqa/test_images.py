"""A name finds the picture that was meant, and the picture looks as it should."""

import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageDraw

from cibext.vqa._data import names
from cibext.vqa._data.names import ImageIndex, image_key
from cibext.vqa._features.image_files import ImageFiles, pixels

EDITED = "000000000042_000000000007"


def save(path, color="red"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (2, 2), color).save(path)


def files(folders, *asked):
    pictures = ImageFiles(folders, [], folders[0])
    return [pictures._paths[position] for position in pictures._index.locate(asked)]


def test_image_names_match_across_spellings_but_never_across_folders():
    assert set(map(image_key, (42, "000042", "COCO_val2014_000000000042.jpg", "coco_train2014_42.jpg.npz"))) == {"42"}
    assert image_key(f"COCO_val2014_{EDITED}.jpg") == EDITED
    index = ImageIndex(
        ["train/1.jpg", "val/1.jpg", "a.jpg", "a.png", "train/b.jpg", "b.png", "7.jpg", "007.jpg"], "here"
    )
    asked = ["val\\1.jpg", "/data/train/1.jpg", "a.png", "x/train/b.png", 7, "007"]
    assert index.locate(asked) == [1, 0, 3, 4, 6, 7]
    with pytest.raises(ValueError, match="is there 2 times"):
        index.find("1.jpg")
    with pytest.raises(ValueError, match=r"lacks 1 of the 1 images asked for: test/1\.jpg"):
        index.locate(["test/1.jpg"])


@pytest.mark.parametrize(
    "asked", [("a/1.jpg", "b/1.jpg"), ("1.jpg", "b/1.jpg"), ("1.jpg", "1.png"), ("1.jpg", "01.jpg")]
)
def test_two_images_never_share_one_entry(asked):
    index = ImageIndex(["1.jpg"], "here")
    assert index.locate([asked[1], 1, "1"]) == [0, 0, 0]
    with pytest.raises(ValueError, match="for two different names"):
        index.locate(asked)


def test_the_folders_around_the_images_count(tmp_path):
    train, test = tmp_path / "train" / "images" / "1.png", tmp_path / "test" / "images" / "1.png"
    save(train), save(test, "blue")
    assert files([train.parent, test.parent], "test/images/1.png", "train/images/1.png") == [test, train]
    assert files([train.parent], "1.png", "train/images/1.png") == [train] * 2
    assert files([train.parent], "old/machine/1.png") == [train]
    with pytest.raises(ValueError, match=r"is .*test/images/1\.png, outside"):
        files([train.parent], "test/images/1.png")


def test_links_loops_and_both_unicode_forms(tmp_path):
    decomposed = unicodedata.normalize("NFD", "é/café.png")
    save(tmp_path / "disk" / decomposed)
    (root := tmp_path / "pictures").mkdir()
    for link, target in (root / "a", "disk"), (root / "b", "disk"), (tmp_path / "disk" / "back", "pictures"):
        link.symlink_to(tmp_path / target)
    assert files([root], "a/é/café.png", "b/é/café") == [root / "a" / decomposed, root / "b" / decomposed]
    assert files([root], "café.png")[0].samefile(tmp_path / "disk" / decomposed)


def test_finding_is_linear_when_every_file_has_one_name(monkeypatch):
    calls, parse = [], names._parse
    monkeypatch.setattr(names, "_parse", lambda name: calls.append(name) or parse(name))
    index = ImageIndex([f"case{i}/source" for i in range(500)], "here")
    assert index.locate([f"scans/case{i}/source.jpg" for i in range(500)]) == list(range(500))
    assert len(calls) <= 6 * 500


def read(folder, image, name="a.png", **options):
    image.save(folder / name, **options)
    pictures = ImageFiles([folder], [], folder)
    return pixels(pictures.read(pictures._index.find(name)), image.size)


@pytest.mark.parametrize(("ink", "background"), [(0, 255), (255, 0)])
def test_a_drawing_on_a_transparent_background_stays_visible(tmp_path, ink, background):
    image = Image.new("RGBA", (2, 1), (ink, ink, ink, 0))
    ImageDraw.Draw(image).point((0, 0), (ink, ink, ink, 255))
    palette = Image.fromarray(np.uint8([[0, 1]]), "P")
    palette.putpalette([ink] * 6)
    for values in read(tmp_path, image), read(tmp_path, image.convert("LA")), read(tmp_path, palette, transparency=1):
        assert values.tolist() == [[[ink] * 3, [background] * 3]]


def test_sixteen_bit_scans_share_one_scale_and_keep_their_precision(tmp_path):
    for name, values in ("a.png", [0, 257 * 100, 65535]), ("b.tif", [1000, 1001, 4000]):
        found = read(tmp_path, Image.fromarray(np.uint16([values])), name)
        np.testing.assert_allclose(found[0], np.repeat(values, 3).reshape(3, 3) / 257, rtol=1e-6)
    assert read(tmp_path, Image.fromarray(np.float32([[np.nan, 1, 2, 3]])), "c.tif")[0, :, 0].tolist() == [
        0,
        0,
        127,
        255,
    ]


def test_a_damaged_image_is_named(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (300, 300, 3), dtype="u1")).save(tmp_path / "a.png")
    data = (tmp_path / "a.png").read_bytes()
    cut = data.index(b"IDAT", 100) - 20
    (tmp_path / "a.png").write_bytes(data[:cut] + bytes(len(data) - cut))  # Pillow raises SyntaxError
    (tmp_path / "b.jpg").write_text("not a picture")
    for position, name in enumerate(["a.png", "b.jpg"]):
        with pytest.raises(ValueError, match=f"{name} is not a readable image"):
            ImageFiles([tmp_path], [], tmp_path).read(position)
