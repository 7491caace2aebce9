"""Finds where each call ends, in the text that follows an opening marker."""

from stbon_engine.parsing.formats import CallFormat


class CallScanner:
    """Follows JSON's strings and braces, so that a marker inside an argument ends nothing."""

    def __init__(self, calls: CallFormat) -> None:
        self.closed = False
        self.unfinished = ""
        """The call that is being read."""
        self._format = calls
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def scan(self, text: str) -> tuple[list[str], str]:
        """The calls that end in this text, and what is left of it once the block has closed."""
        calls: list[str] = []
        layout, close = self._format.layout, self._format.close
        for index, character in enumerate(text):
            if not self.unfinished:
                if character == "]" and not close:
                    self.closed = True
                    return calls, text[index + 1 :]
                if character.isspace() or character in ",;" or self._is_list_bracket(character):
                    continue
                if layout == "bare" and character != "{":
                    self.closed = True
                    return calls, text[index:]
            self.unfinished += character
            if self._ends_object(character):
                calls.append(self.unfinished)
                self.unfinished, self.closed = "", layout == "named"
            elif close and not self._in_string and self.unfinished.endswith(close):
                if malformed := self.unfinished.removesuffix(close).strip():
                    calls.append(malformed)
                self.unfinished, self.closed = "", True
            if self.closed:
                return calls, text[index + 1 :]
        return calls, ""

    def _is_list_bracket(self, character: str) -> bool:
        return character in "[]" and self._format.layout in ("list", "object")

    def _ends_object(self, character: str) -> bool:
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped, self._in_string = character == "\\", character != '"'
        elif character == '"':
            self._in_string = self._depth > 0
        elif character == "{":
            self._depth += 1
        elif character == "}" and self._depth:
            self._depth -= 1
            return self._depth == 0
        return False
