"""From the bytes of a text file to its characters."""

import logging
import re
from pathlib import Path

import charset_normalizer

from heron_bench.errors import InputError

_OPTION = "--encoding (`encoding:` in a benchmark)"
_EXAMPLES = "such as cp1252, cp1251, gbk or shift_jis"
# In Windows-1252 their UTF-8 bytes read as "Ã©" or "â€™", which nobody writes.
_SURELY_UTF_8 = re.compile("[\xa0-\xff\u2000-\u20ff\ufeff\U0001f000-\U0001faff]")

log = logging.getLogger(__name__)


def check_encoding(name: str) -> None:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise InputError(
            f'there is no text encoding "{name}". Give one that Python knows, {_EXAMPLES}.'
        ) from None


def read_text(path: Path, encoding: str | None) -> str:
    raw = path.read_bytes()
    if not raw:
        raise InputError("it is empty. Give a table with texts and labels.")
    try:
        content = raw.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        content = _decode_other(path, error, encoding)
    if "\0" in content:
        raise _not_text(content.encode(errors="replace"))
    return content.removeprefix("\ufeff")


def _decode_other(path: Path, error: UnicodeDecodeError, encoding: str | None) -> str:
    raw = error.object
    line = _line_after(raw[: error.start].decode(encoding or "utf-8", "replace").encode())
    fault = f"line {line} is not valid {encoding or 'UTF-8'} (byte 0x{raw[error.start]:02X})"
    remedy = f"mend that line, or name the file's encoding with {_OPTION}, {_EXAMPLES}."
    if encoding:
        raise InputError(f"{fault}. Either {remedy}")
    match = charset_normalizer.from_bytes(raw, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None or (match.encoding == "cp1252" and _is_partly_utf_8(raw)):
        raise _not_text(raw) if b"\0" in raw else InputError(f"{fault}. Either {remedy}")
    if match.encoding == "cp1252":
        log.warning("%s was read as Windows-1252, since %s. If it is not, %s", path, fault, remedy)
    return str(match)


def _is_partly_utf_8(raw: bytes) -> bool:
    """A few bytes of Windows-1252 can be valid UTF-8 by chance, as those of "É”" are."""
    valid = raw.decode(errors="ignore")
    stray_bytes = len(raw) - len(valid.encode())
    multi_byte = len(valid) - len(valid.encode("ascii", "ignore"))
    return multi_byte >= stray_bytes or bool(_SURELY_UTF_8.search(valid))


def _line_after(start: bytes) -> int:
    return len((start + b".").splitlines())


def _not_text(raw: bytes) -> InputError:
    line = _line_after(raw.partition(b"\0")[0])
    return InputError(
        f"it is not readable text: line {line} holds a NUL byte. Delete that if it is a stray one. "
        "Otherwise unpack the file if it is compressed, save it as UTF-8 CSV or as .xlsx, or name "
        f"its encoding, such as utf-16-le, with {_OPTION}."
    )
