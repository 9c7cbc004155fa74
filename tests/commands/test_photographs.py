"""Runs that start from photographs, on the embedded models. The photographs are digits from Pillow's own font."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from conftest import TOYS, rows
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from pretend_cuda import pretend_cuda

from evoseed_ray import attack, load_classifier, load_generator, load_results, run
from evoseed_ray.commands.plan import plan
from evoseed_ray.core.class_matching import CIFAR10, numbered
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.images import from_png, to_pixels
from evoseed_ray.core.outcomes import change
from evoseed_ray.core.photograph_classes import folder_labels
from evoseed_ray.core.photographs import MISCLASSIFIED, NOT_REPRODUCED, in_turn
from evoseed_ray.core.specs import Search
from evoseed_ray.models.generator import ImageGenerator
from evoseed_ray.models.inversion import MAX_ROUNDS, invert
from evoseed_ray.report.compare import compare
from evoseed_ray.report.published import Published
from evoseed_ray.scoring.verify import verify
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.run_folder import RunFolder

QUICK = {"strategies": "randseed", "population": 2, "generations": 1, "precision": "float32"}
FILES = ["0/a.png", "3/a.png", "7/a.png", "0/b.png", "3/b.png", "7/b.png"]


def digit(text, size=64):
    picture = Image.new("L", (64, 64))
    ImageDraw.Draw(picture).text((32, 32), text, 255, ImageFont.load_default(size), "mm", stroke_width=1)
    return picture.resize((16, 16))


def make_folder(folder):
    """3/b.png shows another digit, and 7/b.png has a fine pattern that the generator cannot draw."""
    pattern = np.maximum(np.asarray(digit("7")), np.indices((16, 16)).sum(0) % 2 * 50).astype(np.uint8)
    pictures = [digit("0"), digit("3"), digit("7"), digit("0", 60), digit("4"), Image.fromarray(pattern)]
    for name, picture in zip(FILES, pictures, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(folder / name)
    return folder


def job(folder, **changes):
    models = {"generators": "mini-vp", "classifiers": "mini-standard", "runtime": {"workers": 0}}
    return QUICK | models | {"starts": str(folder)} | changes


@pytest.fixture
def photos(tmp_path):
    return make_folder(tmp_path / "photos")


@pytest.fixture(scope="module")
def _finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("photographs")
    return root, run(job(make_folder(root / "photos"), eps=[0.1, 0.3]), root / "run", report=True)


@pytest.fixture
def out(_finished, tmp_path):
    return shutil.copytree(_finished[0] / "run", tmp_path / "run")


@pytest.fixture(scope="module")
def models():
    return load_generator("mini-vp", precision="float32"), load_classifier("mini-standard", precision="float32")


@pytest.mark.slow
def test_rows_name_their_photograph_and_the_others_are_counted_apart(_finished, out):
    root, status = _finished
    stored, lost = rows(out), rows(out, "no_start")
    assert (status.total("attacks"), status.unfinished) == (12, 0)
    assert set(zip(stored["index"], stored.photograph, strict=True)) == set(enumerate(FILES[:4]))
    for row in stored.itertuples():
        photograph = np.asarray(Image.open(root / "photos" / row.photograph))[None]
        assert row.start_error == change(photograph, to_pixels(from_png(row.start_image))) <= 4
        assert row.label == row.condition == int(row.photograph[0])
        assert (row.network_calls - 9 * row.generator_calls) in range(17, 17 * MAX_ROUNDS + 1, 17)
    assert stored.groupby("index").start_id.nunique().eq(1).all()
    assert dict(zip(lost.photograph, lost.reason, strict=True)) == {"3/b.png": MISCLASSIFIED, "7/b.png": NOT_REPRODUCED}
    report = (out / "report.html").read_text()
    for text in (str(status), report):
        assert f"{MISCLASSIFIED}: 2, {NOT_REPRODUCED}: 2" in text
    assert str(root) not in report
    assert pd.read_csv(out / "tables/table1.csv").accuracy[0] == pytest.approx(5 / 6, abs=1e-3)
    assert load_results(out).judge_start_agrees.count() == 8
    assert "0 attacks have no equal start" in compare(RunFolder(out), RunFolder(out), ["eps=0.1"], ["eps=0.3"])


@pytest.mark.slow
def test_later_cells_get_the_same_seeds_without_the_folder(out, tmp_path, monkeypatch):
    monkeypatch.setattr("evoseed_ray.engine.photographs.invert", None)
    gone, drafted = tmp_path / "gone", {"strategy": "randseed", "draft": True}
    renamed = {"model": "mini-vp", "name": "digits"}
    run(job(gone, generators=renamed, classifiers="mini-l2", strategies=drafted), out)
    stored = rows(out)
    assert stored.cell.nunique() == 3
    assert stored.groupby("index").start_id.nunique().eq(1).all()
    assert verify(out, 0) == f"All {len(stored)} rows hold."
    with pytest.raises(EvoSeedError, match=r"folder is gone, and the run has no seed for 0/a\.png"):
        run(job(gone, generators="mini-ve", check_accuracy=False), out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda photos: digit("0", 50).save(photos / "0/b.png"), "1 changed, such as 0/b.png"),
        (lambda photos: (photos / "7/b.png").unlink(), "1 removed, such as 7/b.png"),
        (lambda photos: digit("0").save(photos / "0/c.png"), "1 added, such as 0/c.png"),
        (lambda photos: (photos / "3/b.png").rename(photos / "0/c.png"), "1 removed, such as 3/b.png; 1 added"),
    ],
)
def test_other_photographs_never_mix_a_run(out, photos, edit, message):
    edit(photos)
    with pytest.raises(EvoSeedError, match=message):
        run(job(photos), out)
    with pytest.raises(EvoSeedError, match="made with photographs as its starts"):
        run(job(photos, starts=None), out)


@pytest.mark.slow
@pytest.mark.parametrize("column", ["start_error", "photograph", "start_seed"])
def test_verify_notices_a_wrong_start(out, column):
    block = min((out / "attacks").iterdir())
    table = pq.read_table(block)
    values = table[column].to_pylist()
    values[0] = values[3]
    field = table.schema.field(column)
    pq.write_table(table.set_column(table.schema.names.index(column), field, pa.array(values, field.type)), block)
    with pytest.raises(EvoSeedError, match="1 of 8 rows fail"):
        verify(out, 0)


@pytest.mark.slow
def test_the_paper_has_no_values_for_photographs(out):
    manifest = Manifest.load(RunFolder(out))
    manifest.generators["mini-vp"].ref, manifest.search = "edm-vp", Search()
    assert Published(manifest).value("frechet", "mini-vp") > 0
    manifest.search = Search(starts="digest")
    assert np.isnan(Published(manifest).value("frechet", "mini-vp"))


@pytest.mark.slow
def test_an_unconditional_generator_has_true_labels_also_on_a_gpu(photos, tmp_path):
    tiny = pytest.importorskip("models.tiny_pipelines")
    pipeline = tiny.pixel(in_channels=1, out_channels=1)
    for tensor in pipeline.unet.conv_out.parameters():  # an untrained network can be reversed only if it does little
        tensor.data *= 1e-4
    pipeline.save_pretrained(tmp_path / "ddpm")
    generator = {"model": f"diffusers:{tmp_path / 'ddpm'}", "steps": 2, "sampler": "heun"}
    settings = {"generators": generator, "precision": "auto", "eps": [0.1, 0.2]}
    with pretend_cuda() as layers:
        run(job(photos, **settings, runtime={"workers": 0, "device": "cuda"}), tmp_path / "run", report=True)
    assert {device for device, _ in layers} == {"cuda"}
    stored = pd.concat([rows(tmp_path / "run"), rows(tmp_path / "run", "no_start")])
    assert list(stored.label_name) == [name[0] for name in stored.photograph]
    assert set(stored.condition.dropna()) == {-1}
    report = (tmp_path / "run/report.html").read_text()
    assert "mini-standard is right on 5 of 6 photographs" in report
    assert "Accuracy was not checked" not in report and "own answer on the start image" not in report
    assert "hold" in verify(tmp_path / "run", 0)


@pytest.mark.slow
def test_plan_and_drafts(photos, tmp_path):
    settings = {"generators": {"model": "mini-vp", "steps": 9}, "strategies": "gradient", "generations": 3}
    run(job(photos, **settings, attacks=1, eps=[0.2, 0.3]), tmp_path / "run")
    assert (rows(tmp_path / "run").drafts > 0).all()
    text = plan(job(photos, attacks=2))
    assert "right on 5 of 6 photographs" in text and "reproduced 2 of 2 trial photographs" in text


def test_bad_jobs_are_refused(photos, tmp_path):
    with pytest.raises(EvoSeedError, match=r"generator .*bands runs its own sampler"):
        run(job(photos, generators=f"{TOYS}:bands", classifiers=f"{TOYS}:weak"), tmp_path / "run")
    with pytest.raises(EvoSeedError, match="no such file"):
        run(job(tmp_path / "nowhere"), tmp_path / "run")
    digit("0").save(photos / "loose.png")
    with pytest.raises(EvoSeedError, match=r"loose\.png has no label"):
        run(job(photos), tmp_path / "run")


def test_subfolders_are_matched_to_classes():
    def labels(folders, names=CIFAR10, attacked=range(12), **settings):
        return folder_labels(folders, names, (), attacked, Search(**settings))

    assert labels(["Ship", "cat"]) == {"Ship": 8, "cat": 3}
    assert labels(sorted(numbered(12)), numbered(12)) == {str(label): label for label in range(12)}
    assert labels(["cat", "dog"], numbered(2)) == {"cat": 0, "dog": 1}
    assert labels(["cat", "dog"], attacked=[3], target="dog") == {"cat": 3}
    assert labels(["cat", "yak"], classes=("cat",)) == {"cat": 3}
    with pytest.raises(EvoSeedError, match="'yak' is not among the classifier's 10 classes"):
        labels(["cat", "yak"])
    with pytest.raises(EvoSeedError, match="does not draw the photographs' class 'dog'"):
        labels(["cat", "dog"], attacked=[3])


@given(st.lists(st.integers(0, 4)))
def test_no_class_gets_ahead_of_another_that_has_photographs_left(classes):
    order = in_turn(classes, range(4))
    assert sorted(order) == [place for place, name in enumerate(classes) if name < 4]
    turns = [classes[:place].count(classes[place]) for place in order]
    assert turns == sorted(turns)


def test_refining_mends_what_the_backward_pass_misses(models):
    images = torch.tensor(np.stack([digit("0"), digit("3")]))[:, None] / 255
    plain, refined = (invert(models[0], images, torch.tensor([0, 3]), goal) for goal in (255, 2))
    assert plain.calls.tolist() == [17, 17]
    assert refined.errors.max() <= 2 < plain.errors.min()


@pytest.mark.slow
def test_a_latent_generator_needs_its_encoder():
    generator = load_generator(pytest.importorskip("models.tiny_pipelines").dit(), steps=2, precision="float32")
    images, labels = torch.rand(2, 3, 16, 16), torch.tensor([0, 1])
    found = invert(generator, images, labels, 255)
    errors = 255 * (generator.exact(found.seeds, labels) - images).flatten(1).square().mean(1).sqrt()
    assert torch.allclose(found.errors, errors, atol=0.05) and found.calls.tolist() == [8, 8]
    without = replace(generator.model, sample=replace(generator.model.sample, encoder=None))
    with pytest.raises(EvoSeedError, match="latent generator mine has no encoder"):
        invert(ImageGenerator(without, generator.compute, name="mine"), images, labels)


@pytest.mark.slow
def test_attack_takes_a_folder_and_every_form_of_a_batch(models, photos):
    def starts(**given):
        settings = {"strategy": "randseed", "population": 2, "generations": 1, "max_start_error": 20}
        return [(one.photograph, one.start_id) for one in attack(*models, progress=False, **settings, **given)]

    pictures = [digit("0"), digit("3")]
    pixels, (names, ids) = np.stack(pictures), zip(*starts(starts=photos, attacks=2), strict=True)
    assert list(names) == FILES[:2]
    forms = [
        (pictures, ["0", "3"]),
        (pixels[..., None].repeat(3, 3), np.array([0, 3])),
        (torch.tensor(pixels)[:, None] / 255, torch.tensor([0, 3])),
    ]
    for images, labels in forms:
        assert starts(images=images, labels=labels) == [("images[0]", ids[0]), ("images[1]", ids[1])]
    with pytest.raises(EvoSeedError, match=f"no photograph gave a start .{MISCLASSIFIED}: 2"):
        starts(images=pictures, labels=[3, 0])
    with pytest.raises(EvoSeedError, match="right on 0 of 8 photographs"):
        starts(images=pictures * 4, labels=[3, 0] * 4)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (np.full((1, 1, 16, 16), 200.0), [0], "floats must be from 0 to 1"),
        (np.full((1, 1, 16, 16), -1.0), [0], "before any normalisation"),
        (np.full((1, 1, 16, 16), np.nan), [0], "spans nan"),
        (np.zeros((1, 5, 16, 16)), [0], r"has the shape \(5, 16, 16\)"),
        (np.zeros((1, 256)), [0], r"has the shape \(256,\)"),
        (np.zeros((3, 16, 16)), [0], "each image needs one label"),
        (np.zeros((1, 16, 16)), None, "labels must be a list"),
        ("photos", [0], "use starts=FOLDER"),
        (np.zeros((1, 16, 16)), [10], "an index from 0 to 9"),
        (np.zeros((1, 16, 16)), [0.5], "an index from 0 to 9"),
        (np.zeros((1, 16, 16)), ["cat"], "cat"),
    ],
)
def test_a_bad_batch_gets_a_clear_error(models, images, labels, message):
    with pytest.raises(EvoSeedError, match=message):
        attack(*models, images=images, labels=labels)
