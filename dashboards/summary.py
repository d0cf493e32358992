"""The weekly summary: Markdown for people, and JSON for programs."""

import json
import re
from collections.abc import Sequence

from calib.dashboards.contents import Contents
from calib.dashboards.findings import Finding, changes, counted, findings, headline, waiting_ids

FORMAT_VERSION = 1
MOST_OF_A_KIND = 8  # sentences: a chat message has room for a few thousand characters

_SECTIONS = {
    "Why the gate tripped": ("Gate",),
    "What changed": ("Changed", "Stopped", "Drift", "Slow at first sight", "Before the upgrade", "Accepted"),
    "What to look at": ("Accuracy", "Most time", "Least accurate", "Not covered"),
}
_UNLABELLED = ("Gate", "Changed", "Drift", "Accuracy")  # their sentences say what they are about
# A word that no Markdown dialect or chat turns into formatting, a link or a mention.
_INERT_WORD = re.compile(
    r"(?!.*www\.)\(?[+−×]?[^\W_]+(?:(?:[_.,/=×–'’+-]|%)[^\W_]+)*[%×]?\)?[.,:;]?|[→×÷=–]", re.IGNORECASE
)
_WORD = re.compile(r"\S+")
_UNPRINTABLE = re.compile("[\\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]+")


def as_markdown(contents: Contents, gate_reasons: Sequence[str]) -> str:
    """A summary to paste into a chat or a CI job's page."""
    found = findings(contents, gate_reasons, MOST_OF_A_KIND)
    waiting = len(waiting_ids(contents))
    lines = [f"## calib: {_sentence(headline(contents, gate_reasons))}"]
    for heading, topics in _SECTIONS.items():
        items = [_item(finding) for finding in found if finding.topic in topics]
        lines += ["", f"**{heading}**", "", *items] if items else []
    if waiting:
        lines += ["", "If a change is expected: `calib accept ID --note TEXT`"]
    return "\n".join([*lines, "", f"{' '.join(colophon(contents))} The plots are in index.html.", ""])


def _item(finding: Finding) -> str:
    label = "" if finding.topic in _UNLABELLED else f"{finding.topic}: "
    return f"- {label}{_sentence(finding)}"


def _sentence(finding: Finding) -> str:
    return _inert(finding.text) + (f" Id `{finding.change_id}`." if finding.change_id else "")


def _inert(text: str) -> str:
    """The text on one line, with any word that Markdown could act on set as code."""

    def protect(word: re.Match[str]) -> str:
        if _INERT_WORD.fullmatch(word[0]):
            return word[0]
        opening, name, closing = _apart_from_punctuation(word[0])
        fence = "`" * (1 + max(map(len, re.findall("`+", name)), default=0))
        padding = " " if len(fence) > 1 else ""
        return f"{opening}{fence}{padding}{name}{padding}{fence}{closing}"

    return _WORD.sub(protect, _UNPRINTABLE.sub(" ", text))


def _apart_from_punctuation(word: str) -> tuple[str, str, str]:
    """A word, between the sentence's marks before and after it. Its own brackets stay in it."""
    start, end = int(word.startswith("(") and word.count("(") > word.count(")")), len(word)
    while end > start + 1 and (
        word[end - 1] in ".,:;" or (word[end - 1] == ")" and word.count(")", 0, end) > word.count("(", 0, end))
    ):
        end -= 1
    return (word[:start], word[start:end], word[end:]) if start < end else ("", word, "")


def colophon(contents: Contents) -> list[str]:
    """What the results were made from, and by what."""
    calibration = "No calibration."
    if contents.calibrated_at:
        calibration = f"Calibration {contents.calibration_id}, {contents.calibrated_at:%Y-%m-%d}."
    sources = counted(contents["sources"]["source_id"].n_unique(), "source")
    sizes = f"{sources}, {counted(len(contents['accuracy']), 'series')}."
    return [calibration, sizes, f"calib {contents.release}."]


def as_json(contents: Contents, gate_reasons: Sequence[str], edition: str | None = None) -> str:
    """The same for a program, with every change and every series."""
    document = {
        "format_version": FORMAT_VERSION,
        "calib_version": contents.release,
        "edition": edition,
        "calibration_id": contents.calibration_id,
        "calibrated_at": contents.calibrated_at and f"{contents.calibrated_at:%Y-%m-%dT%H:%M:%SZ}",
        "gate": {"tripped": bool(gate_reasons), "reasons": list(gate_reasons)},
        "findings": [
            {"topic": finding.topic, "text": finding.text}
            for finding in findings(contents, gate_reasons, MOST_OF_A_KIND)
        ],
        "changes": changes(contents).drop("series").to_dicts(),
        "lost_coverage": contents["lost"].to_dicts(),
        "accuracy": contents["accuracy"].to_dicts(),
        "refused": contents["refusals"].filter(status="refused").drop("status").to_dicts(),
        "headline": headline(contents, gate_reasons).text,
    }
    return json.dumps(document, indent=1, allow_nan=False) + "\n"
