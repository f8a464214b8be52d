"""Takes code out of Markdown, and puts text into it. Imports no torch and runs nothing it reads."""

import ast
import builtins
import keyword
import re
import textwrap
from collections.abc import Iterator, Sequence

from kgen_guard.core.parsing import parse_or_none

_OPENS = (
    r"(?:<(?:think|thinking|reasoning|seed:think)>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis<\|message\|>)"
)
_CLOSES = r"(?:</(?:think|thinking|reasoning|seed:think)>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>)"
_THINKING_ENDS = re.compile(rf"{_CLOSES}(?![\"'])")
_THINKING_STARTS = re.compile(rf"^[ \t]*(?:<\|start\|>assistant)?{_OPENS}", re.MULTILINE)
_ENDS_ON_OPENING = re.compile(rf"{_OPENS}\s*\Z")
# A fence alone on its line, or one that ends a line of prose or code.
_FENCE = re.compile(r"^[ \t]*(?:`{3,}|~{3,})[^`\n]*$|(?<!`)`{3,}[\w+]*[ \t]*$", re.MULTILINE)
_CODE_STARTS = re.compile(r"^(?:import\s\w|from [\w.]+ import |@\w|def\s\w+\(|class\s\w+[:(]|\w+ = )", re.MULTILINE)
_PROSE = re.compile(
    rf"(?!(?:{'|'.join(keyword.kwlist)})\b)"
    r"(?:[A-Za-z][\w']*[,:!.]? +[A-Za-z`(]|[A-Z]\w*[.:!]$|[*-]+ ?[\w`]|\d+\. |[<|`])"
)
_DEFINITION = re.compile(r"^(?:(?:def|class)\s+(\w+) *[(:]|(\w+) *= )", re.MULTILINE)
_MOST_FENCES = 200
_MOST_TRIES = 8


def fenced(text: str, language: str = "") -> str:
    """Return `text` as a Markdown code block that nothing inside it can close."""
    fence = "`" * max(3, max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def opens_reasoning(prompt: str) -> bool:
    """Return whether a prompt ends with the tag that opens reasoning, so that its reply starts inside that."""
    return _ENDS_ON_OPENING.search(prompt[-200:]) is not None


def closes_unopened_reasoning(reply: str) -> bool:
    """Return whether a reply closes reasoning that it has not opened itself."""
    end = _THINKING_ENDS.search(reply)
    return end is not None and re.search(_OPENS, reply[: end.start()]) is None


def extract_code(text: str, entry_names: Sequence[str]) -> str | None:
    """Return the Python file in a model's reply, or None if there is none.

    It is the last block that defines one of `entry_names` (most wanted first), with the other blocks that
    it needs. Code that is broken or lacks the entry is still returned, for the verifier to name the fault.
    """
    names = [entry_names] if isinstance(entry_names, str) else list(entry_names)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if parse_or_none(text) and _DEFINITION.search(text):
        return text if text.endswith("\n") else text + "\n"
    answer = _THINKING_STARTS.split(_THINKING_ENDS.split(text)[-1])[0]
    blocks = list(_blocks(answer))
    for name in names:
        holders = [place for place, block in enumerate(blocks) if name in _defined(block)]
        if holders:
            last = max(holders, key=lambda place: (_is_whole(blocks[place], name), place))
            return _with_what_it_needs(blocks, last)
    code = [block for block in blocks if re.search(r"^(?:def|class)\s+\w+ *[(:]", block, re.MULTILINE)]
    return max(code, key=len, default=None)


def _blocks(answer: str) -> Iterator[str]:
    """Yield the code between fences. Models drop and double fences, so none is trusted to open or to close."""
    fences = list(_FENCE.finditer(answer))[-_MOST_FENCES:]
    starts = [0, *(fence.end() for fence in fences)]
    ends = [*(fence.start() for fence in fences), len(answer)]
    place = 0
    while place < len(starts):
        # A fence inside a string is part of the code: read on until the block parses.
        for last in range(place, min(place + _MOST_TRIES, len(ends))):
            block = textwrap.dedent(answer[starts[place] : ends[last]]).strip("\n")
            if parse_or_none(block):
                yield block.rstrip() + "\n"
                place = last
                break
        else:
            yield from _without_prose(textwrap.dedent(answer[starts[place] : ends[place]]))
        place += 1


def _without_prose(text: str) -> Iterator[str]:
    """Yield the stretches of code in text that mixes code and prose."""
    for _ in range(_MOST_FENCES):
        start = _CODE_STARTS.search(text)
        if not start:
            return
        lines = text[start.start() :].split("\n")
        prose = [number for number, line in enumerate(lines) if number and _PROSE.match(line)]
        # C++ in a string looks like prose too, so cut only where the code before the cut parses.
        end = next((number for number in prose[:_MOST_FENCES] if parse_or_none("\n".join(lines[:number]))), None)
        if end is None:
            end = 1 if prose[:1] == [1] else len(lines)
        yield "\n".join(lines[:end]).rstrip() + "\n"
        text = "\n".join(lines[end:])


def _defined(block: str) -> set[str]:
    """Return the names that a block defines or imports at its top level."""
    names = {function or variable for function, variable in _DEFINITION.findall(block)}
    if tree := parse_or_none(block):
        imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        names |= {(alias.asname or alias.name).split(".")[0] for node in imports for alias in node.names}
    return names


def _is_whole(block: str, name: str) -> bool:
    """Return whether the block parses and gives `name` a body, as a recap of the signature does not."""
    tree = parse_or_none(block)
    return tree is not None and not any(
        isinstance(node, ast.FunctionDef | ast.ClassDef)
        and node.name == name
        and any(isinstance(line, ast.Expr) and getattr(line.value, "value", 0) is ... for line in node.body)
        for node in tree.body
    )


def _unbound(block: str) -> set[str]:
    """Return the names that a block reads and binds nowhere."""
    read: set[str] = set()
    bound = set(vars(builtins))
    for node in ast.walk(parse_or_none(block) or ast.Pass()):
        if isinstance(node, ast.Name):
            (read if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.alias):
            bound.add((node.asname or node.name).split(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
            bound.add(node.name)
    return read - bound


def _with_what_it_needs(blocks: list[str], entry: int) -> str:
    """Join the entry's block with those that hold its imports, kernels and constants, in their order."""
    offers = {place: _defined(block) for place, block in enumerate(blocks) if parse_or_none(block)}
    nearest_first = sorted(offers, key=lambda place: (place > entry, abs(place - entry)))
    chosen = {entry}
    while True:
        code = "\n\n".join(blocks[place] for place in sorted(chosen))
        missing = _unbound(code)
        more = next((place for place in nearest_first if place not in chosen and offers[place] & missing), None)
        if more is None:
            return code
        chosen.add(more)
