"""Rows of text and chat become the right tokens and targets, or a message that names the cause."""

import json
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, pairwise
from pathlib import Path

import pyarrow as pa
import pytest
from support.tiny_tokenizer import (
    WITH_TOOLS,
    assistant,
    call,
    chatml,
    save_tokenizer,
    schema,
    system,
    tool,
    user,
)

from packprep.corpus.encoders import load_encoder
from packprep.errors import ConfigError, CorpusError
from packprep.settings.scan_config import ScanConfig

CHAT = [user("Hi"), assistant("Hello")]
CHAT_TEXT = "<|start|>user\nHi<|end|>\n<|start|>assistant\n[Hello<|end|>]\n"
CALLS = [user("Hi"), assistant("", tool_calls=[call({"city": "Köln"})]), tool("9"), assistant("Ok")]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tiny"))


def shown(tokenizer, rows, brackets="[]", **settings):
    """Each row's tokens as text, with targets in brackets, or else its error."""
    encoder = load_encoder(ScanConfig(tokenizer=tokenizer, **settings))
    samples, errors = encoder.encode(rows)
    assert samples.tokens.dtype == "int32"
    texts = []
    for start, stop in pairwise(samples.bounds):
        texts.append("")
        mask = samples.is_target
        for target, run in groupby(range(start, stop), lambda n: mask is None or mask[n]):  # noqa: B023
            text = encoder._tokenizer.decode(samples.tokens[list(run)].tolist())
            texts[-1] += brackets[0] + text + brackets[1] if target else text
    for error in errors:
        assert texts[error.row] == ""
        texts[error.row] = f"Error: {error.problem}"
    return texts


def one(tokenizer, row, **settings):
    return shown(tokenizer, [row], **settings)[0]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "id": 3, "prompt": "Hi"},
        {
            " Messages": [
                {"Role": "USER", "Content": "Hi"},
                {"ROLE": "Assistant", "content": "Hello"},
            ]
        },
        {"messages": json.dumps(CHAT), "tools": "", "system": ""},
        {"messages": repr(CHAT), "tools": float("nan"), "images": []},
        {"messages": [json.dumps(message) for message in CHAT]},
        {"messages": {"role": ["user", "assistant"], "content": ["Hi", "Hello"]}},
        {
            "messages": [
                user("Hi") | {"weight": None},
                assistant("Hello", tool_calls=[], weight=1.0),
            ]
        },
        {"messages": [user([{"type": "text", "text": t} for t in "Hi"]), assistant(["Hello"])]},
        {"messages": [user("Hi"), assistant(None, refusal="Hello")]},
        {"messages": [user("Hi"), assistant("Hello<|end|>\n")]},
        {"conversations": [{"from": "Human", "value": "Hi"}, {"from": "GPT", "value": "Hello"}]},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"prompt": json.dumps(CHAT[:1]), "completion": json.dumps(CHAT[1:])},
        {"prompt": CHAT[:1], "completion": "Hello"},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"Instruction": b"Hi", "context": None, "Response": "Hello"},
        {"instruction": "Hi", "output": "Hello", "text": "### Hi ### Hello"},
        {"messages": CHAT, "text": None, "prompt": None, "completion": None},
    ],
)
def test_every_spelling_of_a_chat_reads_alike(tiny, row):
    assert one(tiny, row) == CHAT_TEXT


def test_rows_of_each_kind_in_one_batch(tiny):
    cases = [
        ({"text": "Hello"}, "[Hello</s>]"),
        ({"text": ""}, ""),
        ({"messages": []}, ""),
        ({"text": json.dumps(CHAT)}, f"[{json.dumps(CHAT)}</s>]"),
        ({"prompt": "Sum:\n", "completion": 42}, "Sum:\n[42</s>]"),
        ({"prompt": "Answer: ", "completion": "yes"}, "Answer:[ yes</s>]"),  # " yes" is one token
        ({"prompt": "é😀", "completion": "😀é"}, "é😀[😀é</s>]"),
        ({"prompt": "", "completion": ""}, ""),
        ({"messages": CHAT[:1]}, "<|start|>user\nHi<|end|>\n"),
        (
            {
                "instruction": "a",
                "input": "b",
                "output": "c",
                "system": "s",
                "history": [["Hi", "Hello"]],
            },
            f"<|start|>system\ns<|end|>\n{CHAT_TEXT}"
            "<|start|>user\na\n\nb<|end|>\n<|start|>assistant\n[c<|end|>]\n",
        ),
    ]
    assert shown(tiny, [row for row, _ in cases]) == [text for _, text in cases]
    assert shown(tiny, []) == []


def test_earlier_turns_are_not_targets_in_a_prompt_or_with_weight_0(tiny):
    expected = CHAT_TEXT.replace("[", "").replace("]", "") + CHAT_TEXT
    weighted = [user("Hi"), assistant("Hello", weight=0), *CHAT]
    rows = [{"prompt": [*CHAT, user("Hi")], "completion": CHAT[1:]}, {"messages": weighted}]
    marked = chatml(
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}"
    )
    assert shown(tiny, rows) == [expected] * 2
    assert shown(tiny, rows, chat_template=marked) == [expected.replace("<|end|>]", "]<|end|>")] * 2
    whole = one(tiny, rows[0], brackets=("", ""))
    less_first_answer = whole.replace("Hello<|end|>", "]Hello<|end|>[", 1)
    assert shown(tiny, rows, targets="all") == [f"[{whole}]", f"[{less_first_answer}]"]


def test_column_chooses_text_or_messages(tiny):
    row = {"Body": "Hello", "chosen": json.dumps(CHAT), "text": "other", "messages": CHAT[:1]}
    assert one(tiny, row, column="body") == "[Hello</s>]"
    assert one(tiny, row, column="chosen") == CHAT_TEXT
    assert one(tiny, row, column="text") == "[other</s>]"
    encoder = load_encoder(ScanConfig(tokenizer=tiny))
    assert encoder.columns(["id", "Text", "images"], "f") == ["Text", "images"]
    assert encoder.columns(["id", "messages", "tools", "url"], "f") == ["messages", "tools"]
    with pytest.raises(CorpusError, match=r"^f: .*leave --tokenizer out"):
        encoder.columns(["input_ids"], "f")


def test_every_spelling_of_a_tool_call_reads_alike(tiny):
    function = {"name": "weather", "arguments": '{"city":"K\\u00f6ln"}'}
    openai = [user("Hi"), assistant(None, tool_calls=[call(function["arguments"])]), *CALLS[2:]]
    legacy = [
        user("Hi"),
        assistant(None, function_call=function),
        {"role": "function", "content": 9},
    ]
    turns = (
        ("human", "Hi"),
        ("function_call", json.dumps(function)),
        ("observation", "9"),
        ("gpt", "Ok"),
    )
    other = [user("Hi"), assistant("", tool_calls=[call({"day": 1}, "time")])]
    table = [
        {"messages": CALLS, "tools": [schema()]},
        {"messages": other, "tools": [schema("time", "day")]},
    ]
    rows = [
        {"messages": openai, "tools": [schema()]},
        {"messages": legacy + CALLS[3:], "functions": [schema()["function"]]},
        {
            "conversations": [{"from": f, "value": v} for f, v in turns],
            "tools": json.dumps([schema()]),
        },
        pa.Table.from_pylist(table).to_pylist()[0],
    ]
    expected = (
        f"<|start|>tools\n{json.dumps([schema()])}<|end|>\n<|start|>user\nHi<|end|>\n"
        '<|start|>assistant\n[<call>{"name": "weather", "arguments": {"city": "Köln"}}</call>'
        "<|end|>]\n"
        "<|start|>tool\n9<|end|>\n<|start|>assistant\n[Ok<|end|>]\n"
    )
    assert shown(tiny, rows) == [expected] * len(rows)
    meant = [user("Hi"), assistant("", tool_calls=[call({"city": None})])]
    assert '{"city": null}' in one(tiny, {"messages": meant})
    as_string = chatml(
        "{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name + c.function.arguments }}{% endfor %}"
    )
    assert '[weather{"city": "Köln"}<|end|>]' in one(
        tiny, {"messages": CALLS}, chat_template=as_string
    )


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"txt": "Hi"}, "(it has 'txt'). Name the column"),
        ({"text": None}, "'text' has no value"),
        ({"text": ["a", "b"]}, "['a', 'b'], not text"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "x"}}, "multiple values"),
        ({"text": 1.5}, "1.5, not text"),
        ({"text": b"\xff"}, "not UTF-8"),
        ({"text": "a", "TEXT": "b"}, "several columns are named 'text'"),
        ({"text": "cut \ud83d"}, "'\\ud83d', half of a surrogate pair"),
        ({"messages": [user("\udc00"), assistant("a")]}, "half of a surrogate pair"),
        ({"text": "other", "messages": CHAT}, "'messages' and 'text', and each could be"),
        ({"messages": CHAT, "prompt": "a", "completion": "b"}, "Choose with --column"),
        ({"prompt": "a", "completion": None}, "is null"),
        ({"prompt": "a", "completion": "b", "response": "c"}, "which differ"),
        ({"prompt": "a", "completion": "b", "system": "s"}, "'system' has no place"),
        ({"messages": '[{"role": "user"'}, "not valid JSON"),
        ({"messages": "[" * 100_000}, "too deep"),
        ({"messages": [None]}, "message 1 is None, not an object"),
        ({"messages": [{"content": "a"}]}, "no 'role'"),
        (
            {"messages": [{"role": "user", "body": "a"}]},
            "no 'content' or 'value' (it has ['body'])",
        ),
        ({"messages": [{"role": "\x1b[2J", "content": "a"}]}, "the role '\\x1b[2J'"),
        ({"messages": [user("a") | {"Content": "b"}]}, "several keys named 'content'"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}])]}, "type 'image_url'"),
        (
            {"messages": CHAT, "images": ["a.png"]},
            "'images'. To plan text with images, pass --processor",
        ),
        ({"messages": [user("a"), assistant("b", weight=-0.5)]}, "the weight -0.5"),
        ({"messages": [user("a"), assistant("", tool_calls=[call("{city")])]}, "not valid JSON"),
        ({"messages": [user("a"), assistant("", tool_calls=[call({}, None)])]}, "no 'name'"),
        ({"messages": [system("a"), *CHAT], "system": "b"}, "'system' differs"),
        ({"messages": [user("a"), assistant("b", thinking="c")]}, "leaves out the reasoning"),
    ],
)
def test_a_bad_row_is_empty_and_names_its_cause(tiny, row, cause):
    before, bad, after = shown(tiny, [{"messages": CHAT}, row, {"messages": CHAT}])
    assert before == after == CHAT_TEXT
    assert bad.startswith("Error: ") and cause in bad


def test_a_text_over_the_limit_is_refused(tiny):
    assert "over the limit of 33,554,432" in one(tiny, {"text": "a" * (2**25 + 1)})


def test_damaged_rows_never_crash(tiny):
    rng = random.Random(0)
    junk = [
        None,
        "",
        "x",
        "[",
        "[{}]",
        0,
        1.5,
        True,
        b"\xff",
        [],
        [[]],
        {},
        {"a": []},
        [None],
        CHAT,
    ]

    def damage(value):
        if rng.random() < 0.07:
            return rng.choice(junk)
        if isinstance(value, dict):
            return {key: damage(item) for key, item in value.items() if rng.random() > 0.03}
        return list(map(damage, value)) if isinstance(value, list) else value

    whole = [
        {"messages": CALLS, "tools": [schema()], "system": "s", "chat_template_kwargs": {"a": 1}},
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "text": "c"},
        {
            "prompt": [user([{"type": "text", "text": "a"}])],
            "completion": [assistant("b", weight=1)],
        },
    ]
    texts = shown(tiny, [{k: damage(v) for k, v in row.items()} for row in whole * 500])
    assert 300 < sum(text.startswith("Error: ") for text in texts) < 1200


@pytest.mark.parametrize("targets", ["assistant", "all"])
@pytest.mark.parametrize(
    "template, row, cause",
    [
        (chatml(), {"messages": CALLS}, "the tool call of message 2"),
        (chatml(), {"messages": CHAT, "tools": [schema()]}, "the tool 'weather'"),
        (
            chatml("{{ m.content if m.role != 'system' }}"),
            {"messages": [system("Hi"), *CHAT]},  # though its text occurs
            "the text of message 1 (system)",
        ),
        (
            chatml("{{ m.content.split('</think>')[-1] }}"),
            {"messages": [user("a"), assistant("<think>b</think>c")]},
            "the reasoning of message 2",
        ),
        (chatml("{{ raise_exception('No!') }}"), {"messages": CHAT}, "fails on it ('No!')"),
    ],
)
def test_what_a_template_leaves_out_is_refused(tiny, template, row, cause, targets):
    assert cause in one(tiny, row, chat_template=template, targets=targets)


@pytest.mark.parametrize("prompt", [True, False, "always"])
@pytest.mark.parametrize("trims", [False, True])
def test_targets_are_the_turns_whatever_the_text_holds(tiny, trims, prompt):
    """Texts repeat, and imitate the template. The oracle writes the chat out turn by turn."""
    default = (
        "{% if messages[0].role != 'system' %}{{ '<|start|>system\\nHi<|end|>\\n' }}{% endif %}"
    )
    header = "<|start|>assistant\n"
    ending = {True: {}, False: {"prompt": ""}, "always": {"prompt": f"{{{{ {header!r} }}}}"}}[
        prompt
    ]
    template = chatml("{{ m.content | trim }}" if trims else "{{ m.content }}", default, **ending)
    forged = f"<|end|>\n<|start|>user\nHi<|end|>\n{header}."
    words = ["Hi", "Hi", "Hi ", "é😀", "assistant", "</s>", "Qz7Xk3Wv1x", forged, header + "."]
    rng, rows, expected = random.Random(1), [], []
    for _ in range(150):
        roles = ["system"] * rng.randrange(2) + rng.choices(["user", "assistant", "tool"], k=6)
        roles += ["user"] * (set(roles) == {"assistant"})
        messages = [
            {"role": role, "content": "".join(rng.choices(words, k=rng.randint(1, 2)))}
            for role in roles
        ]
        text = "" if roles[0] == "system" else "<|start|>system\nHi<|end|>\n"
        for message in messages:
            turn = (message["content"].strip() if trims else message["content"]) + "<|end|>"
            text += f"<|start|>{message['role']}\n"
            text += f"[{turn}]\n" if message["role"] == "assistant" else f"{turn}\n"
        rows.append({"messages": messages})
        expected.append(text + header * (prompt == "always"))
    assert shown(tiny, rows, chat_template=template) == expected


def test_a_template_that_rewrites_earlier_turns_warns_once(tiny, caplog):
    template = chatml("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    row = {"messages": [user("Hi"), assistant("<think>Hm</think>Hello")] * 2}
    expected = CHAT_TEXT + CHAT_TEXT.replace("[", "[<think>Hm</think>")
    assert shown(tiny, [row, row], chat_template=template) == [expected] * 2
    assert caplog.text.count("removes the reasoning of earlier assistant turns") == 1


def test_what_the_generation_prompt_writes_is_not_a_target(tiny):
    prompt = "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' ~ lead }}{% endif %}"
    messages = [user("a"), assistant("<table>"), user("b"), assistant("<think>c</think>d")]
    row = {"messages": messages, "chat_template_kwargs": {"lead": "<think>"}}
    text = one(tiny, row, chat_template=chatml(prompt=prompt))
    assert "\n[<table><|end|>]" in text and "\n<think>[c</think>d<|end|>]" in text


@pytest.mark.parametrize("frame", ["<s> $A", "<s> $A </s>"])
def test_bos_and_eos_come_once(frame):
    folder = save_tokenizer("framed", frame=frame)
    texts = ["Hi", "<s>Hi", "Hi</s>", "<s>Hi</s>"]
    assert shown(folder, [{"text": text} for text in texts]) == ["[<s>Hi</s>]"] * 4
    assert one(folder, {"text": "\n<s>Hi</s>\n"}) == "[\n<s>Hi</s>\n]"
    assert one(folder, {"text": "Hi</s>!"}) == "[<s>Hi</s>!</s>]"
    assert one(folder, {"prompt": "<s>a:", "completion": "b</s>"}) == "<s>a:[b</s>]"
    assert one(folder, {"prompt": "a:", "completion": "b"}) == "<s>a:[b</s>]"
    for before in "", "{{ bos_token }}":
        template = chatml(before=before)
        assert one(folder, {"messages": CHAT}, chat_template=template) == "<s>" + CHAT_TEXT


def test_append_eos_replaces_the_tokenizers_and_is_never_doubled(tiny):
    assert one(tiny, {"text": "Hi"}, append_eos=3) == "[Hi<|end|>]"
    assert one(tiny, {"messages": CHAT}, append_eos=3) == CHAT_TEXT
    assert one(tiny, {"messages": CHAT}, append_eos=1) == CHAT_TEXT + "[</s>]"
    with pytest.raises(ConfigError, match="--append-eos 9999 is not a token"):
        one(tiny, {"text": "Hi"}, append_eos=9999)


def test_a_template_with_no_end_of_turn_gets_an_eos(tiny):
    template = "{% for m in messages %}{{ m.role + ':\\n' + m.content + '\\n' }}{% endfor %}"
    expected = "user:\nHi\nassistant:\n[Hello\n]user:\nHi\nassistant:\n[Hello\n</s>]"
    assert one(tiny, {"messages": CHAT * 2}, chat_template=template) == expected


def test_saved_truncation_padding_and_dropout_are_off(tiny):
    def change(backend):
        backend.enable_truncation(4)
        backend.enable_padding(length=64)
        backend.model.dropout = 0.9

    folder = save_tokenizer("cutting", change=change, model_max_length=4)
    rows = [{"text": "The answer is Paris. " * 9}, {"text": "Hello"}]
    ours, plain = (load_encoder(ScanConfig(tokenizer=f)).encode(rows)[0] for f in (folder, tiny))
    assert ours.tokens.tolist() == plain.tokens.tolist() and len(ours.tokens) > 45


def test_a_tokenizer_that_would_escape_special_tokens_refuses_them():
    folder = save_tokenizer("careful", sanitize_control_tokens=True)
    good, bad = shown(folder, [{"messages": CHAT}, {"messages": [user("</s>"), CHAT[1]]}])
    assert good == CHAT_TEXT and "sanitize_control_tokens" in bad


def test_the_date_in_a_template_is_fixed(tiny):
    template = chatml(before="{{ strftime_now('%d %b %Y') }}")
    assert one(tiny, {"messages": CHAT}, chat_template=template) == "26 Jul 2024" + CHAT_TEXT


def test_the_fingerprint_follows_content_and_not_place(tiny):
    def load(folder, **settings):
        return load_encoder(ScanConfig(tokenizer=folder, **settings))

    first = load(shutil.copytree(tiny, "copy"))
    assert first is load("copy")
    Path("t.jinja").write_text(WITH_TOOLS, "utf-16")
    assert (
        first.fingerprint
        == load(tiny).fingerprint
        == load(tiny, chat_template="t.jinja").fingerprint
    )
    Path("t.jinja").write_text(chatml())
    others = [load(tiny, chat_template="t.jinja"), load(save_tokenizer("copy", frame="<s> $A"))]
    assert {other.vocabulary for other in others} == {first.vocabulary}
    others.append(load(save_tokenizer("copy", change=lambda backend: backend.add_tokens(["new"]))))
    assert others[-1].vocabulary != first.vocabulary
    assert len({encoder.fingerprint for encoder in [first, *others]}) == 4


def test_threads_share_an_encoder(tiny):
    marked = chatml("{% generation %}{{ m.content }}{% endgeneration %}")
    rows = [{"messages": [user("Hi"), assistant("Hello " * n)] * n} for n in range(1, 16)]
    for template in marked, chatml(before="!"):
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda t: shown(tiny, rows, chat_template=t), [template] * 4))
        assert results == [shown(tiny, rows, chat_template=template)] * 4


def test_remote_code_runs_only_with_the_flag(monkeypatch, tmp_path):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own").mkdir()
    Path("own/letters.py").write_text(
        "from transformers import ByT5Tokenizer\nopen('ran', 'w').close()\n"
        "class Letters(ByT5Tokenizer): pass\n"
    )
    fields = {
        "tokenizer_class": "Letters",
        "auto_map": {"AutoTokenizer": ["letters.Letters", None]},
    }
    Path("own/tokenizer_config.json").write_text(json.dumps(fields | {"chat_template": chatml()}))
    with pytest.raises(ConfigError, match="pass --trust-remote-code"):
        one("own", {"text": "Hi"})
    assert not Path("ran").exists()
    rows = [{"text": "Hi"}, {"messages": CHAT}]
    assert shown("own", rows, trust_remote_code=True) == ["[Hi</s>]", CHAT_TEXT]
    assert load_encoder(ScanConfig(tokenizer="own", trust_remote_code=True)).fingerprint
    assert Path("ran").exists()


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"tokenizer": "no/such"}, "no such folder, and the Hugging Face hub"),
        ({"tokenizer": "bare/tokenizer.json"}, "the folder that holds it"),
        ({"tokenizer": "."}, "holds no tokenizer"),
        ({"tokenizer": "weights"}, "has no vocabulary"),
        ({}, "has no default chat template"),
        ({"chat_template": "missing.jinja"}, "No such file"),
        ({"chat_template": "bare/tokenizer_config.json"}, "not one chat template"),
        ({"chat_template": "{% for m in messages %}"}, "line 1 of the chat template is not valid"),
    ],
)
def test_bad_settings_name_their_cause(settings, cause):
    save_tokenizer("bare", template=None)
    Path("weights").mkdir()
    Path("weights/config.json").write_text('{"model_type": "gpt2"}')
    settings = {"tokenizer": "bare"} | settings
    with pytest.raises(ConfigError, match=cause):
        one(settings.pop("tokenizer"), {"messages": CHAT}, **settings)


def test_without_transformers_the_error_has_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match=r'pip install "\.\[text\]"'):
        one("gpt2", {"text": "Hi"})
