import json
import pickle
import struct
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import cibext
from cibext.cli import main
from cibext.vqa import open_features
from cibext.vqa._features import tsv
from cibext.vqa._features.sources import convert

from .conftest import save_network
from .files import regions, tsv_line, write

SCALE = np.array([640, 200, 640, 200], np.float32)


def assert_holds(features, image_id, seed, count=3):
    expected, boxes = regions(seed, count)
    np.testing.assert_array_equal(features[image_id].features, expected)
    np.testing.assert_allclose(features[image_id].boxes, boxes / SCALE, rtol=1e-6)


def test_both_tsv_layouts_and_shards_convert_into_one_store(tmp_path, capsys):
    (tmp_path / "a.tsv.0").write_text(tsv_line(7, *regions(0)) + "\n" + tsv_line(7, *regions(5)))
    (tmp_path / "b.tsv").write_text(tsv_line("COCO_val2014_000000000009", *regions(1, 10), columns=10))
    assert main(["convert", str(tmp_path / "a.tsv.0"), str(tmp_path / "b.tsv"), "--output", str(tmp_path / "s")]) == 0
    assert "image 7 again" in capsys.readouterr().err
    features = open_features(tmp_path / "s")
    assert len(features) == 2
    assert_holds(features, "COCO_train2014_000000000007", 0)
    assert_holds(features, 9, 1, 10)
    with pytest.raises(ValueError, match="exists already"):
        convert([tmp_path / "b.tsv"], tmp_path / "s")
    with pytest.raises(ValueError, match="cibext convert"):
        open_features(tmp_path / "b.tsv")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (tsv_line(2, *regions(0))[:-9], "features are not base64"),
        ("2\t640\t200\n", "3 tab-separated columns"),
        (tsv_line(2, *regions(0)).replace("640\t200", "200\t640"), "width and height swapped"),
        (tsv_line(2, *regions(0)).replace("\t3\t", "\t4\t"), "do not make 4 regions"),
        (tsv_line(2, regions(0)[0] * np.float32("nan"), regions(0)[1]), "NaN"),
    ],
    ids=range(5),
)
def test_a_damaged_line_is_named_and_leaves_no_half_store(tmp_path, capsys, line, cause):
    (path := tmp_path / "f.tsv").write_text(tsv_line(1, *regions(0)) + line)
    with pytest.raises(ValueError, match=rf"f.tsv, line 2 \(image '2'\): .*{cause}"):
        convert([path], tmp_path / "s")
    assert list(tmp_path.iterdir()) == [path]
    assert convert([path], tmp_path / "s", skip_damaged=True) == 1
    assert "left out: " in capsys.readouterr().err


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tsv, "MAX_LINE_BYTES", 100)
    (tmp_path / "f.tsv").write_text("x" * 1000)
    with pytest.raises(ValueError, match="is this a feature TSV"):
        convert([tmp_path / "f.tsv"], tmp_path / "s")


def test_memory_stays_flat_on_full_size_lines(tmp_path):
    line = tsv_line("", *regions(0, 36, 2048))
    with (tmp_path / "f.tsv").open("w") as file:
        file.writelines(f"{i}{line}" for i in range(100))  # 39 MB
    tracemalloc.start()
    try:
        convert([tmp_path / "f.tsv"], tmp_path / "s", dtype="float16")
        features = open_features(tmp_path / "s")
        assert all(features[i].features.shape == (36, 2048) for i in range(100))
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(features[99].features, regions(0, 36, 2048)[0].astype(np.float16))


def test_the_bytes_of_a_store(tmp_path):
    index = {"format": "cibext-features", "version": 1, "dim": 2, "dtype": "float16", "source": "x"}
    index |= {"images": ["a.jpg", "7"], "counts": [1, 2]}
    data = struct.pack("<4f2e", 0, 0, 1, 1, 1, 2) + struct.pack("<8f4e", 0, 0, 0.5, 1, 0.5, 0, 1, 1, 3, 4, 5, 6)
    write(tmp_path / "index.json", index)
    (tmp_path / "regions.bin").write_bytes(data)
    features, boxes = open_features(tmp_path)[7]
    assert (features.tolist(), boxes.tolist()) == ([[3, 4], [5, 6]], [[0, 0, 0.5, 1], [0.5, 0, 1, 1]])

    convert([tmp_path], tmp_path / "copy", dtype="float16")
    assert (tmp_path / "copy" / "regions.bin").read_bytes() == data
    assert json.loads((tmp_path / "copy" / "index.json").read_text()) | {"source": "x"} == index | {
        "cibext": cibext.__version__
    }

    (tmp_path / "regions.bin").write_bytes(data[:-1])
    with pytest.raises(ValueError, match="has 59 bytes where its index expects 60"):
        open_features(tmp_path)
    write(tmp_path / "index.json", index | {"version": 2})
    with pytest.raises(ValueError, match="newer cibext"):
        open_features(tmp_path)


def test_npz_layouts(tmp_path):
    features, boxes = regions(0)
    np.savez(
        tmp_path / "coco_val2014_000000000001.npz", features=features, norm_bb=np.pad(boxes / SCALE, [(0, 0), (0, 2)])
    )
    info = np.array({"pickled": True})
    np.savez(
        tmp_path / "COCO_val2014_000000000002.jpg.npz", x=features.T, bbox=boxes, image_w=640, image_h=200, info=info
    )
    np.savez(tmp_path / "3.npz", feat=features)
    np.savez(tmp_path / "4.npz", feat=info)
    (tmp_path / "5.npz").write_bytes(b"not a zip")
    opened = open_features(tmp_path)
    assert_holds(opened, 1, 0)
    assert_holds(opened, 2, 0)
    with pytest.warns(UserWarning, match="no boxes"):
        assert opened[3].boxes.tolist() == [[0, 0, 1, 1]] * 3
    for image, cause in (4, "allow_pickle=False"), (5, "not a zip"):
        with pytest.raises(ValueError, match=f"{image}.npz: .*{cause}"):
            opened[image]


def test_h5_layouts(tmp_path):
    features, boxes = regions(0)
    scaled, edited = np.pad(boxes / SCALE, [(0, 0), (0, 2)]), "000000000001_000000000002"
    with h5py.File(tmp_path / "groups.h5", "w") as file:
        file.create_group("1").update(features=features, boxes=boxes, img_hw=[200, 640])
        file.create_group(f"COCO_val2014_{edited}").update(features=features, boxes=boxes, img_hw=[640, 200])
        file.create_group("photo").update(features=features, boxes=scaled)
    with h5py.File(tmp_path / "dvqa.h5", "w") as file:
        stacked = [np.pad(array.T, [(0, 0), (0, 4)])[None] for array in (features, boxes)]
        file.update(features=stacked[0], boxes=stacked[1], ids=[2], widths=[640], heights=[200])
    with h5py.File(tmp_path / "hu.hdf5", "w") as file:
        file.update(image_features=[features + 1, features], spatial_features=[scaled, scaled])
    paths = [tmp_path / name for name in ("groups.h5", "dvqa.h5", "hu.hdf5")]
    with pytest.raises(ValueError, match=r"hu\.ids\.json"):
        open_features(*paths)
    write(tmp_path / "hu.ids.json", {"3": 1, "4": 0})
    opened = pickle.loads(pickle.dumps(open_features(*paths)))  # as a spawned loader worker receives it
    for image in 1, edited, "photo", 2, 3:
        assert_holds(opened, image, 0)


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_grid_cells_and_their_boxes_cover_the_same_part_of_the_image(tmp_path, kind):
    import transformers as hf

    torch.manual_seed(0)
    if kind == "resnet":
        model = hf.ResNetModel(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]))
    else:
        model = hf.ViTModel(hf.ViTConfig(hidden_size=8, num_hidden_layers=0, num_attention_heads=1))
    model.save_pretrained(tmp_path / "net")
    write(tmp_path / "net" / "preprocessor_config.json", {"image_mean": [0.4] * 3, "image_std": [0.2] * 3})
    (tmp_path / "images").mkdir()
    picture = Image.new("RGB", (300, 100))
    picture.save(tmp_path / "images" / "blank.png")
    picture.paste("white", (200, 10, 280, 35))
    picture.save(tmp_path / "images" / "marked.PNG")
    flags = ["--images", tmp_path / "images", "--output", tmp_path / "s", "--network", tmp_path / "net", "--grid", 2]
    assert main(["extract", *map(str, flags)]) == 0
    store = open_features(tmp_path / "s")
    changed = np.abs(store["marked"].features - store["blank"].features).sum(axis=1) > 1e-5
    assert store["marked"].boxes[changed].tolist() == [[0.5, 0, 1, 0.5]]


@pytest.mark.parametrize(("boxes", "confident", "kept"), [(30, 15, 15), (30, 2, 10), (120, 110, 100), (4, 0, 4)])
def test_uniters_files_keep_the_confident_boxes(tmp_path, boxes, confident, kept):
    confidence = np.concatenate([np.linspace(0.9, 0.21, confident), np.linspace(0.2, 0, boxes - confident)])
    features = np.arange(boxes, dtype="f4")[::-1, None]
    np.savez(tmp_path / "1.npz", features=features, norm_bb=np.zeros((boxes, 6)), conf=confidence[::-1])
    assert open_features(tmp_path)[1].features.ravel().tolist() == list(range(kept))[::-1]


def test_convert_keeps_images_whose_names_only_look_alike(tmp_path):
    names = ["7.jpg", "7.png", "007.jpg"]
    (tmp_path / "f.tsv").write_text("".join(tsv_line(name, *regions(seed)) for seed, name in enumerate(names)))
    convert([tmp_path / "f.tsv"], tmp_path / "s")
    for seed, name in enumerate(names):
        assert_holds(open_features(tmp_path / "s"), name, seed)


def test_a_network_that_lacks_weights_extracts_only_on_request_and_then_always_the_same(toy, tmp_path, cli):
    file = save_network(tmp_path / "net") / "model.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items() if "embedder" not in key}, file)
    words = "extract", "--images", toy.folder / "images", "--network", tmp_path / "net", "--output"
    assert "--allow-random-weights" in cli(*words, tmp_path / "a", status=2) and not (tmp_path / "a").exists()
    for name in "ab":
        torch.rand(1), cli(*words, tmp_path / name, "--allow-random-weights")
    assert (tmp_path / "a" / "regions.bin").read_bytes() == (tmp_path / "b" / "regions.bin").read_bytes()
