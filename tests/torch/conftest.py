import pytest
import torch

torch.set_num_threads(1)
torch.sparse.check_sparse_tensor_invariants.disable()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def calls(ps, monkeypatch):
    """Each round trip that the modules make: its kind, and how many tables it names."""
    made = []
    for kind in ("pull", "push"):
        real = getattr(ps, f"{kind}_many_async")

        def counted(tables, kind=kind, real=real, **options):
            if tables:
                made.append((kind, len(tables)))
            return real(tables, **options)

        monkeypatch.setattr(ps, f"{kind}_many_async", counted)
    return made
