"""Users' text, made to stay text in each format."""

import html
import re

_LATEX = {
    **{special: "\\" + special for special in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    # After \\ or \midrule, these would be read as the command's argument.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "−": "$-$",
    "–": "--",
    "×": r"$\times$",
    "Δ": r"$\Delta$",
    "ε": r"$\varepsilon$",
    "τ": r"$\tau$",
    "λ": r"$\lambda$",
    "…": r"\ldots{}",
}


def plain(text: object) -> str:
    """With line breaks, terminal controls and undecodable bytes spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def for_html(text: object) -> str:
    return html.escape(plain(text))


def for_latex(text: str) -> str:
    unligated = re.split(r"(?<=-)(?=-)", plain(text))
    return "{}".join("".join(_LATEX.get(c, c) for c in part) for part in unligated)


def for_markdown(text: str) -> str:
    """GitHub would also make a link of an address, and a picture of :name:."""
    escaped = re.sub(r"[\\`*_\[\]|~$#@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", plain(text))
    return html.escape(escaped, quote=False)


def for_spreadsheet(text: str) -> str:
    """Nothing may start a formula, even where a spreadsheet splits cells at semicolons."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", plain(text))
