"""Small made-up files in each benchmark's layout."""

import base64
import json

import numpy as np


def write(path, value):
    path.write_text(json.dumps(value))
    return path


def asked(question_id, image_id, text="what is it?", **more):
    return {"question_id": question_id, "image_id": image_id, "question": text, **more}


def answered(question_id, image_id, answers, **more):
    answers = [answers] * 10 if isinstance(answers, str) else answers
    votes = [{"answer": answer, "answer_id": i + 1} for i, answer in enumerate(answers)]
    return {"question_id": question_id, "image_id": image_id, "answer_type": "other", "answers": votes, **more}


def regions(seed, count=3, dim=5):
    """Features, and pixel boxes that fit a 640 x 200 image only that way round."""
    rng = np.random.default_rng(seed)
    boxes = np.concatenate([rng.uniform(0, 90, (count, 2)), rng.uniform([400, 100], [640, 200], (count, 2))], axis=1)
    return rng.normal(size=(count, dim)).astype("<f4"), boxes.astype("<f4")


def tsv_line(name, features, boxes, columns=6):
    def cell(array):
        return base64.b64encode(array.tobytes()).decode()

    count = len(features)
    objects = [cell(np.zeros(count, dtype)) for dtype in ("<i8", "<f4", "<i8", "<f4")]
    head = [640, 200] if columns == 6 else [200, 640, *objects]
    return "\t".join(map(str, [name, *head, count, cell(boxes), cell(features)])) + "\r\n"
