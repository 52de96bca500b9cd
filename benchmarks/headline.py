"""The README's figures. They are copied from docs/performance.md, so that the two cannot disagree."""

from benchmarks.cells import paragraphs, table
from benchmarks.publish import replace_block

LANES = {"shm": "psrpc, shared memory", "tcp": "psrpc, TCP", "grpc": "psrpc, gRPC"}
PEERS = ("PyTorch RPC", "MXNet (ps-lite)")
STEPS = {
    "embedding": "8,192 rows of 16 floats",
    "small": "82 rows of 16 floats",
    "tables": "315 rows from each of 26 tables",
    "tables_spread": "The same, on 8 servers",
}


def cell(page: str, section: str, row: list[str], column: str) -> str:
    """From the section's first table, in the row that starts with those cells, without its spread."""
    block = page.split(f"<!-- begin {section} -->")[1]
    lines = [
        [text.strip() for text in line.split("|")[1:-1]] for line in block.splitlines() if line[:1] == "|"
    ]
    found = next(line for line in lines if line[: len(row)] == row)
    return found[lines[0].index(column)].split(" ±")[0]


def with_headline(readme: str, page: str) -> str:
    systems = [*(f"psrpc {lane}" for lane in LANES), *PEERS]
    rows = [
        [title, *(cell(page, "peers", [name], step) for name in systems)] for step, title in STEPS.items()
    ]
    pause = cell(page, "failover", ["`kill -9` of a server"], "Longest step")
    figures = paragraphs(
        table(["Pull, then push", *LANES.values(), *PEERS], rows),
        f"With two replicas, the longest step after `kill -9` of a server took {pause}.",
    )
    return replace_block(readme, "headline", figures)
