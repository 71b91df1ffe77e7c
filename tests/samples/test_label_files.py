"""Label files as people save them, paired with their samples and carried to the model's input."""

import json

import numpy as np
import pytest
from opening import everything, face
from PIL import Image

from compressnas.errors import InputError
from compressnas.samples.catalogue import open_source
from compressnas.samples.dataset import Samples
from compressnas.samples.given_labels import with_labels
from compressnas.samples.preprocess import parse_preprocess

COUNT, WIDTH, HEIGHT = 10, 96, 64
BOX = 36, 16, 24, 20  # Left, top, width and height of what is white in each picture.
YOLO = "1 0.5 0.40625 0.25 0.3125"
LETTERBOXED = [18, 16, 30, 26]
NAMES = {"names": "{0: 'cat', 1: 'Hot_dog', 2: 'owl'}"}


def white():
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[BOX[1] : BOX[1] + BOX[3], BOX[0] : BOX[0] + BOX[2]] = 255
    return mask


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def pictures(folder, orientation=1, count=COUNT):
    exif = Image.Exif()
    exif[274] = orientation
    folder.mkdir(parents=True)
    for number in range(count):
        noise = np.random.default_rng(number).integers(100, size=(HEIGHT // 8, WIDTH // 8), dtype=np.uint8)
        Image.fromarray(np.maximum(white(), noise.repeat(8, 0).repeat(8, 1))).save(folder / f"p{number}.PNG", exif=exif)
    return folder


@pytest.fixture
def images(tmp_path):
    return pictures(tmp_path / "images")


def labelled(data, labels, preprocess="unit fit=letterbox", metadata=None, interface=None):
    interface, metadata = interface or face(1, 48, 48), metadata or {}
    source = open_source(data, interface, parse_preprocess(preprocess), metadata, labels=labels)
    return Samples(with_labels(source, labels, metadata), interface)


def given(*arguments, **options):
    return everything(labelled(*arguments, **options)).given_labels


def coco(size=(WIDTH, HEIGHT), box=BOX, count=COUNT, **changes):
    images = [{"id": n, "file_name": f"C:\\set\\P{n}.png", "width": size[0], "height": size[1]} for n in range(count)]
    boxes = [{"image_id": n, "bbox": box, "category_id": 58, "iscrowd": n == 1} for n in range(count - 1)]
    categories = [{"id": 58, "name": "hot dog"}, {"id": 90, "name": "cat"}]
    return json.dumps({"images": images, "annotations": boxes, "categories": categories} | changes)


@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
@pytest.mark.parametrize("fit", ["fit=letterbox", "fit=corner", "fit=stretch", "crop=0.8"])
def test_boxes_and_masks_land_where_the_picture_does(tmp_path, fit, orientation):
    images = pictures(tmp_path / "images", orientation)
    for number in range(COUNT):
        write(tmp_path / "masks" / f"p{number}.png", Image.fromarray(white()))
    batch = everything(labelled(images, write(tmp_path / "a.json", coco()), f"unit {fit}"))
    bright = batch.feed["x"][0, 0] > 0.7
    rows, columns = np.nonzero(bright)
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(batch.given_labels[0].corners[0], expected, atol=1)
    mask = given(images, tmp_path / "masks", f"unit {fit}")[0].classes
    assert np.sum((mask == 1) & bright) > 0.85 * np.sum((mask == 1) | bright)
    assert np.mean(mask == -1) == pytest.approx(1 / 3 if fit in ("fit=letterbox", "fit=corner") else 0)
    assert batch.labels is None  # So training never meets them.


def test_boxes_on_a_turned_picture_may_be_drawn_upright(tmp_path):
    images = pictures(tmp_path / "images", 6)
    stored = given(images, write(tmp_path / "a.json", coco()))
    upright = given(images, write(tmp_path / "b.json", coco((HEIGHT, WIDTH), (28, 36, 20, 24))))
    np.testing.assert_allclose(upright[0].corners, stored[0].corners)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco_categories_go_by_the_models_names(images, encoding):
    labels = given(images, write(images / "_annotations.JSON", coco().encode(encoding)), metadata=NAMES)
    assert labels[0].classes.tolist() == [1] and labels[0].corners.tolist() == [LETTERBOXED]
    assert labels[1].crowd.tolist() == [True] and labels[-1].corners.shape == (0, 4)


def test_a_category_that_the_model_lacks_is_left_out_with_a_note(images):
    boxes = [{"image_id": 0, "bbox": BOX, "category_id": category} for category in (1, 2)]
    categories = [{"id": 1, "name": "yak"}, {"id": 2, "name": "owl"}]
    samples = labelled(images, write(images / "a.json", coco(annotations=boxes, categories=categories)), metadata=NAMES)
    assert everything(samples).given_labels[0].classes.tolist() == [2] and "no class for 'yak'" in samples.notes[0]


def test_a_box_that_the_crop_mostly_removes_need_not_be_found(images):
    assert given(images, write(images / "a.json", coco(box=(0, 0, 20, 20))), "unit crop=1")[0].crowd.all()


def test_samples_without_labels_only_fit(tmp_path):
    samples = labelled(pictures(tmp_path / "images", count=30), write(tmp_path / "a.json", coco(count=20)))
    samples.hold_out(22)
    assert len(samples.verify) == 18 and max(*samples.verify, *samples.choose) < 20
    assert set(range(20, 30)) == set(samples.fit) and "20 of the 30" in samples.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        YOLO,
        f"\ufeff{YOLO}\r\n\r\n",
        f"{YOLO} 0.93\n",
        f"{YOLO} 0.4 0.3 2 0 0 0\n",
        "1.0\t0.375 0.25 0.625 0.3 0.5 0.5625\n",
    ],
)
def test_yolo_lines(tmp_path, images, text):
    write(tmp_path / "labels" / "p0.TXT", text)
    write(tmp_path / "labels" / "p1.txt", "")
    samples = labelled(images, tmp_path / "labels")
    labels = everything(samples).given_labels
    np.testing.assert_allclose(labels[0].corners, [LETTERBOXED])
    assert [label.classes.tolist() for label in labels[:3]] == [[1], [], []] and "8 of the 10" in samples.notes[0]


def test_yolo_files_go_by_their_subfolder_and_their_list_of_classes(tmp_path):
    for part in ("train", "val"):
        pictures(tmp_path / "images" / part)
    write(tmp_path / "labels" / "val" / "p0.txt", YOLO)
    write(tmp_path / "labels" / "classes.txt", "cat\r\nowl\r\n")
    labels = given(tmp_path, tmp_path / "labels", metadata=NAMES)
    assert {at: label.classes.tolist() for at, label in enumerate(labels) if len(label.classes)} == {COUNT: [2]}


def palette(values):
    image = Image.fromarray(values)
    image.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    return image


@pytest.mark.parametrize(
    ("name", "mask", "inside", "outside"),
    [
        ("gt/p{}.png", palette(white() // 255 * 3), 3, 0),
        ("gt/p{}.PNG", Image.fromarray(white() > 0), 1, 0),
        ("gt/p{}.png", Image.fromarray(white()).convert("RGB").resize((192, 128)), 1, 0),
        ("gt/p{}.png", Image.fromarray(np.where(white(), 2, 255).astype(np.uint8)), 2, -1),
        ("gt/p{}.jpg", Image.fromarray(white()), 1, 0),
        ("p{}_mask.png", Image.fromarray(white()), 1, 0),
    ],
)
def test_masks(images, name, mask, inside, outside):
    paths = [write(images / name.format(number), mask) for number in range(COUNT)]
    labels = given(images, paths[0].parent)
    assert len(labels) == COUNT and labels[0].classes[[20, 12, 0], 24].tolist() == [inside, outside, -1]
    assert np.unique(labels[0].classes).tolist() == sorted({inside, outside, -1})


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("rec_gt.txt", "\ufeff", 'train\\p{}.png\t"Né", 1\r\n'),
        ("a.tsv", "id\tpath\tsentence\n", '7\tp{}.png\t"Né", 1\n'),
        ("a.CSV", "Text,File name\r\n", '"""Né"", 1",p{}.png\r\n'),
        ("a.csv", "", 'p{}.png;"""Né"", 1";\n;;\n'),
        ("gt.txt", "", 'p{}.png, """Né"", 1"\n'),
        ("quoted.txt", "", '"p{}.png"\t"""Né"", 1"\n'),
        ("trans.txt", "", 'p{} "Né", 1\n'),
    ],
)
def test_tables_of_transcripts(tmp_path, images, name, header, line):
    table = write(tmp_path / name, header + "".join(map(line.format, range(COUNT))))
    assert given(images, table) == ['"Né", 1'] * COUNT


def test_a_transcript_beside_each_sample_with_the_alphabet(images):
    for number in range(COUNT):
        write(images / f"p{number}.gt.txt", f"00{number}\r\n")
    write(images / "alphabet.txt", "0\r\n \r\n1\r\n")
    samples = labelled(images, images)
    assert everything(samples).given_labels[7] == "007" and samples.alphabet == ["0", " ", "1"]


def test_transcripts_of_sounds_need_whole_files(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    for number in range(COUNT):
        soundfile.write(tmp_path / f"{number}.wav", np.random.default_rng(number).uniform(-1, 1, 1000), 16000)
        write(tmp_path / f"{number}.txt", "yes")
    assert given(tmp_path, tmp_path, interface=face(1000)) == ["yes"] * COUNT
    with pytest.raises(InputError, match="0?.wav is cut into frames"):
        labelled(tmp_path, tmp_path, interface=face(900))


def test_a_table_of_classes_gives_class_numbers(tmp_path, images):
    table = write(tmp_path / "a.csv", "".join(f"p{n}.png,{('Cat', 'owl')[n % 2]}\n" for n in range(COUNT)))
    assert everything(labelled(images, table, metadata=NAMES)).labels.tolist() == [0, 2] * 5


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", coco().replace("P", "Q"), "match no sample.*'p0.PNG'"),
        ("a.json", coco()[:-9], "not COCO JSON"),
        ("a.json", "[]", "not COCO JSON"),
        ("a.json", coco(annotations=[{"image_id": 0, "caption": "A cat."}]), "'bbox' is missing"),
        ("a.json", coco(annotations=[]), "no box"),
        ("a.json", coco((64, 64)), "picture of 64x64, but it is 96x64"),
        ("a.json", coco(count=5), "Only 5 of the 10"),
        ("a/p0.txt", f"{YOLO}\n1 48 26 24 20", "Line 2 of .* from 0 to 1"),
        ("a/p0.png", Image.new("RGB", (WIDTH, HEIGHT), "red"), "in colour"),
        ("a/p0.png", "no picture", "Cannot read the mask"),
        ("a/p0.xml", "<annotation/>", "holds no .txt files or masks"),
        ("a.xml", "<annotation/>", "no format of labels"),
        ("a.txt", "p0.png\tNé".encode("cp1252"), "not UTF-8"),
        ("a.txt", "p0.png\tone\np0.png\ttwo", "Both"),
        ("a.csv", "p0.png,one\np1.png,one, two", "Line 2 .* 3 fields"),
    ],
    ids=lambda value: "" if isinstance(value, str) and len(value) > 40 else None,
)
def test_labels_that_cannot_be_read_get_one_line(tmp_path, images, name, content, cause):
    write(tmp_path / name, content)
    with pytest.raises(InputError, match=cause) as raised:
        labelled(images, tmp_path / name.split("/")[0])
    assert "\n" not in str(raised.value)


def test_labels_need_their_samples(images):
    arrays = np.random.default_rng(0).normal(size=(COUNT, 1, 48, 48))
    for labels, cause in [(write(images / "a.json", coco()), "folder of those images"), ([1, 2], "2 labels for 10")]:
        with pytest.raises(InputError, match=cause):
            labelled(arrays, labels)
