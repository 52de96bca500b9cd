"""A view's changes, so that storing or sending one costs no more for a large view than for a small one.

Tables, sessions and groups are listed by rising id, and no two share one. All else is the view's *head*.
"""

from bisect import bisect_left
from operator import attrgetter
from typing import Any

from psrpc.v1 import common_pb2 as pb
from psrpc.v1.scheduler_pb2 import ViewChange

_LISTS = ("tables", "sessions", "groups")
_ID = attrgetter("id")


def find(items: Any, item_id: int) -> Any:
    """The table, session or group with this id, or None."""
    at = _place(items, item_id)
    return None if at is None else items[at]


def head_of(view: pb.View) -> pb.View:
    return pb.View(**{field.name: value for field, value in view.ListFields() if field.name not in _LISTS})


def apply(view: pb.View, change: ViewChange) -> None:
    if change.HasField("head"):
        for field, _ in view.ListFields():
            if field.name not in _LISTS:
                view.ClearField(field.name)
        view.MergeFrom(change.head)
    view.version = change.version
    for name in _LISTS:
        items = getattr(view, name)
        for item_id in reversed(change.removed):
            if (at := _place(items, item_id)) is not None:
                del items[at]
        for item in getattr(change, name):
            (find(items, item.id) or items.add()).CopyFrom(item)
    for rank in change.ranks:
        find(view.groups, rank.group).ranks[rank.rank] = rank.state


class Journal:
    """Every change to a table, session or group is noted here. Any other rise in version changed the head."""

    def __init__(self, view: pb.View) -> None:
        self._view = view
        self._version = view.version
        self._has_new_head = False
        self._lists: dict[int, str] = {}
        self._ranks: set[tuple[int, int]] = set()

    def add(self, name: str, /, **fields: Any) -> Any:
        """Ids are versions, so they only rise."""
        self.note(name, self._view.version + 1)
        return getattr(self._view, name).add(id=self._view.version, **fields)

    def note(self, name: str, item_id: int) -> None:
        self._lists[item_id] = name
        self._raise_version()

    def note_rank(self, group_id: int, rank: int) -> None:
        self._ranks.add((group_id, rank))
        self._raise_version()

    def remove(self, name: str, item_id: int) -> None:
        self.note(name, item_id)
        items = getattr(self._view, name)
        del items[_place(items, item_id)]

    def remove_all(self, name: str) -> None:
        items = getattr(self._view, name)
        self._lists |= dict.fromkeys(map(_ID, items), name)
        self._raise_version()
        del items[:]

    def take(self) -> ViewChange:
        """All that has changed since the last call."""
        view = self._view
        change = ViewChange(version=view.version)
        if self._has_new_head or view.version != self._version:
            change.head.CopyFrom(head_of(view))
        for item_id, name in sorted(self._lists.items()):
            if item := find(getattr(view, name), item_id):
                getattr(change, name).append(item)
            else:
                change.removed.append(item_id)
        for group_id, rank in sorted(self._ranks):
            if group_id not in self._lists:
                change.ranks.add(group=group_id, rank=rank, state=find(view.groups, group_id).ranks[rank])
        self._version, self._has_new_head, self._lists, self._ranks = view.version, False, {}, set()
        return change

    def _raise_version(self) -> None:
        self._has_new_head |= self._view.version != self._version
        self._version = self._view.version = self._view.version + 1


def _place(items: Any, item_id: int) -> int | None:
    at = bisect_left(items, item_id, key=_ID)
    return at if at < len(items) and items[at].id == item_id else None
