"""Decoding a file's bytes, with checks against a wrong encoding."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import pyarrow as pa

from mmists_jax.errors import InputError

BLOCK_BYTE_COUNT = 2**24
# Python's names for what `UnicodeDammit` may find.
ENCODINGS = ("utf-8", "cp1252", "utf-16le", "utf-16be", "utf-32le", "utf-32be")
_UTF8_SEQUENCE = rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}"
# Windows-1252 text forms such a sequence only by accident, as "ß" before a closing quote does.
MAX_ACCIDENTAL_FRACTION = 0.1
# Western words have accents on few letters. Read as Windows-1252, other scripts have them on all.
_OTHER_SCRIPT = rb"(?![\x80-\xff]*([\x80-\xff])\1\1)[\xc0-\xff][\xa1-\xff]{3}"


def iterate_utf8_blocks(path: Path, encoding: str | None) -> Iterator[bytes]:
    """The file's text as UTF-8, in at least one block.

    A file in another encoding is decoded in one piece, as the checks of its bytes need them all.
    """
    blocks = _iterate_blocks(path)
    first, second = next(blocks, b""), next(blocks, b"")
    if not (second and _is_plain_utf8(path, encoding)):
        yield decode_text(b"".join([first, second, *blocks]), encoding, path).encode()
        return
    yield from (first.removeprefix(codecs.BOM_UTF8), second)
    yield from blocks


def _iterate_blocks(path: Path) -> Iterator[bytes]:
    with pa.input_stream(path) as stream:
        yield from iter(lambda: stream.read(BLOCK_BYTE_COUNT), b"")


def _is_plain_utf8(path: Path, encoding: str | None) -> bool:
    """Whether `decode_text` would change nothing in the file but a byte-order mark."""
    try:
        if codecs.lookup(encoding or "utf-8").name not in ("utf-8", "utf-8-sig"):
            return False
        texts = codecs.iterdecode(_iterate_blocks(path), "utf-8")
        return not any(_has_zero_bytes(text) for index, text in enumerate(texts) if index == 0)
    except (LookupError, UnicodeDecodeError):
        return False


def _has_zero_bytes(text: str) -> bool:
    return "\0" in re.sub(r"\0+(?=[\0,;|\t\r\n\"]|$)", "", text[:1000])  # not a cell's padding


def decode_text(content: bytes, encoding: str | None, path: Path) -> str:
    if not content:
        return ""
    if encoding is not None:
        try:
            return content.decode(encoding).removeprefix("\ufeff")
        except LookupError:
            raise InputError(
                f"--encoding {encoding!r} is not a known text encoding; try utf-8 or cp1252"
            ) from None
        except UnicodeDecodeError as error:
            _raise_byte_error(content, error.start, path, f"is not valid {encoding}")

    from bs4.dammit import UnicodeDammit  # imported lazily, as only CSV files need it

    decoded = UnicodeDammit(content, user_encodings=list(ENCODINGS[:2]))
    if decoded.original_encoding == "cp1252":
        _check_windows_1252(content, path)
    elif decoded.original_encoding not in ENCODINGS:
        _raise_byte_error(content, _find_invalid_utf8(content), path, "is not UTF-8")
    text = decoded.unicode_markup or ""
    if _has_zero_bytes(text):
        raise InputError(
            f"{path} holds zero bytes, so it is binary, or UTF-16 with no byte-order mark; save "
            "it as CSV, or pass --encoding utf-16-le"
        )
    return text


def _check_windows_1252(content: bytes, path: Path) -> None:
    """Almost any bytes decode as Windows-1252, so successful decoding is no evidence."""
    # A0 BB is a French closing quote.
    sequences = re.findall(_UTF8_SEQUENCE, content.replace(b"\xa0\xbb", b""))
    high_byte_count = len(content.translate(None, bytes(range(128))))
    if (
        content.startswith(b"\xef\xbb\xbf")
        or any(sequence[0] in b"\xc2\xc3" for sequence in sequences)
        or 2 * len(sequences) > MAX_ACCIDENTAL_FRACTION * high_byte_count
    ):
        problem = "is not UTF-8, although other text in the file is"
        _raise_byte_error(content, _find_invalid_utf8(content), path, problem)
    if match := re.search(_OTHER_SCRIPT, content):
        problem = "starts a word that is neither UTF-8 nor Windows-1252"
        _raise_byte_error(content, match.start(), path, problem)


def _find_invalid_utf8(content: bytes) -> int:
    try:
        content.decode()
    except UnicodeDecodeError as error:
        return error.start
    return 0


def _raise_byte_error(content: bytes, offset: int, path: Path, problem: str) -> NoReturn:
    line_number = len(content[: offset + 1].splitlines())
    raise InputError(
        f"{path}, line {line_number}: byte 0x{content[offset]:02x} at offset {offset} {problem}; "
        "correct it, or name the file's encoding, as in --encoding cp1251"
    ) from None
