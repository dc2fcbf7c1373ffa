"""`bitmill run`, through a real terminal."""

import json
import re
import sys
from pathlib import Path

import pytest
import terminals
from scripting import with_template
from terminals import Terminal
from tiny_model import TEMPLATE
from towers import picture, url_of, user, write_seeing_model

from bitmill.cli.chat.commands import Chat
from bitmill.cli.chat.conversation import Conversation
from bitmill.engine.load_options import LoadOptions
from bitmill.text.sampling_params import SamplingParams

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
UP, LEFT = "\x1b[A", "\x1b[D"


@pytest.fixture
def chat(tmp_path):
    with_template(tmp_path / "tiny", TEMPLATE + "{# </think> #}", eos_token="<|im_end|>")

    def start(answers, *flags):
        return Terminal(sys.executable, terminals.__file__, json.dumps(answers), "run", tmp_path / "tiny", *flags)

    return start


def saved(terminal, path):
    assert "Saved" in terminal.send(f"/save {path}\r")
    return [(each["role"], each["content"]) for each in json.loads(path.read_text(encoding="utf-8"))]


def test_lines_are_edited_pasted_and_recalled(chat, tmp_path):
    with chat(["A.", "B.", "C.", "D."]) as terminal:
        terminal.send(f"Hllo{LEFT * 3}e\r")
        terminal.send("\x1b[200~def f():\r    return '東'\r\x1b[201~Why?\x1b\rBecause.\r")
        terminal.send("Never sent\x03")
        terminal.send("/usr/bin is what?\r")
        assert "no command" in terminal.send("/nothing\r")
        terminal.send(" /nothing\r")
        said = [content for role, content in saved(terminal, tmp_path / "a.json") if role == "user"]
        assert said == ["Hello", "def f():\n    return '東'\nWhy?\nBecause.", "/usr/bin is what?", "/nothing"]
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0
    with chat([]) as terminal:
        terminal.until(lambda text: text.endswith("\n>"))
        terminal.type(UP)
        terminal.until(lambda text: "a.json" in text.replace("\n  ", "").replace("\n", ""))


def test_markdown_is_drawn_once_as_it_streams_and_thinking_is_dim(chat):
    code = "\n".join(f"x{index} = {index}" for index in range(30))  # Taller than the screen.
    answer = (
        f"<think>Hmm, *so*.</think>A **bold** List<int>,\nand more.\n\n- one\n- two\n\n```python\n{code}\n```\nEnd."
    )
    with chat([answer]) as terminal:
        terminal.until(lambda text: text.endswith("\n>"))
        terminal.type("Hi\r")
        assert "End." not in terminal.until(lambda text: "• two" in text)
        shown = terminal.until(lambda text: text.endswith("\n>") and "End." in text)
    lines = [line.strip() for line in shown.partition("> Hi\n")[2].partition("Prompt:")[0].splitlines() if line]
    assert lines == ["Hmm, *so*.", "A bold List<int>,", "and more.", "• one", "• two", *code.split("\n"), "End."]
    assert b"\x1b[1mbold" in terminal.received and b"\x1b[2mH" in terminal.received


def test_a_model_sends_no_control_codes(chat):
    answer = "<think>\x1b]0;a\x07</think>\x1b]0;b\x07 \x9b2J &#27;]0;c&#7; <http://a/%1B]0;d%07> [e](http://f) [red]"
    with chat([answer]) as terminal:
        assert "[red]" in terminal.send("Hi\r")
    assert not re.search(rb"\x1b\]|\x07|\xc2\x9b", terminal.received) and terminal.screen.title == ""


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(chat, tmp_path):
    with chat(["Once " * 100, "Yes."]) as terminal:
        terminal.until(lambda text: text.endswith("\n>"))
        terminal.type("Talk.\r")
        terminal.until(lambda text: "Once Once" in text)
        terminal.type("\x03")
        terminal.until(lambda text: text.endswith("Stopped.\n>"))
        assert "Yes." in terminal.send("Still there?\r")
        (_, (_, stopped), _, last) = saved(terminal, tmp_path / "chat.json")
    assert 8 < len(stopped) < 500 and last == ("assistant", "Yes.")


def test_the_commands(chat, tmp_path):
    (taken := tmp_path / "taken.json").write_text("Mine.")
    with chat(["First.", "Second try.", "Later."], "--system", "Be brief.") as terminal:
        assert "/clear" in terminal.send("/help\r")
        assert "Be brief." in terminal.send("/system\r")
        terminal.send("/system Be kind.\r")
        terminal.send("Hi\r")
        assert "at most 1" in terminal.send("/set top_p 7\r").replace("\n", "")
        assert "takes a number" in terminal.send("/set seed x\r")
        terminal.send("/set max_tokens 6\r")
        assert re.search(r"max_tokens: 6.*top_p: 0.9, the default", terminal.send("/set\r"), re.DOTALL)
        terminal.send("/retry\r")
        assert "Choose another" in terminal.send(f"/save {taken}\r").replace("\n", "")
        expected = [("system", "Be kind."), ("user", "Hi"), ("assistant", "Second")]
        assert saved(terminal, tmp_path / "a.json") == expected
        terminal.send("/clear\r")
        assert saved(terminal, tmp_path / "b.json") == expected[:1]
        assert "JSON list" in terminal.send(f"/load {taken}\r").replace("\n", "")
        (empty := tmp_path / "empty.json").write_text('[{"role": "system", "content": null}]')
        assert "Loaded 1" in terminal.send(f"/load {empty}\r")
        terminal.send(f"/load {tmp_path / 'a.json'}\r")
        terminal.send("More\r")
        assert saved(terminal, tmp_path / "a.json") == [*expected, ("user", "More"), ("assistant", "Later.")]
        terminal.type("/bye\r")
        assert terminal.process.wait(60) == 0
    assert taken.read_text() == "Mine."


def test_a_saved_chat_keeps_the_turns_that_have_left_the_context(chat, tmp_path):
    released = json.loads((Path(__file__).parents[1] / "stored" / "chat.json").read_text(encoding="utf-8"))
    (file := tmp_path / "chat.json").write_text(json.dumps(messages := released + released[1:] * 20))
    file.chmod(0o600)
    with chat(["Yes."]) as terminal:
        terminal.send(f"/load {file}\r")
        assert "no longer sees" in terminal.send("More?\r").replace("\n", "")
        assert saved(terminal, file)[-2:] == [("user", "More?"), ("assistant", "Yes.")]
        assert json.loads(file.read_text(encoding="utf-8"))[:-2] == messages and file.stat().st_mode & 0o777 == 0o600
        file.write_text("[]")
        assert "changed elsewhere" in terminal.send(f"/save {file}\r").replace("\n", "")


def test_a_file_is_read_and_the_model_switched(chat, tmp_path):
    (tmp_path / "notes.txt").write_text("Rain.\n")
    with_template(tmp_path / "other", TEMPLATE, eos_token="<|im_end|>")
    with chat(["A", "B"]) as terminal:
        assert "next message" in terminal.send(f"/read {tmp_path / 'notes.txt'}\r")
        assert "1 token," in terminal.send("Why?\r").replace("\n", "")
        assert "The model is" not in terminal.send("/model /no/such/model\r")
        assert "The model is" in terminal.send(f"/model {tmp_path / 'other'}\r")
        terminal.send("And?\r")
        first = ("user", "The file notes.txt:\n\nRain.\n\nWhy?")
        assert saved(terminal, tmp_path / "a.json") == [first, ("assistant", "A"), ("user", "And?"), ("assistant", "B")]


@pytest.mark.parametrize("seed", [None, 3])
def test_retry_gives_another_answer(tmp_path, seed):
    conversation = Conversation(
        "tiny", with_template(tmp_path, TEMPLATE), SamplingParams(max_tokens=30, seed=seed), None, False
    )
    chat, answers = Chat(conversation, LoadOptions(), []), set()
    for line in ("Hi", "/retry", "/retry"):
        chat._obey(line)
        answers.add(chat._conversation.turns[-1]["content"])
    assert len(answers) == 3 and len(chat._conversation.turns) == 2


def test_a_long_prompt_shows_progress_and_needs_no_quotes(chat):
    with chat(["Done."], *["word"] * 100) as terminal:
        terminal.until(lambda text: "Answer:" in text)
        assert b"Reading the prompt" in terminal.received and "Done." in terminal.text


def test_an_image_goes_with_the_next_message_and_is_saved(tmp_path):
    folder = write_seeing_model(tmp_path / "seeing")
    picture(60, 40).save(tmp_path / "a b.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a b.png").read_bytes()[:200])
    with Terminal(sys.executable, terminals.__file__, json.dumps(["A.", "B.", "C."]), "run", folder) as terminal:
        assert "damaged" in terminal.send(f"/image {tmp_path / 'cut.png'}\r")
        terminal.send(f"/image '{tmp_path / 'a b.png'}'\r")
        terminal.send("What?\r")
        terminal.send("/retry\r")
        terminal.send("Why?\r")
        first, second = (content for role, content in saved(terminal, tmp_path / "a.json") if role == "user")
        image = {"type": "image_url", "image_url": {"url": url_of((tmp_path / "a b.png").read_bytes())}}
        assert (first, second) == ([image, {"type": "text", "text": "What?"}], "Why?")
        assert "Loaded 4" in terminal.send(f"/load {tmp_path / 'a.json'}\r")
        (tmp_path / "b.json").write_text(json.dumps([user(tmp_path / "a b.png")], default=str))
        assert "opens no path" in terminal.send(f"/load {tmp_path / 'b.json'}\r").replace("\n", "")
