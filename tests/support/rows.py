"""Short ways to write rows and files in tests."""

import json


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def present(rows):
    """Each row without its null columns."""
    return [{key: value for key, value in row.items() if value is not None} for row in rows]


def targets(batch, index=0):
    return [label for label in batch["labels"][index].tolist() if label != -100]


def target_runs(tokenizer, labels):
    """The text of each unbroken run of targets."""
    runs = [[]]
    for label in labels:
        runs.append([]) if label == -100 else runs[-1].append(label)
    return [tokenizer.decode(run) for run in runs if run]


def write_in_form(form, folder, records):
    """Save `records` in one of `FILE_FORMS`, with pandas where it has that form, and return the source."""
    import pandas as pd
    from datasets import Dataset

    frame = pd.DataFrame(records)
    path = folder / f"records.{form.rpartition(' ')[2]}"
    if form == "jsonl":
        write_jsonl(path, records)
    elif form == "csv":
        frame.to_csv(path, index=False)
    elif form == "parquet":
        frame.to_parquet(path)
    elif form == "pandas json":
        frame.to_json(path)
    else:
        return Dataset.from_pandas(frame)
    return path


FILE_FORMS = ("jsonl", "csv", "parquet", "pandas json", "dataset")
