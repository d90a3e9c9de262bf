import pytest

from k3.infer.target import Target


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each forward pass of the target."""
    sizes, feed = [], Target.feed

    def counting(self, rows, batch, **options):
        sizes.append(len(batch.tokens))
        return feed(self, rows, batch, **options)

    monkeypatch.setattr(Target, "feed", counting)
    return sizes
