"""A forgiving JSON scanner, for the few values that the fast decoder rejects.

Kineto prints text without a JSON library, so one odd string spoils a file. Valid JSON passes through unchanged, and a
repair never reaches beyond one value.
"""

import re

import msgspec

MAX_NESTING = 200
REPAIR_REACH_BYTES = 1 << 18  # how far past a bare quote its string may end

SPACE = re.compile(rb"\s*+")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_QUOTE = re.compile(rb'\\[\\"]|"')
_WORD = re.compile(rb'[A-Za-z][^\n,:{}\[\]"]*+|[^\s,:{}\[\]"]++')  # text that lost its quotes may hold spaces
_LITERAL = re.compile(rb"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?|true|false|null")
_WHOLE_NUMBERS = re.compile(rb"\[(?:\s*+(?:0|[1-9]\d*+)\s*+,)*+\s*+(?:0|[1-9]\d*+)\s*+\]")
_EVENT_KEY = re.compile(
    rb'"(?:ph|cat|ts|dur|pid|tid|External id|correlation|Input Dims|Input type|In msg nelems)"\s*:|"args"\s*:\s*\{'
)
_ENDS_MEMBER = re.compile(rb'\s*+(?:(?:,\s*+)++"(?:[^"\\]|\\.){0,1000}+"\s*+:|(?:,\s*+)*+\}\s*+(?:[,\]}{]|\Z))')
_ENDS_ELEMENT = re.compile(rb'\s*+(?:,\s*+(?:["\[{\]\d-]|true|false|null)|\]\s*+[,\]}])')


class StarvedError(Exception):
    """The value goes on beyond the bytes at hand."""


class BeyondRepairError(Exception):
    """The text can't be made JSON by changing one value."""

    def __init__(self, position: int, cause: str) -> None:
        super().__init__(cause)
        self.position = position


class TooDeepError(BeyondRepairError):
    """Lists and objects nest beyond the limit."""


class Mender:
    """Rewrites one value of `text` as valid JSON, noting in `faults` what it had to change."""

    def __init__(self, text: bytes, position: int, *, final: bool) -> None:
        self.text, self.position, self.final = text, position, final
        self.faults: set[str] = set()

    def value(self, depth: int = 0, ending: re.Pattern[bytes] = _ENDS_MEMBER) -> bytes:
        """The next value. `ending` is what follows a string's true closing quote here."""
        if depth > MAX_NESTING:
            raise TooDeepError(self.position, f"lists and objects nest deeper than the limit of {MAX_NESTING}")
        match self._peek():
            case b"{":
                return self._object(depth + 1)
            case b"[":
                return self._array(depth + 1)
            case b'"':
                return self._string(ending)
            case b"," | b"}":
                self.faults.add("a key with no value")
                return b"null"
            case _:
                return self._word()

    def key(self) -> bytes:
        """The next key, passing over its colon."""
        if self._peek() != b'"':
            raise self._unexpected("a key")
        key = self._take(_STRING)
        if self._peek() != b":":
            raise self._unexpected("a colon")
        self.position += 1
        return self._valid_string(key)

    def _peek(self) -> bytes:
        self._take(SPACE)
        return self.text[self.position : self.position + 1]

    def _take(self, pattern: re.Pattern[bytes]) -> bytes:
        found = pattern.match(self.text, self.position)
        if found is None or found.end() == len(self.text):
            raise StarvedError
        self.position = found.end()
        return found[0]

    def _unexpected(self, wanted: str) -> BeyondRepairError:
        found = self.text[self.position : self.position + 1].decode("latin-1")
        return BeyondRepairError(self.position, f"found {found!a} where {wanted} belongs")

    def _has_more(self, closer: bytes, *, first: bool) -> bool:
        """Pass over the commas before an item, or over the container's end."""
        commas = 0
        while (mark := self._peek()) == b",":
            commas, self.position = commas + 1, self.position + 1
        needed = 0 if first or mark == closer else 1
        if commas < needed:
            raise self._unexpected("a comma")
        if commas > needed:
            self.faults.add("a stray comma")
        self.position += mark == closer
        return mark != closer

    def _object(self, depth: int) -> bytes:
        self.position += 1
        members: list[bytes] = []
        while self._has_more(b"}", first=not members):
            members.append(self.key() + b":" + self.value(depth))
        return b"{" + b",".join(members) + b"}"

    def _array(self, depth: int) -> bytes:
        if _WHOLE_NUMBERS.match(self.text, self.position):  # a large job lists its ranks by the thousand
            return self._take(_WHOLE_NUMBERS)
        self.position += 1
        elements: list[bytes] = []
        while self._has_more(b"]", first=not elements):
            elements.append(self.value(depth, _ENDS_ELEMENT))
        return b"[" + b",".join(elements) + b"]"

    def _word(self) -> bytes:
        if not _WORD.match(self.text, self.position):
            raise self._unexpected("a value")
        word = self._take(_WORD).rstrip()
        if _LITERAL.fullmatch(word):
            return word
        self.faults.add("an unquoted word such as inf")
        return b"null"

    def _string(self, ending: re.Pattern[bytes]) -> bytes:
        start = self.position
        plain = _STRING.match(self.text, start)
        if plain and ending.match(self.text, plain.end()):
            self.position = plain.end()
        else:
            self.position = self._closing_quote(ending, plain.end() if plain else len(self.text))
        return self._valid_string(self.text[start : self.position])

    def _closing_quote(self, ending: re.Pattern[bytes], first_quote: int) -> int:
        """Where a string with bare quotes ends. Those mostly come in pairs, so an end that leaves them so is best."""
        start, reach = self.position + 1, first_quote + REPAIR_REACH_BYTES
        other_key = _EVENT_KEY.search(self.text, start, reach)
        at_end = other_key is None and reach > len(self.text)
        if at_end and not self.final:
            raise StarvedError
        bare, unpaired_end = 0, None
        for quote in _QUOTE.finditer(self.text, start, other_key.start() if other_key else reach):
            if quote[0].endswith(b'"') and ending.match(self.text, quote.end()):
                if quote[0] == b'"' and bare % 2 == 0:
                    return quote.end()
                unpaired_end = unpaired_end or quote.end()
            bare += quote[0] == b'"'
        if unpaired_end:
            return unpaired_end
        if at_end:
            raise StarvedError
        raise BeyondRepairError(self.position, "a string runs on into other keys")

    def _valid_string(self, quoted: bytes) -> bytes:
        try:
            msgspec.json.decode(quoted)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return self._requoted(quoted[1:-1])
        return quoted

    def _requoted(self, raw: bytes) -> bytes:
        """The writer escaped nothing in this string, so its backslashes are literal too."""
        text = raw.decode(errors="replace")
        found = {
            "bare quotes in a string": '"' in text,
            "unescaped backslashes": "\\" in text,
            "control characters in a string": min(text) < " ",
            "bytes that aren't UTF-8": text.encode() != raw,
        }
        self.faults.update(fault for fault, present in found.items() if present)
        return msgspec.json.encode(text)
