"""Replaces personal data and secrets with placeholders.

Every pattern starts with a literal or waits for one to be found, and none can backtrack far.
"""

import ipaddress
import re
from collections import Counter
from collections.abc import Callable

_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:[\w\s+/=:,\\.\"']|-(?!----)){40,}"
    r"(?:-----END [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----)?"
)
_TOKENS = [
    (start, re.compile(rf"{re.escape(start)}(?<![A-Za-z0-9]{re.escape(start)}){rest}", re.ASCII))
    for starts, rest in {
        ("AKIA", "ASIA"): r"[A-Z0-9]{16}\b",
        ("ghp_", "gho_", "ghu_", "ghs_", "github_pat_", "hf_", "npm_"): r"(?=\w{0,30}[A-Z])\w{30,}",
        ("sk-", "sk_live_", "glpat-", "xoxb-", "xoxp-", "AIza"): r"(?=[\w-]{0,40}\d)[\w-]{20,}",
        ("eyJ",): r"[\w-]{10,2000}\.eyJ[\w-]{10,8000}\.[\w-]{10,}",
    }.items()
    for start in starts
]
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{1,64}:)([^\s/@<{$%][^\s/@]{2,127})(?=@)")
_SECRET_NAMES = ("passw", "secret", "token", "api_key", "apikey", "api-key", "access_key")
_ASSIGNED = re.compile(
    r"([=:][ \t]{0,3}[\"']?)((?=[^\s\"']{0,40}\d)[\w+/=!#$%&*^~-]{8,200})(?=[\"'\s;,]|$)", re.ASCII
)
_DOMAIN = re.compile(
    r"@(?:[A-Za-z0-9-]{1,63}\.){1,5}(?i:com|org|net|edu|gov|mil|int|info|biz|name|dev|app|xyz|"
    r"email|online|tech|cloud|[a-z]{2})(?![\w(-]|\.\w)"
)
_MAILBOX = re.compile(r"[\w.+-]{1,64}\Z")
_EXAMPLES = ("example.com", "example.org", "example.net")
_NUMBER = re.compile(r"[0-9+(][0-9 ().-]{5,}[0-9]")
_NUMBERS = re.compile(
    r"(?<![\w.+-])(?:"
    r"(?P<ip>(?:\d{1,3}\.){3}\d{1,3})"
    r"|(?P<card>[3-6]\d{3}([ -]?)(?:\d{4}\3\d{4}\3\d{4}|\d{6}\3\d{5}))"
    r"|(?P<ssn>\d{3}-\d{2}-\d{4})"
    r"|(?P<phone>\+[1-9]\d{0,2}(?:[ -]\(?\d{1,4}\)?){1,4}[ -]\d{2,8}|\+[1-9]\d{9,13}"
    r"|\([2-9]\d{2}\) ?\d{3}[ .-]\d{4}|(?:1-)?[2-9]\d{2}([.-])\d{3}\6\d{4})"
    r")(?![\w-]|\.\d)",
    re.ASCII,
)


def scrubbed(text: str) -> tuple[str, Counter[str]]:
    """With the number of replacements of each kind."""
    found: Counter[str] = Counter()
    text, found["private key"] = _KEY.subn("<PRIVATE_KEY>", text)
    for start, token in _TOKENS:
        if start in text:
            text, count = token.subn("<SECRET>", text)
            found["secret"] += count
    if "@" in text:
        text, found["password"] = _URL_PASSWORD.subn(r"\1<SECRET>", text)
        text = _replace(text, _DOMAIN, _email, found)
    lower = text.lower()
    if any(name in lower for name in _SECRET_NAMES):
        text = _replace(text, _ASSIGNED, _assigned, found)
    if any(digit in text for digit in "0123456789") and _NUMBER.search(text):
        text = _replace(text, _NUMBERS, _number, found)
    return text, +found


Detection = tuple[int, str] | None
"""Where it starts, and its kind."""


def _replace(
    text: str,
    pattern: re.Pattern[str],
    judge: Callable[[re.Match[str]], Detection],
    found: Counter[str],
) -> str:
    parts, done = [], 0
    for match in pattern.finditer(text):
        if (finding := judge(match)) and finding[0] >= done:
            start, kind = finding
            parts += [text[done:start], f"<{kind.upper().replace(' ', '_')}>"]
            done = match.end()
            found[kind] += 1
    return "".join([*parts, text[done:]])


def _email(domain: re.Match[str]) -> Detection:
    box = _MAILBOX.search(domain.string, max(0, domain.start() - 64), domain.start())
    if not box or box[0] == "git" or domain[0].lower().endswith(_EXAMPLES):
        return None
    return box.start(), "email"


def _assigned(match: re.Match[str]) -> Detection:
    """A value with letters and digits, under a name that says what it is."""
    before = match.string[max(0, match.start() - 40) : match.start()].rstrip(" \t\"']")
    name, value = re.split(r"[^\w-]", before)[-1].lower(), match[2]
    named = any(word in name for word in _SECRET_NAMES) and "tokeni" not in name
    # Without quotes, `token = next_token2` is code.
    literal = match[1][-1] in "\"'" or not re.fullmatch(r"[a-z_]+\d{0,2}|[A-Z_]+\d{0,2}", value)
    secret = named and literal and any(map(str.isalpha, value)) and not value.startswith("0x")
    return (match.start(2), "secret") if secret else None


def _number(match: re.Match[str]) -> Detection:
    digits = [int(c) for c in match[0] if c.isdigit()]
    if match["ip"]:
        return (match.start(), "ip address") if _public(match["ip"]) else None
    if match["card"]:
        luhn = sum(digits[::-2]) + sum(sum(divmod(2 * d, 10)) for d in digits[-2::-2])
        return None if luhn % 10 else (match.start(), "card number")
    if match["ssn"]:
        return match.start(), "id number"
    return (match.start(), "phone") if 9 <= len(digits) <= 15 else None


def _public(address: str) -> bool:
    """Four small numbers are more often a version or a section."""
    try:
        parsed = ipaddress.IPv4Address(address)
    except ValueError:
        return False
    return parsed.is_global and not parsed.is_multicast and max(parsed.packed) > 30
