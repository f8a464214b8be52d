"""How an audit or a comparison tells its caller what it is doing."""

from pathlib import Path
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Observer(Generic[Item]):
    """Ignores everything, unless a subclass says otherwise. `note` may be called from any thread."""

    def started(self, total: int, stored: int, folder: Path) -> None: ...

    def finished(self, item: Item) -> None: ...

    def note(self, message: str) -> None: ...
