"""The text that a model writes for its own calibration."""

import json
import re
from collections import Counter

import pytest
from calibrating import write_text
from tiny_model import TEMPLATE, write_model

import bitmill
from bitmill.base.progress import silently
from bitmill.calibration import quantize_model
from bitmill.calibration.data import seed_prompts, windows
from bitmill.calibration.data.synthetic import write_synthetic_set
from bitmill.checkpoints.opening import open_checkpoint
from bitmill.text.processor import TextProcessor

pytestmark = pytest.mark.usefixtures("one_thread")
KINDS = ["prose", "code", "other languages", "chat"]


@pytest.fixture
def dense(tmp_path):
    return write_model(tmp_path / "dense", max_position_embeddings=128)


def mix_of(folder, template):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    source = open_checkpoint(folder)
    processor = TextProcessor(source.text, source.config)
    return write_synthetic_set(source, processor, 12, 12, 0, silently), processor.tokenizer, source.graph()


def test_each_kind_has_its_share_and_its_openings(dense):
    written, tokenizer, graph = mix_of(dense, "{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE)
    assert Counter(window.kind for window in written) == dict.fromkeys(KINDS[:3], 5) | {"chat": 14}
    starts = dict(zip(KINDS, (seed_prompts.PROSE, seed_prompts.CODE, seed_prompts.LANGUAGES), strict=False))
    for kind, ids in ((window.kind, window.ids) for window in written):
        if kind == "chat":
            assert ids[:11] == [*b"2026-01-15", 256]
            assert bytes(ids[11:18]).startswith((b"user\n", b"system\n"))  # Tools go in a system message.
        else:
            assert max(ids) < 256 and any(text.encode().startswith(bytes(ids[:12])) for text in starts[kind])

    text = windows.Windows.of(written, tokenizer, graph)
    assert (len(text.fitted), text.length, text.held_out_kinds) == (24, 128, [*KINDS, "chat"])
    assert Counter(window.kind for window in text.fitted[:6]) == dict.fromkeys(KINDS[:3], 1) | {"chat": 3}


def test_a_window_is_one_chat_of_which_only_the_answers_are_scored(tmp_path):
    written, *_ = mix_of(write_model(tmp_path / "dense", max_position_embeddings=512), "Be brief." + TEMPLATE)
    chats = [window for window in written if window.kind == "chat" and window.ids[10:14] == [*b"user"]]
    assert chats
    for window in chats:
        marked = zip(window.ids, [False, *window.is_scored], strict=False)
        prompts = "".join(chr(id) for id, is_answer in marked if not is_answer)
        turn = f"{chr(256)}user\n[^{chr(257)}]*{chr(257)}\n{chr(256)}assistant\n"
        assert re.match(f"Be brief.{turn}{chr(257)}\n{turn}", prompts)
        assert prompts.count("Be brief.") == 1
    assert all(all(window.is_scored) for window in written if window.kind != "chat")


@pytest.mark.parametrize("template", ["", "{{ raise_exception('No.') }}", "{{ 1 / 0 }}"])
def test_without_a_working_template_there_is_no_chat(dense, template):
    assert Counter(window.kind for window in mix_of(dense, template)[0]) == dict.fromkeys(KINDS[:3], 5)


def test_a_file_is_blended_unless_told_not_to(dense, tmp_path, monkeypatch):
    text = write_text(tmp_path / "text.txt")
    seen, fit = [], quantize_model.fit
    monkeypatch.setattr(quantize_model, "fit", lambda model, own, *rest: seen.append(own) or fit(model, own, *rest))
    reports = [
        bitmill.quantize_model(dense, tmp_path / str(mix), calibration=text, bits=3, mix=mix) for mix in (True, False)
    ]
    fitted_to = (own.ids[: own.lengths.count(128) * 128].reshape(-1, 128) for own in seen)
    from_file = [Counter(set(ids) <= set(text.read_bytes()) for ids in each) for each in fitted_to]
    assert from_file == [{True: 16, False: 19}, {True: 16}]
    assert [list(report.kl_divergence_by_kind) for report in reports] == [["your text", *KINDS], ["your text"]]
    assert reports[0].kl_divergence == pytest.approx(reports[0].kl_divergence_by_kind["your text"])
    assert reports[0].divergence.by_kind["chat"].tokens == 2 * 63
    with pytest.raises(ValueError, match="needs a text of your own"):
        bitmill.quantize_model(dense, tmp_path / "out", calibrate=True, mix=False)


def test_a_model_too_large_to_write_is_calibrated_on_the_file_alone(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(quantize_model.recipe, "estimated_bytes", lambda *_: 1 << 60)
    with pytest.warns(UserWarning, match="on your text alone"):
        report = bitmill.quantize_model(dense, tmp_path / "out", calibration=write_text(tmp_path / "text.txt"), bits=4)
    assert list(report.kl_divergence_by_kind) == ["your text"]
    with pytest.raises(MemoryError, match="Calibrate on a file alone"):
        bitmill.quantize_model(dense, tmp_path / "own", calibrate=True)
