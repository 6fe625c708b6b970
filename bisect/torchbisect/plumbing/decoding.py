"""Bytes to text, for the files that people save."""


def decode(data: bytes) -> str:
    """A whole file's text. What is not Unicode is Windows-1252, which editors there call ANSI."""
    from bs4.dammit import UnicodeDammit

    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def encoding_of(head: bytes) -> str:
    """The codec of a stream, by its byte order mark alone: `head` may end inside a character."""
    from bs4.dammit import EncodingDetector

    return EncodingDetector.strip_byte_order_mark(head)[1] or "utf-8"
