"""Checks on the checkpoint folder: nothing that is needed ever goes, and nothing else stays."""

import json
from functools import lru_cache

from psrpc.checkpoint import catalog, manifest
from psrpc.checkpoint.folder import Folder
from tests.simulator.contents import resolve
from tests.simulator.storage import url_of


def check_nothing_needed_is_gone(world):
    """Called after every change to a file."""
    files = world.storage.files
    current, retired = _ids(files, manifest.FILE), _ids(files, manifest.RETIRED)
    present = set(map(url_of, files))
    for saved in world.saved:
        if saved.manifest.id in current:
            gone = (saved.needed_ids - current - retired) | (saved.needed_files - present)
            assert not gone, f"{saved.url} looks whole, but {min(gone)} has gone"


def check_storage(world):
    """Every checkpoint still reads as it did, and none that was promised has gone."""
    urls, last = world.storage.checkpoints(), {saved.url: saved for saved in world.saved}
    for url in urls:
        assert resolve(url).contents == last[url].contents, f"{url} has changed"
    assert {saved.url for saved in _promised(world)} <= set(urls), "a checkpoint has gone"
    if whole := [saved for saved in _promised(world) if not saved.manifest.partial]:
        assert catalog.latest(Folder.at(world.plan.checkpoint_dir)).url == whole[-1].url


def check_nothing_else_stays(world):
    """For after an automatic save on storage that works."""
    by_id, needed = {saved.manifest.id: saved for saved in world.saved}, set()
    waiting = [saved.manifest.id for saved in _promised(world)]
    while waiting:  # A checkpoint is kept whole, with the parents of all its tables.
        needed.add(saved_id := waiting.pop())
        waiting += by_id[saved_id].needed_ids - needed
    ever_retired = {
        _id(content) for path, content in world.storage.changes if path.endswith(manifest.RETIRED)
    }
    for path in world.storage.files:
        name, inner, *_ = url_of(path).removeprefix(f"{world.plan.checkpoint_dir}/").split("/")
        saved_id = _id(world.storage.files[path]) if inner == manifest.FILE else manifest.id_of(inner)
        # What a failed save leaves under a name of the user's waits for the next save of that name.
        if catalog.is_automatic(name) or saved_id in ever_retired:
            assert saved_id in needed, f"{path} is left for good"


def _promised(world):
    last = [saved for saved in world.saved if saved is world.saved_at(saved.url)]
    automatic = [saved for saved in last if "/auto-" in saved.url]
    return [saved for saved in last if saved not in automatic[: -world.plan.keep]]


def _ids(files, name):
    return {_id(content) for path, content in files.items() if path.endswith(name)}


@lru_cache(maxsize=256)
def _id(content):
    try:
        return json.loads(content)["id"]
    except (ValueError, TypeError):  # It is half written, or removed.
        return None
