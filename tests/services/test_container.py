import pytest

from psrpc.errors import ResourceExhaustedError
from psrpc.server import container

GIB = 2**30
V1_NONE = "9223372036854771712"


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "limit"),
    [
        ("0::/", [("/", "v2", "cgroup2")], {"v2/memory.max": GIB}, GIB),
        ("0::/", [("/", "v2", "cgroup2")], {"v2/memory.max": "max"}, 0),
        (
            "0::/pod/one",
            [("/", "v2", "cgroup2")],
            {"v2/pod/one/memory.max": "max", "v2/pod/memory.max": GIB},
            GIB,
        ),
        ("0::/../other", [("/", "v2", "cgroup2")], {"v2/memory.max": GIB}, 0),
        ("4:memory:/docker/x\n0::/", [("/docker/x", "v1", "cgroup")], {"v1/memory.limit_in_bytes": GIB}, GIB),
        (
            "4:cpu,memory:/job/step\n1:pids:/\n0::/",
            [("/", "pids", "cgroup"), ("/", "v1", "cgroup"), ("/", "v2", "cgroup2")],
            {"v1/memory.limit_in_bytes": V1_NONE, "v1/job/step/memory.limit_in_bytes": 2 * GIB},
            2 * GIB,
        ),
        ("4:memory:/", [("/", "v1", "cgroup")], {"v1/memory.limit_in_bytes": V1_NONE}, 0),
        ("0::/mine", [("/another", "v2", "cgroup2")], {"v2/memory.max": GIB}, 0),
    ],
)
def test_the_limit_is_the_lowest_of_the_cgroups_above_the_process(tmp_path, groups, mounts, files, limit):
    (tmp_path / "cgroup").write_text(groups + "\n")
    lines = [f"30 20 0:26 {root} {tmp_path / at} rw shared:4 - {kind} none rw\n" for root, at, kind in mounts]
    (tmp_path / "mountinfo").write_text("".join(lines))
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert container.memory_limit(tmp_path) == limit


def test_a_system_without_cgroups_has_no_limit(tmp_path):
    assert container.default_max_memory(container.memory_limit(tmp_path)) == 0


def test_the_default_leaves_room_for_the_process():
    assert [container.default_max_memory(mib << 20) >> 20 for mib in (256, 1536)] == [64, 1024]


def test_a_process_that_nearly_fills_its_container_has_no_room():
    container.check_room(2**50, 0)
    with pytest.raises(ResourceExhaustedError, match="its container allows"):
        container.check_room(2**20, 0)


@pytest.mark.skipif(not container._trim, reason="only glibc is trimmed")
def test_memory_that_the_allocator_keeps_does_not_fill_a_container():
    blocks = [b"x" * 2**15 + bytes(at % 2) for at in range(2**12)]
    limit = container._resident_bytes()
    kept = blocks[::64]  # So that the heap cannot shrink from its end.
    del blocks
    container.check_room((limit - 2**26) * 10 // 9, 0)
    assert kept
