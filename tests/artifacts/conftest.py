import pytest


@pytest.fixture(params=["folder", "object store"])
def url(request, tmp_path):
    return str(tmp_path / "store") if request.param == "folder" else f"memory://{tmp_path.name}"
