import numpy as np
import pytest
from matplotlib.colors import to_hex
from PIL import Image

from cibext.vqa._audit import plots

AWKWARD = r"_cost $\nonsense{$"


def test_the_best_region_is_magenta_and_the_second_green():
    boxes = np.array([[0, 0, 0.1, 0.1], [0.2, 0.2, 0.5, 0.6], [0.6, 0.1, 0.9, 0.3]])
    figure = plots.attended_regions(
        {"run": [plots.Attended(Image.new("RGB", (8, 4)), AWKWARD, "", boxes, [0.1, 0.3, 0.6, 0])]}
    )
    drawn = {to_hex(patch.get_edgecolor()): patch.get_bbox().extents.tolist() for patch in figure.axes[0].patches}
    assert drawn == {"#ff00ff": pytest.approx(boxes[2]), "#32cd32": pytest.approx(boxes[1])}
    figure.draw_without_rendering()


def test_seeds_of_one_beta_are_averaged():
    baseline, means = (
        plots.score_against_beta([(None, 1), (0, 3), (0.1, 5), (0.1, 7), (0.01, 4)], "x").axes[0].lines[:2]
    )
    assert (list(baseline.get_ydata()), means.get_xydata().tolist()) == ([2, 2], [[0.01, 4], [0.1, 6]])


def test_answer_shares_add_up_and_answers_stay_text():
    figure = plots.answer_distributions({"how": {"true": [AWKWARD] * 3 + ["b"], "model": ["c", AWKWARD]}}, shown=1)
    assert [patch.get_width() for patch in figure.axes[0].patches] == [75, 50, 25, 50]
    assert figure.axes[0].get_legend().get_texts()[0].get_text().split() == ["_cost", r"\$\nonsense{\$"]
    figure.draw_without_rendering()
