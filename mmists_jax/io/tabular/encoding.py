"""Decoding a file's bytes, with checks against a wrong encoding."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from mmists_jax.errors import InputError
from mmists_jax.io.tabular.compression import open_decompressed

BLOCK_BYTE_COUNT = 2**24
_UTF8_SEQUENCE = rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}"
# Windows-1252 text forms such a sequence only by accident, as "ß" before a closing quote does.
MAX_ACCIDENTAL_FRACTION = 0.1
# Western words have accents on few letters. Read as Windows-1252, other scripts have them on all.
_OTHER_SCRIPT = rb"(?![\x80-\xff]*([\x80-\xff])\1\1)[\xc0-\xff][\xa1-\xff]{3}"
_UNKNOWN_ENCODING = "is not UTF-8, and the file as a whole is not Windows-1252"


def iterate_utf8_blocks(path: Path, encoding: str | None) -> Iterator[bytes]:
    """Yields the file's text as UTF-8, without a byte-order mark, in one pass over the file."""
    texts = filter(None, _iterate_texts(path, encoding))
    opening = next(texts, "").removeprefix("\ufeff")
    if encoding is None and _has_zero_bytes(opening):
        raise InputError(
            f"{path} holds zero bytes, so it is a binary format other than Parquet and Arrow, or "
            "UTF-16 with no byte-order mark; save it as CSV, or pass --encoding utf-16-le"
        )
    yield opening.encode()
    yield from map(str.encode, texts)


def _iterate_blocks(path: Path) -> Iterator[bytes]:
    """Each block ends with a line, so that it splits no UTF-8 sequence."""
    with open_decompressed(path) as stream:
        yield from iter(lambda: stream.read(BLOCK_BYTE_COUNT) + stream.readline(), b"")


def _iterate_texts(path: Path, stated_encoding: str | None) -> Iterator[str]:
    """Without `stated_encoding`, the first block that is not ASCII determines the encoding."""
    encoding = stated_encoding
    decoder = _build_decoder(encoding or "ascii")
    end = 0
    try:
        for block in _iterate_blocks(path):
            start = end
            end += len(block)
            if encoding is None and not block.isascii():
                encoding = _detect_encoding(block)
                decoder = _build_decoder(encoding)
                first_non_ascii = start + len(block) - len(block.lstrip(bytes(range(128))))
            if stated_encoding is None and encoding == "cp1252":
                _check_windows_1252(block, start, first_non_ascii, path)
            yield decoder.decode(block)
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        is_inferred = stated_encoding is None and encoding in ("utf-8", "cp1252")
        problem = _UNKNOWN_ENCODING if is_inferred else f"is not valid {encoding}"
        _raise_byte_error(path, end - len(error.object) + error.start, problem)
    except UnicodeError as error:  # as for UTF-16 with no byte-order mark
        raise InputError(f"{path} is not valid {encoding}: {error}") from None


def _build_decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "a".encode(encoding)  # rejects codecs that are not for text, such as base64
        return codecs.getincrementaldecoder(encoding)()
    except LookupError:
        raise InputError(
            f"--encoding {encoding!r} is not a known text encoding; try utf-8 or cp1252"
        ) from None


def _detect_encoding(block: bytes) -> str:
    from bs4.dammit import UnicodeDammit  # imported lazily, as ASCII files do not need it

    decoded = UnicodeDammit(block, user_encodings=["utf-8", "cp1252"])
    fallback = "cp1252" if decoded.original_encoding == "cp1252" else "utf-8"
    return decoded.detector.sniffed_encoding or fallback


def _has_zero_bytes(text: str) -> bool:
    return "\0" in re.sub(r"\0+(?=[\0,;|\t\r\n\"]|$)", "", text[:1000])  # not a cell's padding


def _check_windows_1252(block: bytes, start: int, first_non_ascii: int, path: Path) -> None:
    """Almost any bytes decode as Windows-1252, so successful decoding is no evidence.

    `start` and `first_non_ascii` are offsets in the file.
    """
    # A0 BB is a French closing quote.
    sequences = re.findall(_UTF8_SEQUENCE, block.replace(b"\xa0\xbb", b""))
    high_byte_count = len(block.translate(None, bytes(range(128))))
    if (
        any(sequence[0] in b"\xc2\xc3" for sequence in sequences)
        or 2 * len(sequences) > MAX_ACCIDENTAL_FRACTION * high_byte_count
    ):
        try:
            block.decode()
        except UnicodeDecodeError as error:
            _raise_byte_error(path, start + error.start, _UNKNOWN_ENCODING)
        _raise_byte_error(path, first_non_ascii, _UNKNOWN_ENCODING)
    if match := re.search(_OTHER_SCRIPT, block):
        problem = "starts a word that is neither UTF-8 nor Windows-1252"
        _raise_byte_error(path, start + match.start(), problem)


def _raise_byte_error(path: Path, offset: int, problem: str) -> NoReturn:
    line_number = 0
    remaining_count = offset
    for block in _iterate_blocks(path):
        line_number += len(block[: remaining_count + 1].splitlines())
        if remaining_count < len(block):
            break
        remaining_count -= len(block)
    raise InputError(
        f"{path}, line {line_number}: byte 0x{block[remaining_count]:02x} at offset {offset} "
        f"{problem}; correct it, or name the file's encoding, as in --encoding cp1251"
    ) from None
