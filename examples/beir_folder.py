"""Reads a test collection in BEIR's layout: corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv."""

import csv
import json
from pathlib import Path
from typing import NamedTuple

Texts = dict[str, str]
Judgements = dict[str, dict[str, int]]


class Collection(NamedTuple):
    documents: Texts
    queries: Texts
    judgements: Judgements


def read_collection(folder: Path, split: str = "test") -> Collection:
    """The folder's documents, and those of its queries that `split` has judgements for."""
    documents = _read_texts(folder / "corpus.jsonl")
    queries = _read_texts(folder / "queries.jsonl")
    judgements = _read_judgements(folder / "qrels" / f"{split}.tsv")
    if unknown := judgements.keys() - queries.keys():
        raise ValueError(f"qrels/{split}.tsv judges query {min(unknown)!r}, which has no text")
    if not documents or not judgements:
        raise ValueError(f"{folder} has no documents or no judgements")
    return Collection(documents, {name: queries[name] for name in judgements}, judgements)


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: save it as UTF-8 ({error})") from error


def _read_texts(path: Path) -> Texts:
    texts: Texts = {}
    for number, line in enumerate(_read_lines(path), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            name, text = str(record["_id"]), f"{record.get('title') or ''} {record['text'] or ''}"
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f'{path}, line {number}: expected a JSON object with "_id" and "text"'
            ) from error
        if name in texts:
            raise ValueError(f"{path}, line {number}: the id {name!r} appears twice")
        texts[name] = text.strip()
    return texts


def _read_judgements(path: Path) -> Judgements:
    judgements: Judgements = {}
    rows = csv.DictReader(filter(str.strip, _read_lines(path)), delimiter="\t")
    rows.fieldnames = [name.strip().lower() for name in rows.fieldnames or ()]
    for row in rows:
        try:
            query, document = row["query-id"].strip(), row["corpus-id"].strip()
            score = float(row["score"])  # tables often write 1 as 1.0
            if not score.is_integer():
                raise ValueError
            judgements.setdefault(query, {})[document] = int(score)
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{path}: expected tab-separated columns query-id, corpus-id and a whole-number "
                f"score under a header of those names, got {row}"
            ) from error
    return judgements
