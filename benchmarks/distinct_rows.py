"""The rows of distinct_tokens.py: real ones where their files are given, and seeded stand-ins otherwise.

The files are demo data of hiyouga/LLaMA-Factory. Text is tokenized by SmolLM2's tokenizer, in ChatML, with labels on
the assistant's turns, and cut at 2,048 tokens. To scale it down, each block of k tokens becomes one token, by a hash of
the block. Rows then begin alike for as many blocks as they really did, so the tree of beginnings keeps its proportions.
"""

import csv
import functools
import json
import math
import random
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from distinct_cases import CUT, Case

IGNORED = -100
TOKENS = range(5, 1000)
"""The ids of every row. The smallest vocabulary has them all."""
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS_FILE, CHATS_FILE, TOOLS_FILE = "dpo_en_demo.json", "glaive_toolcall_en_demo.json", "reason_tool_use_demo_50.jsonl"
SHARED_TOKENS = 1536
"""The length of a system prompt or a document, before scaling."""
_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool", "system": "system"}
_STAND_INS = 300

Row = dict[str, list[int]]
"""`input_ids` and `labels`, or for a pair `prompt`, `chosen` and `rejected`."""


class Turn(NamedTuple):
    ids: list[int]
    has_labels: bool


def rows_for(case: Case, data: Path | None, lengths: Path | None) -> list[Row]:
    """Return the rows in the order of training, so that each `case.batch` of them are a step."""
    draw = random.Random(0)
    if case.rows in ("chat", "instructions", "tools"):
        return _mixed_lengths(case.rows, lengths, case.seq, draw)
    if case.rows == "equal":
        rows = [draw.choices(TOKENS, k=case.seq) for _ in range(case.batch * max(case.steps, 8))]
        return [{"input_ids": ids, "labels": ids} for ids in rows]

    source = RealText(data) if data else StandIns(draw)
    block = math.ceil(CUT / case.seq)
    if case.rows == "pairs":
        rows = [_pair(*parts, block) for parts in source.pairs()]
    elif case.rows == "tool-chats":
        rows = [_row([tools, *turns], block) for tools, turns in source.chats()]
    elif case.rows == "system-prompt":
        prompt = source.system_prompt()
        rows = [_row([prompt, *turns], block) for _, turns in source.chats()]
    else:
        count = {"two-documents": 2, "four-documents": 4}[case.rows]
        return _on_documents(source.documents(count), source.questions(), case.batch, block, draw)
    return draw.sample(rows, len(rows))


def length_of(row: Row) -> int:
    """Return the tokens of a row, or of the longer half of a pair."""
    if "prompt" in row:
        return len(row["prompt"]) + max(len(row["chosen"]), len(row["rejected"]))
    return len(row["input_ids"])


def cut_into(rows: list[Any], size: int) -> list[list[Any]]:
    """Return whole groups of `size`, and drop the rest."""
    return [rows[start : start + size] for start in range(0, len(rows) - size + 1, size)]


def _mixed_lengths(name: str, file: Path | None, longest: int, draw: random.Random) -> list[Row]:
    """Random tokens, with the lengths of one set, scaled down until the longest row has `longest`."""
    if file:
        with file.open(newline="") as text:
            own = [line for line in csv.DictReader(text) if line["set"] == name]
        sizes = [(int(line["prompt_tokens"]), int(line["answer_tokens"])) for line in own]
    else:
        draw.seed(name)
        sizes = [(int(draw.lognormvariate(4.5, 1)), int(draw.lognormvariate(5.6, 0.9))) for _ in range(_STAND_INS)]
    scale = min(longest / min(max(map(sum, sizes)), CUT), 1)
    rows = []
    for prompt, answer in sizes:
        length = max(round(scale * min(prompt + answer, CUT)), 3)
        ids = draw.choices(TOKENS, k=length)
        hidden = min(max(round(scale * prompt), 1), length - 1)
        rows.append({"input_ids": ids, "labels": [IGNORED] * hidden + ids[hidden:]})
    return draw.sample(rows, len(rows))


def _on_documents(
    documents: list[Turn], questions: list[list[Turn]], batch: int, block: int, draw: random.Random
) -> list[Row]:
    """Every step has as many questions on each document, in any order."""
    rows = []
    for step in cut_into(draw.sample(questions, len(questions)), batch):
        asked = [_row([documents[number % len(documents)], *turns], block) for number, turns in enumerate(step)]
        rows += draw.sample(asked, batch)
    return rows


def _scaled(ids: list[int], block: int) -> list[int]:
    hashes = (zlib.crc32(repr(ids[start : start + block]).encode()) for start in range(0, len(ids), block))
    return [TOKENS[each % len(TOKENS)] for each in hashes]


def _row(turns: list[Turn], block: int) -> Row:
    ids = _scaled([token for turn in turns for token in turn.ids][:CUT], block)
    has_label = [turn.has_labels for turn in turns for _ in turn.ids][:CUT:block]
    if not any(has_label):  # The cut or the scaling took its answer.
        has_label[-1] = True
    return {
        "input_ids": ids,
        "labels": [token if kept else IGNORED for token, kept in zip(ids, has_label, strict=True)],
    }


def _pair(prompt: list[int], chosen: list[int], rejected: list[int], block: int) -> Row:
    prompt = prompt[: CUT - 2 * block]
    room = CUT - len(prompt) - block  # The trainer adds an end token.
    parts = {"prompt": prompt, "chosen": chosen[:room], "rejected": rejected[:room]}
    return {name: _scaled(ids, block) for name, ids in parts.items()}


@functools.cache
def _tokenizer() -> Any:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json"))


class RealText:
    def __init__(self, folder: Path) -> None:
        self._pairs = json.loads((folder / PAIRS_FILE).read_text())
        self._chats = json.loads((folder / CHATS_FILE).read_text())
        self._tools = [json.loads(line) for line in (folder / TOOLS_FILE).read_text().splitlines()]

    def pairs(self) -> list[tuple[list[int], list[int], list[int]]]:
        opening = _tokenizer().encode("<|im_start|>assistant\n").ids
        pairs = []
        for pair in self._pairs:
            prompt = [token for turn in self._turns(pair["conversations"]) for token in turn.ids]
            chosen, rejected = self._turns([pair["chosen"], pair["rejected"]])
            pairs.append((prompt + opening, chosen.ids[len(opening) :], rejected.ids[len(opening) :]))
        return pairs

    def chats(self) -> list[tuple[Turn, list[Turn]]]:
        """Return each chat's own tool definitions, and its turns."""
        return [(self._turn("system", chat["tools"]), self._turns(chat["conversations"])) for chat in self._chats]

    def system_prompt(self) -> Turn:
        """Return the instructions of the chats with reasoning, and as many of their tool definitions as fit."""
        instructions = self._tools[0]["messages"][0]["content"][0]["value"]
        definitions = dict.fromkeys(chat["tools"] for chat in self._tools)
        return self._shared([instructions, *definitions])

    def documents(self, count: int) -> list[Turn]:
        """Rejected answers, joined, stand for a document: no question has them as its answer."""
        answers = [pair["rejected"]["value"] for pair in self._pairs]
        return [self._shared(answers[first::count]) for first in range(count)]

    def questions(self) -> list[list[Turn]]:
        """Return the pairs that have one question, with their chosen answer."""
        single = [pair for pair in self._pairs if len(pair["conversations"]) <= 2]
        return [self._turns([pair["conversations"][-1], pair["chosen"]]) for pair in single]

    def _shared(self, texts: list[str]) -> Turn:
        return Turn(self._turn("system", "\n\n".join(texts)).ids[:SHARED_TOKENS], has_labels=False)

    def _turns(self, messages: list[dict[str, str]]) -> list[Turn]:
        return [self._turn(_ROLES[message["from"]], message["value"]) for message in messages]

    @staticmethod
    def _turn(role: str, text: str) -> Turn:
        return Turn(_tokenizer().encode(f"<|im_start|>{role}\n{text}<|im_end|>\n").ids, role == "assistant")


class StandIns:
    """Random tokens, with log-normal lengths near those of the real text."""

    def __init__(self, draw: random.Random) -> None:
        self._draw = draw

    def pairs(self) -> list[tuple[list[int], list[int], list[int]]]:
        return [(self._ids(200), self._ids(200), self._ids(200)) for _ in range(_STAND_INS)]

    def chats(self) -> list[tuple[Turn, list[Turn]]]:
        return [(Turn(self._ids(80), has_labels=False), turns) for turns in self.questions()]

    def system_prompt(self) -> Turn:
        return Turn(self._draw.choices(TOKENS, k=SHARED_TOKENS), has_labels=False)

    def documents(self, count: int) -> list[Turn]:
        return [self.system_prompt() for _ in range(count)]

    def questions(self) -> list[list[Turn]]:
        return [[Turn(self._ids(70), False), Turn(self._ids(180), True)] for _ in range(_STAND_INS)]

    def _ids(self, median: int) -> list[int]:
        return self._draw.choices(TOKENS, k=math.ceil(median * self._draw.lognormvariate(0, 0.8)))
