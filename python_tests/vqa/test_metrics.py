import itertools
import json
import random
import subprocess
import sys
from collections import Counter

import pytest

from cibext.cli import main
from cibext.vqa import Prediction, Question, normalize_answer, read_predictions, read_questions, score
from cibext.vqa._data.predictions import write_predictions
from cibext.vqa._scoring import matching
from cibext.vqa._training.targets import listed_spelling, read_answers, soft_targets, sparse_targets

from .files import answered, asked, write


def question(question_id, answers="yes", image_id=1, **more):
    answers = (answers,) * 10 if isinstance(answers, str) else tuple(answers)
    return Question(question_id=question_id, image_id=image_id, answers=answers, **more)


def predicted(questions, answers):
    return [
        Prediction(question_id=q.question_id, image_id=q.image_id, answer=a)
        for q, a in zip(questions, answers, strict=True)
    ]


@pytest.fixture(scope="module")
def sample(shared_data):
    folder = shared_data / "vqa_v2_sample"
    return folder, read_questions(folder / "annotations.json", questions=folder / "questions.json")


@pytest.mark.parametrize("name", ["plain", "capitalised"])
def test_equals_the_official_evaluator_on_every_real_question(sample, name):
    folder, questions = sample
    official = json.loads((folder / f"official_{name}.json").read_text())
    result = score(questions, read_predictions(folder / f"predictions_{name}.json"), per_question=True)
    assert {str(row["question_id"]): round(row["accuracy"], 4) for row in result["per_question"]} == official["evalQA"]
    assert result["accuracy"] == pytest.approx(official["accuracy"]["overall"], abs=5e-5)
    assert result["per_answer_type"] == pytest.approx(official["accuracy"]["perAnswerType"], abs=5.1e-5)
    assert result["per_question_type"] == pytest.approx(official["accuracy"]["perQuestionType"], abs=5.1e-5)


@pytest.mark.parametrize(
    ("name", "metric", "expected"), [("capitalised", "normalized", 87.14), ("plain", "dvqa", 88.45)]
)
def test_named_variants_on_real_questions(sample, name, metric, expected):
    folder, questions = sample
    result = score(questions, read_predictions(folder / f"predictions_{name}.json"), metric=metric)
    assert round(result["accuracy"], 2) == expected


def test_normalisation_has_the_evaluators_quirks():
    cases = {
        **{"3.5": "3.5", "5.": "5", ".5": ".5", "1,000": "1000", "1,2": "12", "t-shirt": "t shirt", "10:30": "10:30"},
        **{"1,000 t-shirt": "1000 tshirt", "a-b - c": "ab c", "red,blue": "red blue", "u.s.a.": "usa", "A": ""},
        **{"none": "0", "dont": "don't", "Im": "im", "somebody'd": "somebodyd", "couldnt've": "couldn't've"},
        **{"shes": "shes", "couldntve": "couldntve", "x" + "." * 33: "x."},
    }
    assert {text: normalize_answer(text) for text in cases} == cases


def test_accuracy_equals_the_literal_leave_one_out_mean():
    rng = random.Random(0)
    for _ in range(200):
        humans = rng.choices("xyz", k=rng.randint(4, 12))
        literal = [min(1, (humans[:i] + humans[i + 1 :]).count("x") / 3) for i in range(len(humans))]
        questions = [question(1, humans)]
        assert score(questions, predicted(questions, "x"))["accuracy"] == pytest.approx(
            100 * sum(literal) / len(humans)
        )


def test_the_default_metric_follows_the_data():
    single, soft = [question(1, ["Left  Lung"])], [question(1, (), soft_scores={"cat": 0.6})]
    assert score(single, predicted(single, ["left lung "]))["accuracy"] == 100
    assert score(soft, predicted(soft, ["cat"]))["accuracy"] == 60
    for questions, metric, message in (
        (soft, "official", "no human answers"),
        ([question(1, ())], None, "no answer to score against"),
    ):
        with pytest.raises(ValueError, match=message):
            score(questions, predicted(questions, "a" * len(questions)), metric=metric)


@pytest.mark.parametrize("metric", [None, "official", "normalized", "dvqa", "exact"])
def test_few_answers_equal_numbers_and_equal_text_score_in_full(metric):
    right = [(["sofa"], "sofa"), (["sofa", "couch"], "couch"), (["sofa"] * 3, "sofa"), ("sofa", "sofa")]
    for gold, answer in ("3.0", "3"), ("0.50", ".5"), ("1000", "1,000"), ("cafe\u0301", "caf\u00e9"):
        right += [([gold], answer), (gold, answer)]
    wrong = [
        (["sofa", "couch"], "bed"),
        (["30"], "3"),
        (["3.5"], "35"),
        (["007"], "7"),
        (["A"], ""),
        (["-3"], "3"),
        (["1.10.0"], "1.1"),
    ]
    questions = [question(i, gold) for i, (gold, _) in enumerate(right + wrong)]
    result = score(questions, predicted(questions, [a for _, a in right + wrong]), metric=metric, per_question=True)
    assert [row["accuracy"] for row in result["per_question"]] == [100] * len(right) + [0] * len(wrong)


def test_points_lost_to_spelling_are_named(tmp_path, cli):
    for answers in ["no"], ["no"] * 10:
        flags = ["--annotations", write(tmp_path / "a.json", [asked(1, 1, answers=answers)]), "--predictions"]
        said = cli("score", *flags, results(tmp_path / "p.json", (1, " No.")))
        assert "accuracy    0.00" in said and "--metric normalized gives 100.00" in said
        assert "accuracy  100.00" in cli("score", *flags, tmp_path / "p.json", "--metric", "normalized")
        assert "normalized" not in cli("score", *flags, results(tmp_path / "p.json", (1, "yes")))


def test_question_types_come_from_the_first_words_where_the_data_has_none():
    texts = ["How many cats?", "how  MANY, roughly?", "What's this?", "这是什么器官？"]
    questions = [
        *(question(i, text=text) for i, text in enumerate(texts)),
        question(9, text="Why?", question_type="own"),
    ]
    types = score(questions, predicted(questions, ["yes", "no", "yes", "yes", "no"]))["per_question_type"]
    assert types == {"how many": 50, "what's this": 100, "这 是": 100, "own": 0}


def test_votes_meet_a_given_list_as_in_the_cib_authors_code(sample):
    folder, questions = sample
    answers = read_answers(folder / "trainval_label2ans.json")
    index = {answer: i for i, answer in enumerate(answers)}
    votes = [Counter(map(normalize_answer, q.answers)) for q in questions]
    theirs = [{index[answer]: min(1, 0.3 * n) for answer, n in row.items() if answer in index} for row in votes]
    assert sparse_targets(questions, answers, listed_spelling(answers, questions)) == theirs
    assert sum(a != b for a, b in zip(sparse_targets(questions, answers), theirs, strict=True)) == 140


def test_a_given_list_keeps_its_own_spelling():
    answers, questions = ["2", "T-Shirt", "none", "0"], [question(1, ["two", "2", "t shirt", "none"])]
    assert sparse_targets(questions, answers, listed_spelling(answers, questions)) == [{0: 0.6, 1: 0.3, 2: 0.3}]
    questions = [question(1, ["2.0"])]
    assert sparse_targets(questions, answers, listed_spelling(answers, questions)) == [{0: 1}]


def test_soft_targets():
    votes = question(1, ["T-shirt"] * 6 + ["top"] * 3 + ["vest"])
    assert soft_targets(votes) == pytest.approx({"t-shirt": 1, "top": 0.9, "vest": 0.3})
    assert soft_targets(votes, thirds=True) == pytest.approx({"t-shirt": 1, "top": 1, "vest": 1 / 3})
    assert soft_targets(question(1, ["Yes"])) == {"yes": 1}


def test_missing_repeated_and_unknown_ids_are_all_reported():
    questions = [question(1), question(2)]
    predictions = [Prediction(question_id=id_, answer="yes") for id_ in (1, "1", 3)]
    with pytest.raises(ValueError, match=r"1 missing \(2\).*1 repeated \(1\).*1 unknown \(3\)"):
        score(questions, predictions)
    result = score(questions, predictions[1:], allow_missing=True, allow_unknown=True)
    assert (result["accuracy"], result["missing"], result["unknown"]) == (50, 1, 1)


def test_consensus_equals_counting_subsets():
    rng, questions, answers, groups = random.Random(1), [], [], []
    for image in range(30):
        groups.append([rng.random() < 0.7 for _ in range(rng.randint(3, 5))])
        for i, right in enumerate(groups[-1]):
            link = {"original_id": 0, "perturbation": "rephrasing"} if i else {}
            questions.append(question(i, ["x"] + ["y"] * 9, image, **link))  # 30% accuracy counts as correct
            answers.append("x" if right else "z")
    result = score(questions, predicted(questions, answers))
    for k in range(1, 5):
        subsets = [list(map(all, itertools.combinations(group, k))) for group in groups if len(group) >= k]
        assert result["consensus"][str(k)] == pytest.approx(100 * sum(sum(s) / len(s) for s in subsets) / len(subsets))
        assert result["consensus_groups"][str(k)] == len(subsets)
    assert result["original_accuracy"] == pytest.approx(sum(group[0] for group in groups))


def run_score(capsys, **flags):
    arguments = [text for name, value in flags.items() for text in ("--" + name.replace("_", "-"), str(value))]
    assert main(["score", *arguments]) == 0
    table = capsys.readouterr().out
    assert main(["score", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out), table


def results(path, *rows):
    return write(path, [dict(zip(("question_id", "answer", "image_id"), row, strict=False)) for row in rows])


def test_p2_pairs_and_merged_groups(tmp_path, capsys):
    perturbed = [
        answered(10, 1, "yes", original_id=1, perturbation="syn"),
        answered(11, 1, "no", original_id=1, perturbation="ant"),
    ]
    result, table = run_score(
        capsys,
        annotations=write(tmp_path / "a.json", {"annotations": perturbed}),
        predictions=results(tmp_path / "p.json", (10, "yes"), (11, "yes")),
        original_annotations=write(tmp_path / "oa.json", [answered(1, 1, "yes"), answered(2, 1, "no")]),
        original_predictions=results(tmp_path / "op.json", (1, "yes"), (2, "yes")),
    )
    assert (result["original_accuracy"], result["perturbed_accuracy"]) == (100, 50)
    assert result["consensus"] == {"1": 75, "2": 50}
    assert result["consensus_merged"] == pytest.approx({"1": 200 / 3, "2": 100 / 3})
    assert result["consensus_per_perturbation"] == {"ant": {"1": 50, "2": 0}, "syn": {"1": 100, "2": 100}}
    assert "CS(2)" in table

    originals = [answered(i, 1, a, original_id=i, perturbation="original") for i, a in ((1, "yes"), (2, "no"))]
    combined, _ = run_score(
        capsys,
        annotations=write(tmp_path / "a.json", {"annotations": originals + perturbed}),
        predictions=results(tmp_path / "p.json", *((id_, "yes") for id_ in (1, 2, 10, 11))),
    )
    assert combined == result | {"questions": 4}


@pytest.mark.parametrize(
    ("benchmark_name", "truth", "guesses", "kinds", "not_both"),
    [
        ("iv-vqa", ("2", "2"), [("2", "2"), ("2", "5"), ("5", "2"), ("5", "5"), ("5", "6")], [20, 20, 20, 0], 80),
        ("cv-vqa", ("3", "2"), [("3", "2"), ("3", "3"), ("5", "4"), ("many", "2"), ("3", "many")], [20, 20, 0, 0], 80),
    ],
)
def test_both_definitions_of_flips(tmp_path, capsys, benchmark_name, truth, guesses, kinds, not_both):
    images = [f"{i:012}_{7:012}" for i in range(6)]  # the last edit has no original
    after = [(i, guess[1], images[i]) for i, guess in enumerate([*guesses, ("", "0")])]
    result, table = run_score(
        capsys,
        benchmark=benchmark_name,
        annotations=write(tmp_path / "a.json", [answered(i, image, truth[1]) for i, image in enumerate(images)]),
        predictions=results(tmp_path / "p.json", *after),
        original_annotations=write(tmp_path / "oa.json", [answered(i, i, truth[0]) for i in range(5)]),
        original_predictions=results(tmp_path / "op.json", *((i, guess[0]) for i, guess in enumerate(guesses))),
    )
    assert list(result["answer_flips_by_kind"].values()) == kinds
    assert (result["answer_flips"], result["not_both_correct"], result["unpaired"]) == (sum(kinds), not_both, 1)
    assert "answer flips" in table


def test_a_repeated_question_id_needs_the_image():
    questions = [question(1, image_id=1), question(1, image_id=2)]
    with pytest.raises(ValueError, match="need an image_id"):
        score(questions, [Prediction(question_id=1, answer="yes")] * 2)
    joined = [Prediction(question_id="1-1", answer="yes"), Prediction(question_id="1-2", answer="no")]
    assert score(questions, joined)["accuracy"] == 50


@pytest.mark.parametrize("same", ["question_id", "image_id", "both"])
def test_matching_looks_at_each_question_a_few_times_whatever_repeats(monkeypatch, same):
    calls, identity = [], matching.identity
    monkeypatch.setattr(matching, "identity", lambda name: calls.append(name) or identity(name))
    questions = [
        question(i * (same == "image_id"), str(i), f"case{i * (same == 'question_id')}/source.jpg", text=f"q{i}")
        for i in range(300)
    ]
    rows = [
        Prediction(question_id=q.question_id, image_id=q.image_id, text=q.text, answer=q.answers[0]) for q in questions
    ]
    assert score(questions, rows[::-1])["accuracy"] == 100
    assert len(calls) <= 5 * len(questions)


def test_vqa_ce_subsets(tmp_path, capsys):
    result, _ = run_score(
        capsys,
        annotations=write(tmp_path / "a.json", [answered(i, 1, "yes") for i in range(5)]),
        questions=write(tmp_path / "q.json", [asked(i, 1) for i in range(5)]),
        predictions=results(tmp_path / "p.json", *enumerate(["yes", "no", "no", "yes", "yes"])),
        counterexamples=write(tmp_path / "c.json", [0, 1]),
        hard=write(tmp_path / "h.json", [2]),
    )
    assert (result["accuracy"], result["subsets"]) == (60, {"counterexamples": 50, "hard": 0, "easy": 100})


def test_vqa_rad_is_scored_on_the_split_that_was_predicted(shared_data, tmp_path, capsys):
    path = shared_data / "vqa_rad" / "VQA_RAD_Dataset_Public.json"
    always_no = results(tmp_path / "p.json", *((q.question_id, "no") for q in read_questions(path, split="test")))
    result, _ = run_score(capsys, annotations=path, predictions=always_no)
    assert (round(result["accuracy"], 1), result["split"], result["consensus_groups"]["2"]) == (29.5, "test", 127)


def test_scoring_needs_no_optional_package(tmp_path):
    arguments = ["score", "--annotations", str(write(tmp_path / "a.json", [answered(1, 1, "yes")]))]
    arguments += ["--predictions", str(results(tmp_path / "p.json", (1, "yes")))]
    blocked = ["accelerate", "h5py", "matplotlib", "PIL", "pyarrow", "datasets", "sklearn", "tqdm", "transformers"]
    code = f"import sys; sys.modules |= dict.fromkeys({blocked}); from cibext.cli import main; exit(main({arguments}))"
    assert "100.00" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("metric", "true", "answer", "expected"),
    [
        ("anls", ["Coca Cola", "Coca Cola Company"], "coca  cola", 1),
        ("anls", ["Coca Cola", "Coca Cola Company"], "CocaCola", 8 / 9),
        ("anls", ["abcd"], "abcx    ", 7 / 8),  # its script counts these spaces in the length
        ("anls", ["kitten"], "sitting", 4 / 7),
        ("anls", ["abcd"], "abxy", 0.5),  # which the official script keeps
        ("anls", ["Coca Cola"], "Cola", 0),
        ("anls", ["a", "b", "c", "d"], "d", 1),
        ("relaxed", ["100"], "105", 1),
        ("relaxed", ["100"], "94.9", 0),
        ("relaxed", ["-20"], "-20.9", 1),
        ("relaxed", ["0.25"], "26%", 1),
        ("relaxed", ["25"], "25%", 0),
        ("relaxed", ["0"], "0.001", 0),
        ("relaxed", ["1000"], "1,020", 1),
        ("relaxed", ["Yes"], "yes", 1),
        ("relaxed", ["Spain"], "Spai", 0),
        ("set", ["knife, fork"], "Fork,knife, fork", 1),
        ("set", ["knife, fork"], "knife", 0),
        ("set", ["knife"], "knife, fork", 0),
        ("set", ["garbage_bin, 2"], "two, garbage bin.", 1),
        ("set", ["1,000"], "000, 1", 0),
    ],
)
def test_the_metrics_of_documents_charts_and_lists(metric, true, answer, expected):
    result = score([question(1, true)], [Prediction(question_id=1, answer=answer)], metric=metric)
    assert result["accuracy"] == pytest.approx(100 * expected)


def test_accepted_spellings_are_told_from_votes(tmp_path):
    def accuracy(*lists):
        path = write(tmp_path / "a.json", [asked(i, i, answers=answers) for i, answers in enumerate(lists)])
        return score(read_questions(path), [Prediction(question_id=i, answer="a") for i in range(len(lists))])[
            "accuracy"
        ]

    assert accuracy(["a"], list("abcd"), list("abcde"), list("aabcd")) == 100
    assert accuracy(list("abcdefghij"), list("abcdefghij")) == pytest.approx(30)
    assert accuracy(["a"], list("abbbbbbbbb")) == pytest.approx(65)


def test_types_that_differ_in_case_are_one():
    questions = [question(i, question_type=kind, answer_type=kind) for i, kind in enumerate(["closed", "CLOSED"])]
    result = score(questions, predicted(questions, ["yes", "no"]))
    assert result["per_question_type"] == result["per_answer_type"] == {"closed": 50}


def test_an_answer_key_needs_no_images(tmp_path, cli):
    key = write(tmp_path / "key.json", [{"id": i, "answer": "B"} for i in range(4)])
    mine = write(tmp_path / "p.json", [{"id": i, "image": "x.png", "answer": "BC"[i % 2]} for i in range(4)])
    assert cli("score", "--annotations", key, "--predictions", mine).endswith("accuracy   50.00\n")
    assert "4 questions about 4 images" in cli(
        "compare", "--annotations", key, "--baseline", mine, "--predictions", mine
    )
    assert "no image is named" in cli("split", "--annotations", key, "--output", tmp_path / "parts.csv", status=2)


def test_text_is_read_as_json_wrote_it_and_matches_its_own_predictions(tmp_path):
    rows = [{"image": 1, "question": f"<image>\nWhat {i}? \ud83d", "answers": r"[ -\pi , 0 ]"} for i in range(2)]
    questions = read_questions(write(tmp_path / "q.json", rows))
    assert (questions[0].text[-1], questions[0].answers) == ("\ufffd", (r"[ -\pi , 0 ]",))
    write_predictions(tmp_path / "p.csv", questions, [rows[0]["answers"], "no"], questions)
    assert score(questions, read_predictions(tmp_path / "p.csv"))["accuracy"] == 50


@pytest.mark.parametrize(
    ("truth", "reply", "right"),
    [
        ("cat", "<think>\nA dog? No.\n</think>\n\ncat", True),
        ("cat", "The prompt opened this.</think> cat", True),
        ("cat", "<think>Hm.</think><answer> cat </answer>", True),
        ("cat", "<think>cat</think>dog", False),
        ("<5", "<5", True),
        *(("B", reply, True) for reply in ("B. The square one", "(B) square", "B) x", "B: x", "**B.** x", "B\nSo.")),
        *(("B", reply, True) for reply in ("The answer is B.", "Answer: (B)", "<think>A. No.</think>B. Yes", "b")),
        ("(B)", "B. The square one", True),
        *(("A", reply, False) for reply in ("A square", "B. A square", "A.M.", "A or B", "Not A.", "A-frame")),
        ("B. King", "B. Jones", False),
    ],
)
@pytest.mark.parametrize("metric", [None, "normalized"])
def test_the_answer_is_read_out_of_a_reply(truth, reply, right, metric):
    assert (
        score([question(1, [truth])], [Prediction(question_id=1, answer=reply)], metric=metric)["accuracy"]
        == 100 * right
    )


def test_replies_that_hold_no_answer_are_counted():
    questions = [question(i, ["B"]) for i in range(5)]
    result = score(questions, predicted(questions, ["<think>B", "The square one", "C. Round", "c", "B"]))
    assert (result["accuracy"], result["unfinished"], result["no_letter"]) == (20, 1, 1)


@pytest.mark.parametrize(("truth", "answer"), [("otto's", "otto 's"), ("red,blue", "redblue")])
def test_normalized_follows_lmms_eval_on_each_benchmark(truth, answer):
    def accuracy(name, metric="normalized"):
        return score([question(1, truth, benchmark=name)], [Prediction(question_id=1, answer=answer)], metric=metric)

    assert [accuracy(name)["accuracy"] for name in ("textvqa", "ok-vqa", "vizwiz", "vqa-v2")] == [100, 100, 100, 0]
    assert (accuracy("textvqa", None)["accuracy"], accuracy("textvqa", "official")["accuracy"]) == (100, 0)


def test_predictions_for_another_data_set_score_nothing_whatever_is_allowed():
    with pytest.raises(ValueError, match="no prediction is for any of the questions"):
        score([question(1)], [Prediction(question_id=2, answer="yes")], allow_missing=True, allow_unknown=True)
