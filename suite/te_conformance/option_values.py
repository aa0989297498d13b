"""Parsers for the values of options, which the command and the plugin share."""

import re
from argparse import ArgumentTypeError

LONGEST_SECONDS = 30 * 24 * 3600
LARGEST_COUNT = 2**22


def duration(text: str) -> float:
    given = re.fullmatch(r"(\d*\.?\d+) ?([smh])", text)
    seconds = float(given[1]) * {"s": 1, "m": 60, "h": 3600}[given[2]] if given else 0
    if not 0 < seconds <= LONGEST_SECONDS:
        raise ArgumentTypeError(f"{text!r} is not like 90s, 10m or 2h, up to 30 days")
    return seconds


def gpu_count(text: str) -> int:
    given = re.fullmatch(r"gpus=([1-9]\d{0,3})", text)
    if not given:
        raise ArgumentTypeError(f"{text!r} is not like gpus=8")
    return int(given[1])


def count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= LARGEST_COUNT):
        raise ArgumentTypeError(f"{text!r} is not a number from 1 to {LARGEST_COUNT}")
    return int(text)
