"""A folder of images is read as people have it, and what is skipped is counted."""

import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from evoseed_ray import EvoSeedError
from evoseed_ray.core.image_folders import BATCH_BYTES, read_folder

GREY = np.add.outer(np.arange(8) * 16, np.arange(8) * 16).astype(np.uint8)


def save(path, picture=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture or Image.fromarray(GREY)).save(path, **options)


def levels(folder):
    images = read_folder(folder)
    return np.rint(255 * images.images(range(len(images.labels)), (3, 8, 8)))


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("16.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("16.pgm", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("big-endian.tif", Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2"))),
        ("32.tif", Image.fromarray(GREY.astype(np.int32))),
        ("unit.tiff", Image.fromarray(GREY / np.float32(255))),
        ("255.tiff", Image.fromarray(GREY.astype(np.float32))),
        ("palette.gif", Image.fromarray(GREY).convert("P")),
        ("cmyk.tif", Image.fromarray(GREY).convert("CMYK")),
        ("colour.PPM", Image.fromarray(GREY).convert("RGB")),
        ("alpha.png", Image.merge("LA", (Image.new("L", (8, 8)), Image.fromarray(255 - GREY)))),
        ("photo.jfif", Image.fromarray(GREY)),
    ],
)
def test_each_kind_of_file_reads_as_its_plain_twin(tmp_path, caplog, name, picture):
    save(tmp_path / "plain.png")
    save(tmp_path / name, picture, **({"quality": 100} if name.endswith("jfif") else {}))
    first, second = levels(tmp_path)
    assert np.abs(first - second).max() <= 1
    assert not caplog.records


def test_a_transparent_colour_is_white_and_a_turned_photograph_is_upright(tmp_path):
    save(tmp_path / "a.gif", Image.new("P", (8, 8), 0), transparency=0)
    exif = Image.Exif()
    exif[0x0112] = 3
    save(tmp_path / "b.png", Image.fromarray(GREY[::-1, ::-1]), exif=exif)
    transparent, turned = levels(tmp_path)
    assert (transparent == 255).all()
    assert (turned == GREY).all()


def test_links_are_followed_and_all_that_is_skipped_is_counted(tmp_path, caplog):
    root = tmp_path / "images"
    for name in ("images/cat/1.png", "elsewhere/1.png", "elsewhere/deep/2.png", "images/.cache/1.png"):
        save(tmp_path / name)
    (root / "dog").symlink_to(tmp_path / "elsewhere")
    (root / "cat/2.png").symlink_to(tmp_path / "elsewhere/1.png")
    (root / "cat/up").symlink_to(tmp_path)
    (root / "dog/back").symlink_to(root)
    (root / "cat/gone.png").symlink_to(tmp_path / "gone")
    (root / "cat/self.png").symlink_to(root / "cat/self.png")
    (root / "cat/notes.txt").write_text("text")
    os.mkfifo(root / "cat/pipe.png")
    (root / "cat/page.jpg").write_text("<html>")
    save(root / "cat/cut.jpg", Image.effect_noise((64, 64), 50))
    (root / "cat/cut.jpg").write_bytes((root / "cat/cut.jpg").read_bytes()[:900])
    save(root / "cat/signed.tif", Image.fromarray(GREY - np.float32(9000)))
    images = read_folder(root)
    assert (images.class_names, images.labels) == (("cat", "dog"), [0, 0, 1, 1])
    for text in (
        "skipped 10 of",
        "1 hidden",
        "2 linked in a circle",
        "2 linked to nothing",
        "2 not an",
        "3 unreadable",
    ):
        assert text in caplog.text


def test_a_folder_without_images_says_what_it_holds(tmp_path):
    (tmp_path / "a.heic").write_text("")
    with pytest.raises(EvoSeedError, match=r"two or more images.*1 not an image, such as a\.heic"):
        read_folder(tmp_path)


def test_the_digest_is_that_of_0_2_0_unless_the_pixels_read_differently(tmp_path):
    def old_digest():
        files = sorted(tmp_path.rglob("*.png"))
        return hashlib.sha256(b"".join(file.parent.name.encode() + file.read_bytes() for file in files)).hexdigest()[
            :16
        ]

    for name in ("10/a.png", "2/a-b.png", "2/a.png", "1/a.png"):
        save(tmp_path / name)
    assert (read_folder(tmp_path).digest, read_folder(tmp_path).class_names) == (old_digest(), ("1", "10", "2"))
    assert read_folder(tmp_path, per_class=1).labels == [0, 1, 2]
    save(tmp_path / "1/a.png", Image.fromarray(GREY.astype(np.uint16) * 257))
    assert read_folder(tmp_path).digest != old_digest()


def test_large_images_come_in_small_batches(tmp_path):
    for index in range(12):
        save(tmp_path / f"{index}.png")
    sizes = [(len(batch), batch.nbytes) for batch in read_folder(tmp_path).batches(range(12), (3, 512, 512))]
    assert sum(count for count, _ in sizes) == 12
    assert max(size for _, size in sizes) <= BATCH_BYTES


def test_the_reader_needs_no_torch():
    code = "import sys, evoseed_ray.core.image_folders; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
