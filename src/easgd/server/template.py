"""Getting a job's export template from one of its workers; see `leasing/template.py`."""

from weakref import WeakKeyDictionary

from easgd.protocol import messages as m
from easgd.server.members import Member


class TemplateInbox:
    def __init__(self, whole: bytes | None = None) -> None:
        self.whole = whole
        """Empty if the job's export cannot be made into one, and None until that is known."""
        self._maker: Member | None = None
        self._parts: WeakKeyDictionary[Member, bytearray] = WeakKeyDictionary()
        """Of all who were asked. One that seemed lost may only have been busy making it."""

    def is_expected(self, live: list[Member]) -> bool:
        return self.whole is None and any(member.offers_template for member in live)

    def is_wanted_of(self, member: Member, live: list[Member]) -> bool:
        if self.whole is None and self._maker not in live and member.offers_template:
            self._maker = member
            self._parts.setdefault(member, bytearray())
        return self.whole is None and member is self._maker

    def add(self, member: Member, part: m.UploadTemplate, data: m.Buffer) -> bool:
        """Returns whether that completed it."""
        if (parts := self._parts.get(member)) is None or part.offset != len(parts):
            return False
        parts += data
        if len(parts) < part.size:
            return False
        self.whole = bytes(parts)
        self._maker = None
        self._parts.clear()
        return True
