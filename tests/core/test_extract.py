import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from kgen_guard.core.extract import closes_unopened_reasoning, extract_code, fenced, opens_reasoning

IMPORTS = "import triton\n"
KERNEL = "@triton.jit\ndef rows(x):\n    pass\n"
ENTRY = "def softmax(x):\n    return rows[(1,)](x)\n"
CODE = f"{IMPORTS}\n\n{KERNEL}\n\n{ENTRY}"
DRAFT = "def softmax(x):\n    return 'draft'\n"
INDENTED = "".join(f"   {line}" for line in CODE.splitlines(keepends=True))

REPLIES = {
    "bare": CODE,
    "bom and crlf": "\ufeff" + f"```python\n{CODE}```".replace("\n", "\r\n"),
    "prose": f"Here's the kernel:\n\n```python\n{CODE}```\n\nIt's stable.",
    "no language": f"```\n{CODE}```",
    "tildes": f"~~~py\n{CODE}~~~",
    "file name on the fence": f'````python title="k.py"\n{CODE}````',
    "fence after prose": f"Here it is: ```python\n{CODE}```",
    "fence after code": f"```python\n{CODE.rstrip()}```",
    "in a list": f"1. Save this:\n   ```python\n{INDENTED}   ```\n2. Run it.",
    "never closed": f"```python\n{CODE}",
    "never closed, then prose": f"```python\n{CODE}\nThis kernel's loads are masked.",
    "never opened": f"{CODE}```\nDone.",
    "opened twice": f"```python\n{DRAFT}```python\n{CODE}```",
    "no fences, prose around": f"Sure! Here's one.\n\n{CODE}\n**Note**: it's fast.\nThanks",
    "prose that starts like code": f"y = the softmax of x\nSo we write:\n{CODE}",
    "draft first": f"```python\n{DRAFT}```\nNo, better:\n```python\n{CODE}```",
    "usage after": f"```python\n{CODE}```\n```python\nimport torch\nsoftmax(x)\n```\n```sh\nls -l\n```",
    "recap after": f"```python\n{CODE}```\nIn short:\n```python\ndef softmax(x):\n    ...\n```",
    "broken repeat after": f"```python\n{CODE}```\n```python\ndef softmax(x):\n    return (",
    "think tags": f"<think>\n```python\n{DRAFT}</think>\n```python\n{CODE}```",
    "think tag in the template": f"Let's see.\n```python\n{DRAFT}```\n</think>{CODE}",
    "channels": f"thought\n<channel|>```python\n{CODE}```",
    "split in three": f"```python\n{IMPORTS}```\nThen\n```python\n{KERNEL}```\nAnd\n```python\n{ENTRY}```",
    "split by prose alone": f"{IMPORTS}\nNow the kernel:\n\n{KERNEL}\nAnd its wrapper:\n\n{ENTRY}",
}


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_the_kernel_is_found(reply):
    assert extract_code(reply, ["softmax"]) == CODE


@pytest.mark.parametrize(
    "reply",
    ["", "Sorry", "I can't help with that.", "```sh\npip install triton\n```",
     f"<think>\n```python\n{CODE}```", f"<think>{CODE}</think>I give up.",
     "\x00" * 9, "```\n" * 5000, "(" * 5000],
    ids=range(9),
)  # fmt: skip
def test_a_reply_without_an_answer_gives_none(reply):
    assert extract_code(reply, ["softmax"]) is None


@pytest.mark.parametrize(
    "tag",
    ["<think>", "[THINK]", "<seed:think>", "<|channel>thought", "<|start|>assistant<|channel|>analysis<|message|>"],
)
def test_reasoning_that_never_ends_holds_no_answer(tag):
    assert extract_code(f"{tag}\n```python\n{CODE}```", ["softmax"]) is None
    assert opens_reasoning(f"Write softmax.\n{tag}\n")


def test_reasoning_that_the_template_opens_is_told_from_other_prompts_and_replies():
    assert not opens_reasoning("assistant\n<think>\n\n</think>\n\n")
    assert not opens_reasoning("Reason inside <think> tags.")
    assert closes_unopened_reasoning(REPLIES["think tag in the template"])
    assert not any(map(closes_unopened_reasoning, [REPLIES["think tags"], CODE, 'END = "</think>"']))


@pytest.mark.parametrize("wrap", ["{}", "Here:\n```python\n{}```\nBye now."])
def test_fences_and_tags_inside_strings_stay(wrap):
    code = f'"""Use:\n```python\nsoftmax(x)\n```\n"""\nEND = "</think>"\n{CODE}'
    assert extract_code(wrap.format(code), ["softmax"]) == code


@pytest.mark.parametrize("code", [CODE.replace("softmax(x):", "softmax(x)"), CODE.replace("softmax", "forward")])
def test_faulty_code_is_left_for_the_verifier_to_explain(code):
    assert extract_code(f"Try this.\n```python\n{code}```\nGood luck.", ["softmax"]) == code


def test_the_first_entry_name_wins_over_a_later_block():
    new, old = "class ModelNew:\n    pass\n", "class Model:\n    pass\n"
    assert extract_code(f"```\n{new}```\nIt replaces\n```\n{old}```", ["ModelNew", "Model"]) == new
    assert extract_code(f"```\n{old}```", ["ModelNew", "Model"]) == old


def test_cuda_in_a_string_is_not_taken_for_prose():
    code = 'source = """\nextern int f();\nfloat g(int x) {}\n"""\nclass ModelNew:\n    pass\n'
    assert extract_code(f"Here it is.\n{code}Hope it helps.", ["ModelNew"]) == code


@settings(deadline=None, database=None, derandomize=True)
@given(st.lists(st.sampled_from(["`", "```", "~~~", "\n", " ", "# Task", "python"])).map("".join))
def test_nothing_breaks_out_of_a_fence(text):
    block, *after = MarkdownIt().parse(fenced(text, "python") + "\nafter")
    assert block.content.rstrip() == text.rstrip()
    assert [token.content for token in after if token.content] == ["after"]
