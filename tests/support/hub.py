"""A stand-in for the Hugging Face hub."""

import shutil


class FakeHub:
    """Stands in for the hub's two calls, and fills a cache in the client's own layout."""

    def __init__(self, cache):
        self.cache, self.files, self.downloads, self.online = cache, {}, [], True
        self.main = "a" * 40

    def list_repo_files(self, repo, revision):
        if not self.online:
            raise ConnectionError("the network\nis down")
        return list(self.files)

    def hf_hub_download(self, repo, name, revision):
        self.list_repo_files(repo, revision)
        self.downloads.append(name)
        root = self.cache / f"models--{repo.replace('/', '--')}"
        path = root / "snapshots" / (revision or self.main) / name
        for folder in (path.parent, root / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        if not revision:
            (root / "refs" / "main").write_text(self.main)
        return str(shutil.copy(self.files[name], path))
