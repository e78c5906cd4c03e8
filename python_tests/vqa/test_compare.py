"""Intervals and tests, against simulations with a known truth, and `cibext compare`."""

import json

import numpy as np
import pytest
from scipy import special, stats

from cibext.vqa._audit import intervals

from .files import write

IMAGES = np.repeat(np.arange(150), 4)


def runs(rng, count, hardness, *, by_seed, gain=0.0, luck=0.0):
    """Right and wrong answers of one way to train, which suits some images better than others do."""
    suits = rng.normal(0, 1, 150)[IMAGES]
    chance = special.expit(hardness + suits + gain + luck + rng.normal(0, by_seed, (count, 1)))
    return (rng.random((count, 150))[:, IMAGES] < chance).astype(float)  # an image's questions fail together


def alarms(counts, by_seed, *, gain=0.0, paired=False, images=IMAGES, trials=600):
    rng, found = np.random.default_rng(0), []
    for _ in range(trials):
        hardness, luck = rng.normal(0.5, 1.5, 150)[IMAGES], rng.normal(0, 0.5, (counts[0], 1)) if paired else 0
        sides = (
            runs(rng, n, hardness, by_seed=by_seed, gain=g, luck=luck) for n, g in zip(counts, (0, gain), strict=True)
        )
        result = intervals.difference(*sides, images, paired=paired)
        found.append(result["p_value"] < 0.05)
        assert found[-1] == (result["interval"][0] * result["interval"][1] > 0)
    return np.mean(found)


@pytest.mark.parametrize(
    ("counts", "by_seed", "paired"),
    [((1, 1), 0, False), ((3, 3), 0, False), ((3, 3), 0.3, False), ((5, 5), 0.6, False), ((5, 5), 0.3, True)],
)
def test_about_one_alarm_in_twenty_is_false(counts, by_seed, paired):
    assert 0.025 <= alarms(counts, by_seed, paired=paired) <= 0.075  # 5% ± 2.8 standard errors


def test_the_simulation_fools_a_test_over_questions_and_a_real_gain_is_found():
    assert alarms((1, 1), 0, images=np.arange(600), trials=200) > 0.2
    assert alarms((5, 5), 0.1, gain=0.8, trials=200) > 0.9


def test_one_question_an_image_and_one_run_is_the_paired_t_test():
    first, second = np.random.default_rng(0).random((2, 80)) < [[0.5], [0.7]]
    found = intervals.difference(first * 1.0, second * 1.0, np.arange(80))
    expected = stats.ttest_rel(second * 100.0, first * 100.0)
    assert [found["p_value"], *found["interval"]] == pytest.approx([expected.pvalue, *expected.confidence_interval()])


def test_runs_that_differ_by_a_constant_give_welchs_test_and_a_lone_run_borrows_their_spread():
    first, second, images = [0.5, 0.52, 0.57], [0.6, 0.61, 0.7, 0.66], np.arange(40)
    sides = [np.repeat(np.array(side)[:, None], 40, 1) for side in (first, second)]
    assert intervals.difference(*sides, images)["p_value"] == pytest.approx(
        stats.ttest_ind(first, second, equal_var=False).pvalue
    )
    assert intervals.difference(sides[0][:1], sides[1], images)["p_value"] == pytest.approx(
        2 * stats.t.sf((np.mean(second) - 0.5) / np.std(second, ddof=1) / 1.25**0.5, 3)
    )


def test_a_few_images_prove_nothing():
    zeros, ones = np.zeros(300), np.ones(300)
    for count, p_value in (1, 1), (3, 0.25):
        found = intervals.difference(zeros, ones, np.arange(300) % count)
        assert found["p_value"] == p_value and found["interval"][0] <= 0
    assert intervals.accuracy(ones, np.arange(300) % 3)["interval"][0] < 10


@pytest.mark.parametrize("level", [0, 4])
def test_an_accuracys_interval_covers_the_truth(level):
    rng = np.random.default_rng(0)
    truth = 100 * stats.norm.expect(lambda x: special.expit(level + 2 * x))
    draws = (rng.random(600) < special.expit(rng.normal(level, 2, 150))[IMAGES] for _ in range(400))
    found = np.array([intervals.accuracy(draw * 1.0, IMAGES)["interval"] for draw in draws])
    assert 0.93 <= np.mean((found[:, 0] < truth) & (truth < found[:, 1])) <= 0.985


@pytest.mark.parametrize("count", [4, 300])
def test_a_tie_leaves_room_for_the_images_that_were_not_seen(count):
    """With that share of images on which they differ, none is among these one time in forty."""
    ones, images = np.ones(count), np.arange(count)
    low, high = intervals.difference(ones, ones, images)["interval"]
    assert low == -high and stats.binom.pmf(0, count, high / 100) == pytest.approx(0.025)
    one_differs = intervals.difference(ones, (images > 0) * 1.0, images)["interval"]
    assert one_differs[1] - one_differs[0] >= high - low


def test_a_gain_on_every_image_has_an_interval_too():
    low, high = intervals.difference(np.zeros(8), np.ones(8), np.arange(8))["interval"]
    assert high == 100 and low == pytest.approx(100 * (2 * 0.025 ** (1 / 8) - 1))


def test_holm():
    assert intervals.holm({"a": 0.04, "b": 0.01, "c": 0.03}) == pytest.approx({"a": 0.06, "b": 0.03, "c": 0.06})


@pytest.fixture
def files(tmp_path):
    """Questions about 100 test images, and results that are right on the first so many."""
    rows = [{"id": i, "image": f"{i // 2}.png", "question": "?", "answer": "yes"} for i in range(210)]
    write(tmp_path / "q.json", [row | {"split": "test" if row["id"] < 200 else "train"} for row in rows])

    def results(right):
        answers = [{"question_id": i, "answer": "yes" if i < 2 * right else "no"} for i in reversed(range(200))]
        return write(tmp_path / f"{right}.json", answers)

    return lambda base, other: [
        *("compare", "--annotations", tmp_path / "q.json"),
        *("--baseline", *map(results, base), "--predictions", *map(results, other)),
    ]


def test_the_command(cli, files):
    result = json.loads(cli(*files([50, 52], [70, 71, 75]), "--json").splitlines()[0])
    assert result["difference"] == pytest.approx(21) and 0 < result["interval"][0] < 21 and result["p_value"] < 0.001
    assert (result["baseline"]["runs"], result["questions"], result["images"]) == ([50, 52], 200, 100)
    assert cli(*files([70], [50])).startswith("The predictions are worse")
    assert "two models, not two ways" in cli(*files([70], [50]))
    wide = files([10, 50, 80], [25, 65, 95])
    assert "within noise" in cli(*wide) and "are better" in cli(*wide, "--same-seeds")


def test_the_command_names_what_does_not_fit(cli, files, tmp_path):
    assert "as many" in cli(*files([1, 2], [3]), "--same-seeds", status=2)
    assert "listed twice" in cli(*files([1, 1], [3]), status=2)
    short = write(tmp_path / "short.json", [{"question_id": 0, "answer": "yes"}])
    said = cli(*files([1], [3]), short, status=2)
    assert "short.json" in said and "199 missing" in said and "--allow-missing" in said
    assert "199 questions have no prediction" in cli(*files([1], [3]), short, "--allow-missing")


def test_a_difference_that_spelling_makes_needs_a_metric_by_name(cli, files, tmp_path):
    def rewritten(right, spell):
        rows = json.loads((tmp_path / f"{right}.json").read_text())
        write(tmp_path / f"{right}.json", [row | {"answer": spell(row)} for row in rows])

    words = files([50], [56])
    rewritten(50, lambda row: row["answer"].capitalize() + "." * (row["question_id"] < 20))
    said = cli(*words, status=2)
    assert "+16.00 points under --metric exact and +6.00 under --metric normalized" in said
    assert "+6.00 points" in cli(*words, "--metric", "normalized")
    said = cli(*words, "--metric", "exact")
    assert "+16.00 points" in said and "50.json: spelling" in said and "--metric normalized gives 50.00" in said
    rewritten(56, lambda row: "<think>It is" if row["question_id"] < 2 else row["answer"])
    assert "56.json: 2 replies end inside their thinking" in cli(*words, "--metric", "normalized")
