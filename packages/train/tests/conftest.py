import datasets
import pytest


@pytest.fixture(autouse=True, scope="session")
def _own_datasets_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("datasets")
        patch.setenv("HF_DATASETS_CACHE", str(folder))
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
        yield


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    for factor in range(2, 9):
        (folder / f"{factor}.txt").write_text("".join(f"{n} times {factor} is {n * factor}.\n" for n in range(20)))
    return folder
