"""VQA-Med 2019 (Ben Abacha et al., CLEF 2019 Working Notes; CC BY 4.0) for the fine-tuning examples."""

from pathlib import Path

from _vqa_rad import Question

from cibext.vqa import read_questions


def read_vqa_med(folder: Path) -> tuple[list[Question], list[Question]]:
    """The training and validation questions in a folder that holds images/ and questions.csv.

    The file's columns are image, question, answer and split. Of alternative answers, joined by #, the first is kept.
    """
    file = folder / "questions.csv"
    try:
        records = read_questions(file)
    except (ValueError, OSError) as error:
        raise SystemExit(str(error)) from error
    parts: dict[str | None, list[Question]] = {"train": [], "val": []}
    for record in records:
        if record.split not in parts:
            continue
        image = folder / "images" / str(record.image_id)
        if not image.is_file():
            raise SystemExit(f"{file} names the image {image}, which is missing.")
        if not (record.text and record.answers):
            raise SystemExit(f"{file} has a row for {record.image_id} without a question or an answer.")
        parts[record.split].append(Question(image, record.text, record.answers[0].partition("#")[0].strip()))
    if not all(parts.values()):
        raise SystemExit(f"{file} must hold questions of the splits train and val.")
    return parts["train"], parts["val"]
