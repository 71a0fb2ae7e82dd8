"""A release's ordered patches, and what they do to its files."""

from dataclasses import dataclass

from threadfix.errors import ThreadfixError
from threadfix.files import Files
from threadfix.manifest import FileHashes, Manifest, Release, hash_of
from threadfix.patch import Patch, apply_patches, touched_paths

_PACKAGES = ("torch/", "functorch/", "torchgen/")


def is_python_file(path: str) -> bool:
    """Whether a path in PyTorch's repository is Python that its wheel holds under that name."""
    return path.startswith(_PACKAGES) and path.endswith((".py", ".pyi"))


@dataclass(frozen=True)
class Change:
    """The files that a series touches, before and after it."""

    before: Files
    after: Files

    @property
    def hashes(self) -> dict[str, FileHashes]:
        return {
            path: FileHashes(hash_of(self.before, path), hash_of(self.after, path))
            for path in sorted({*self.before, *self.after})
        }


@dataclass(frozen=True)
class Series:
    release: Release
    revision: int
    patches: tuple[Patch, ...]

    @classmethod
    def load(cls, manifest: Manifest, release: Release) -> "Series":
        if not release.series:
            raise ThreadfixError(
                f"the manifest has no patches for torch {release.version}.",
                "Choose another release: `list` shows them.",
            )
        patches = tuple(Patch.load(manifest.folder, name) for name in release.series)
        return cls(release, manifest.revision, patches)

    @property
    def paths(self) -> list[str]:
        return touched_paths(self.patches)

    def apply(self, stock: Files) -> Change:
        """Patch the files of any source tree. All that counts is that every patch applies."""
        return Change(stock, apply_patches(self.patches, stock))

    def unapply(self, patched: Files) -> Change:
        """Work back from the files of a tree that already has the series."""
        return Change(apply_patches(self.patches, patched, reverse=True), patched)

    def apply_verified(self, stock: Files, origin: object) -> Change:
        """Patch the release's official files, checking their hashes before and after."""
        version, expected = self.release.version, self.release.files
        if native := [path for path in self.paths if not is_python_file(path)]:
            raise ThreadfixError(
                f"the series for torch {version} changes {native[0]}, which has to be compiled.",
                "Use build --from-source.",
            )
        if altered := [path for path in expected if hash_of(stock, path) != expected[path].before]:
            raise ThreadfixError(
                f"{origin} differs from the official torch {version} in {', '.join(altered)}.",
                "Start from an unchanged official Linux wheel, or use build --from-source.",
            )
        change = self.apply(stock)
        if change.hashes != expected:
            raise ThreadfixError(
                f"the patches for torch {version} do not give the files that the manifest records.",
                "Restore patches/ from git. To change a patch, use `checkout` and `export`.",
            )
        return change
