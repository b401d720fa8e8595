"""Classifies the value that differs between two prompts, from its format and the label before it."""

import re
from enum import StrEnum


class DivergenceKind(StrEnum):
    TIMESTAMP = "timestamp"
    REQUEST_ID = "request_id"
    USER_NAME = "user_name"
    CHANGING_TEXT = "changing_text"
    TOOL_ORDER = "tool_order"
    TOOL_CHANGE = "tool_change"
    TRIMMED_HISTORY = "trimmed_history"


MAX_NAME_LENGTH = 80  # Includes details that change with the name, such as an address.
_LABEL_SEARCH_LENGTH = 40
_MAX_ADJACENT_DISTANCE = 8

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATETIME_FORMATS = (
    r"\d{4}[-/.年] ?\d{1,2}[-/.月] ?\d{1,2}日?",
    r"\d{1,2}[-/.]\d{1,2}[-/.]\d{2,4}",
    r"\d{1,2}[:时時h]\d{2}(?:[:分m]\d{2}(?:[.,]\d+)?)?(?: ?[ap]\.?m)?",
    r"20\d{6}[T_-]?\d{4,6}",
    r"(?:1[5-9]|2[01])\d{8}(?:\d{3}){0,3}(?:\.\d+)?",  # Unix time, in seconds or finer.
    rf"{_MONTH} +{_DAY}(?:,? \d{{4}})?",
    rf"{_DAY} (?:of )?{_MONTH}(?:,? \d{{4}})?",
    r"(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?(?![a-z])",
)
_DATETIME = f"(?:{'|'.join(_DATETIME_FORMATS)})"
_TIMESTAMP = re.compile(rf"(?<![a-z\d]){_DATETIME}(?:(?:[ ,T_-]{{1,3}}|,? at ){_DATETIME})*(?![a-y\d])", re.I)
_WORD = re.compile(r"[\w@.+-]*")
_HEX_ID = re.compile(r"[\da-f]{8}", re.I)
_LOGIN = re.compile(r"(?!id|msg)(?![a-f]+\d)[^\W\d_]{2,20}(?:\d{1,4}|[._][^\W\d_]{1,20}\d{0,4})", re.I)
_CLAUSE_END = re.compile(r"[.!?;]\s|\n(?=.*\w)")
_LABELS = re.compile(
    r"(?<![a-z])(?:(?P<timestamp>(?:date)?time(?:stamp)?|date|now|clock|today|epoch)"
    r"|(?P<request_id>req(?:uest)?|trace|session|correlation|nonce|uuid|run|ticket|conversation|span|txn)"
    r"|(?P<user_name>user(?:name)?|name[ds]?|customer|client|member|employee|patient|student|e-?mail|dear|hello"
    r"|(?:talking|speaking|chatting) (?:to|with)|assisting|helping|(?:logged|signed) in as))(?![a-z])"
    r"|(?P<user_name_>用户|姓名|ユーザー)",
    re.I,
)


def classify_change(before: str, after: str, changed_length: int) -> tuple[DivergenceKind, int]:
    """`before` and `after` are the text on each side of the first difference.

    Also returns the number of characters at the end of `before` that belong to the changing value.
    """
    for timestamp in _TIMESTAMP.finditer(before + after):
        if timestamp.start() <= len(before) <= timestamp.end():
            return DivergenceKind.TIMESTAMP, len(before) - timestamp.start()
    word_prefix = _get_leading_word(before[::-1])[::-1]
    word = (word_prefix + _get_leading_word(after)).strip(".")
    has_digits = any(map(str.isdigit, word))
    clause = _CLAUSE_END.split(before[-_LABEL_SEARCH_LENGTH - len(word_prefix) :])[-1]
    label, label_distance = None, 0
    for match in _LABELS.finditer(clause):
        label, label_distance = (
            (match.lastgroup or "").removesuffix("_"),
            len(clause) - len(word_prefix) - match.end(),
        )
    if label == DivergenceKind.USER_NAME and label_distance > _MAX_ADJACENT_DISTANCE and _HEX_ID.search(word):
        label = None
    if "@" in word or label == DivergenceKind.USER_NAME or (not label and _LOGIN.fullmatch(word)):
        kind = DivergenceKind.USER_NAME
    elif label == DivergenceKind.TIMESTAMP and has_digits and not re.search("[a-f]", word):
        kind = DivergenceKind.TIMESTAMP
    elif has_digits or (label == DivergenceKind.REQUEST_ID and changed_length <= MAX_NAME_LENGTH):
        kind = DivergenceKind.REQUEST_ID
    elif changed_length <= MAX_NAME_LENGTH / 2 and word[:1].isalpha() and not word[:1].islower():
        kind = DivergenceKind.USER_NAME
    else:
        kind = DivergenceKind.CHANGING_TEXT
    return kind, len(word_prefix)


def _get_leading_word(text: str) -> str:
    match = _WORD.match(text)
    return match[0] if match else ""
