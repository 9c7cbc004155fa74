import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from conftest import TOYS, rows, toy_job
from PIL import Image
from scipy import linalg, ndimage

from evoseed_ray import load_classifier, load_results, run
from evoseed_ray.core.images import from_png
from evoseed_ray.models.adapters.mini import tensors
from evoseed_ray.report.results import Results
from evoseed_ray.scoring.run import score
from evoseed_ray.storage.run_folder import RunFolder


@pytest.mark.slow
def test_a_generator_that_changes_class_fools_the_classifier_but_not_the_judge(tmp_path):
    models = {"generators": f"{TOYS}:fickle", "classifiers": f"{TOYS}:strong", "score": {"judge": f"{TOYS}:judge"}}
    run(toy_job(**models, attacks=30), tmp_path, report=True)
    (row,) = pd.read_csv(tmp_path / "tables/success.csv").to_dict("records")
    assert (row["raw"], row["judged"], row["judged n"]) == (1, 0, 30)


@pytest.mark.slow
def test_where_the_picture_keeps_its_class_both_rates_are_the_same(tmp_path):
    run(toy_job(eps=0.8, score={"judge": f"{TOYS}:judge"}), tmp_path, report=True)
    results = load_results(tmp_path)
    assert results.valid.sum() == results.success.sum() > 0


@pytest.mark.slow
def test_a_model_does_not_judge_attacks_on_itself(tmp_path):
    run(toy_job(score={"judge": "toys:weak"}), tmp_path, report=True)
    assert load_results(tmp_path).valid.count() == 0
    assert "cannot judge attacks on itself" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_transfer_to_the_attacked_model_is_the_success_itself(mini_run):
    results = Results.load(RunFolder(mini_run))
    for name, own in results.attacks.groupby("classifier"):
        assert list(results.transfer[name][own.index]) == list(own.success)


@pytest.mark.slow
def test_ssim_is_wangs(mini_run):
    row = load_results(mini_run).iloc[0]
    x, y = (from_png(png)[0].astype(float) for png in (row.start_image, row.image))
    mx, my, xx, yy, xy = (ndimage.gaussian_filter(v, 1.5, radius=5)[5:-5, 5:-5] for v in (x, y, x * x, y * y, x * y))
    above = (2 * mx * my + 0.01**2) * (2 * (xy - mx * my) + 0.03**2)
    assert row.ssim == pytest.approx((above / ((mx**2 + my**2 + 0.01**2) * (xx - mx**2 + yy - my**2 + 0.03**2))).mean())


@pytest.mark.slow
def test_the_frechet_distance_is_that_of_the_judges_features(mini_run):
    results, stored = Results.load(RunFolder(mini_run)), rows(mini_run)
    cell = stored[stored.cell == stored.cell[0]]
    images = torch.from_numpy(np.stack([from_png(png) for png in cell.image]))
    ours = load_classifier("mini-judge").reader.model.features(images * 2 - 1).detach().double().numpy()
    real = tensors("mini-reference")["features"].double().numpy()
    a, b = np.cov(ours.T), np.cov(real.T)
    wanted = ((ours.mean(0) - real.mean(0)) ** 2).sum() + np.trace(a + b - 2 * linalg.sqrtm(a @ b).real)
    (found,) = results.quality.query("cell == @cell.cell.iloc[0] and images == 'final'").itertuples()
    assert (found.frechet, found.n, found.reference_n) == (pytest.approx(wanted, rel=1e-3), 8, 1000)


@pytest.mark.slow
def test_scoring_resumes_and_takes_further_classifiers(mini_run, evoseed):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in mini_run.glob("scores/*/*.parquet")}

    before = stamps()
    assert evoseed("score", mini_run, "--workers=0", "--classifier=mini-l2")[0] == 0
    assert before.items() < stamps().items()
    run("demo", mini_run, settings=["attacks=9", "generations=2", "runtime.workers=0"])
    assert Results.load(RunFolder(mini_run)).quality.empty  # its n is out of date
    score(mini_run, workers=0)
    results = Results.load(RunFolder(mini_run))
    assert results.transfer.count().to_dict() == {"mini-standard": 54, "mini-linf": 54, "mini-l2": 54}
    assert set(results.quality.query("images == 'final'").n) == {9}


@pytest.mark.slow
def test_a_judge_that_changed_judges_again(tmp_path):
    file = Path(shutil.copy(TOYS, tmp_path / "judges.py"))
    run(toy_job(score={"judge": f"{file}:judge"}), tmp_path / "run", report=True)
    assert load_results(tmp_path / "run").judge_start_agrees.all()
    file.write_text(file.read_text().replace("gain=10", "gain=-10"))
    score(tmp_path / "run", workers=0)
    assert not load_results(tmp_path / "run").judge_start_agrees.any()


@pytest.mark.slow
def test_a_score_that_cannot_be_had_costs_no_other(mini_run, evoseed, offline, monkeypatch):
    shutil.rmtree(mini_run / "scores")
    monkeypatch.setattr("evoseed_ray.models.downloads.BACKOFF_SECONDS", (), raising=False)
    code, _, errors = evoseed("score", mini_run, "--workers=0", "--features=inception", "--reference=cifar10")
    assert code == 1
    assert "weights-inception" in errors
    assert "--features dinov2" in errors
    assert Results.load(RunFolder(mini_run)).quality.empty
    assert load_results(mini_run).judge_agrees.count() == 48


@pytest.mark.slow
def test_inception_gives_torch_fidelitys_own_numbers(tmp_path, monkeypatch):
    """On stand-in weights, in a cache of its own."""
    import torch_fidelity
    from torch_fidelity import feature_extractor_inceptionv3 as inception

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    (weights := tmp_path / "torch/hub/checkpoints" / Path(inception.URL_INCEPTION_V3).name).parent.mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        network = inception.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"])
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), weights)
    (tmp_path / "real").mkdir()
    real = np.random.default_rng(0).integers(256, size=(3, 12, 12), dtype=np.uint8)
    for at, pixels in enumerate(real):
        Image.fromarray(pixels).save(tmp_path / f"real/{at}.png")
    scoring = {"features": "inception", "reference": str(tmp_path / "real"), "judge": f"{TOYS}:judge"}
    run(toy_job(attacks=3, classifiers=f"{TOYS}:strong", score=scoring), tmp_path / "run", report=True)

    class Images(list, torch.utils.data.Dataset):
        pass

    final = [(from_png(png) * 255).round().astype(np.uint8) for png in rows(tmp_path / "run").image]
    inputs = [Images(torch.from_numpy(x).expand(3, 12, 12) for x in images) for images in (final, real)]
    options = {"fid": True, "isc": True, "kid": True, "isc_splits": 1, "kid_subset_size": 3, "save_cpu_ram": True}
    theirs = torch_fidelity.calculate_metrics(input1=inputs[0], input2=inputs[1], cuda=False, cache=False, **options)
    (ours,) = pd.read_csv(tmp_path / "run/tables/quality.csv").to_dict("records")
    wanted = [
        theirs[key] for key in ("frechet_inception_distance", "inception_score_mean", "kernel_inception_distance_mean")
    ]
    assert [ours["FID final"], ours["IS final"], ours["KID final"]] == pytest.approx(wanted, rel=1e-2)


@pytest.mark.slow
def test_verify_passes_a_true_run_and_names_each_row_that_was_tampered_with(mini_run, evoseed):
    assert evoseed("verify", mini_run, "--workers=0")[:2] == (0, "All 48 rows hold.\n")
    block = next(mini_run.glob("attacks/*.parquet"))
    table = pq.read_table(block)
    stored = table.to_pylist()
    stored[0]["seed"][5] = stored[0]["start_seed"][5] + 0.3001
    stored[1]["image"] = stored[7]["image"]
    stored[2]["success"] = not stored[2]["success"]
    stored[3]["prediction"] = (stored[3]["prediction"] + 5) % 10
    stored[4]["start_seed"][0] += 1e-3
    stored[5]["image"] = b"not a picture"
    stored[6]["change"] += 0.5
    pq.write_table(pa.Table.from_pylist(stored, table.schema), block)
    code, _, errors = evoseed("verify", mini_run, "--workers=0")
    assert (code, errors.splitlines()[-1]) == (1, "error: 7 of 48 rows fail")
    faults = dict(line.split(": ", 1) for line in errors.splitlines() if ": " in line)
    wanted = [
        "outside ε",
        "differs from what",
        "success does not",
        "another prediction",
        "its index draws",
        "be read",
        "change is",
    ]
    assert all(text in faults[row["attack_id"]] for row, text in zip(stored, wanted, strict=False))


@pytest.mark.slow
def test_a_model_without_names_follows_the_generators_order_not_the_attacked_ones(tmp_path):
    turned = {"model": f"{TOYS}:wrong", "class_names": ["bottom", "top", "middle"]}
    run(toy_job(classifiers=[turned, f"{TOYS}:strong"], score={"judge": f"{TOYS}:judge"}), tmp_path, report=True)
    results = Results.load(RunFolder(tmp_path))
    assert results.attacks.judge_start_agrees.sum() == 12
    assert (results.transfer.count().sum(), results.transfer.sum().sum()) == (24, 0)


@pytest.mark.slow
def test_a_choice_of_judge_holds_until_it_is_replaced_and_a_slip_does_not(tmp_path, evoseed):
    def judge_after(*options):
        code = evoseed("score", tmp_path, "--workers=0", *options)[0]
        return code, Results.load(RunFolder(tmp_path)).judge_name.rpartition(":")[2]

    run(toy_job(score={"judge": f"{TOYS}:judge"}), tmp_path)
    assert judge_after() == (0, "judge")
    assert judge_after("--judge=toys:strong") == judge_after() == (0, "strong")
    assert judge_after("--judge=typo.py:x") == (1, "strong")
    assert judge_after() == (0, "strong")
    run(toy_job(score={"judge": "toys:judge", "classifiers": "toys:strong"}), tmp_path)
    assert judge_after() == (0, "judge")
    assert "toys:strong" in Results.load(RunFolder(tmp_path)).transfer


@pytest.mark.slow
def test_a_block_that_is_run_again_loses_its_old_scores(mini_run):
    next(mini_run.glob("attacks/*.parquet")).unlink()
    run("demo", mini_run, settings=["attacks=8", "generations=2", "runtime.workers=0"])
    results = Results.load(RunFolder(mini_run))
    assert (len(results.attacks), results.attacks.ssim.count(), results.quality.cell.nunique()) == (48, 40, 5)
