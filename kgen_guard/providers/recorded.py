"""The model `replay:PATH`, whose replies are read from files."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kgen_guard.core.errors import UsageError
from kgen_guard.core.sources import decode
from kgen_guard.core.text import natural_order
from kgen_guard.providers.base import Model, Reply, Request, digest

_TEXT_FIELDS = ("text", "reply", "response", "completion", "content")
_BLANK = re.compile(r"[\s\ufeff\x1a]*")


class RecordedModel(Model):
    """Answers round N with reply N, whatever the prompt says."""

    def __init__(self, name: str, recorded: Sequence[Reply], *, scripted: bool = False) -> None:
        self.name = name
        self.recorded = recorded
        self.scripted = scripted
        self.replies = len(recorded)
        self.fingerprint = digest(*(reply.finish + reply.text for reply in recorded))

    def answer(self, request: Request) -> Reply:
        return self.recorded[request.round - 1]


def replay_model(place: str) -> RecordedModel:
    """Read replies from a JSON or JSONL file, one text file, a folder of such files, or a run folder."""
    if not place:
        raise UsageError("the replay: model needs a file or folder, as in --model replay:replies.jsonl")
    path = Path(place).expanduser()
    try:
        replies = [reply for file in _files(path) for reply in _replies(file)]
    except OSError as error:
        raise UsageError(f"cannot read the replies in {error.filename}: {error.strerror}") from None
    if not replies:
        raise UsageError(f"{path} holds no replies")
    return RecordedModel(f"replay:{path.resolve().name}", replies)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = list(path.glob("round-*/reply.json")) if (path / "job.json").exists() else list(path.iterdir())
    files = [file for file in files if file.is_file() and not file.name.startswith(".")]
    return sorted(files, key=natural_order)


def _replies(file: Path) -> list[Reply]:
    text = decode(file.read_bytes(), str(file))
    if file.suffix.lower() not in (".json", ".jsonl", ".ndjson"):
        return [Reply(text=text)] if text.strip() else []
    return [
        _reply(item, f"{file}, line {line}")
        for line, value in _json_values(text, file)
        for item in (value if isinstance(value, list) else [value])
    ]


def _json_values(text: str, file: Path) -> Iterator[tuple[int, object]]:
    """Yield each JSON value in the text, with the line it starts on. That reads JSON and JSONL alike."""
    decoder, place = json.JSONDecoder(), 0
    while (blank := _BLANK.match(text, place)) and blank.end() < len(text):
        try:
            value, place = decoder.raw_decode(text, blank.end())
        except json.JSONDecodeError as error:
            raise UsageError(f"{file}, line {error.lineno}: not valid JSON ({error.msg})") from None
        yield text.count("\n", 0, blank.end()) + 1, value


def _reply(item: object, where: str) -> Reply:
    if isinstance(item, str):
        return Reply(text=item)
    fields = item if isinstance(item, dict) else {}
    text = next((fields[name] for name in _TEXT_FIELDS if isinstance(fields.get(name), str)), None)
    if text is None:
        raise UsageError(f'{where}: a reply is a JSON string, or an object with a string under "text"')
    try:
        return Reply(text=text, finish=fields.get("finish") or "complete")
    except ValueError:
        raise UsageError(f'{where}: "finish" is one of complete, truncated, refused and timed_out') from None
