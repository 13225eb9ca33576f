"""The names of the LoRA adapters, and private copies of their files."""

import itertools
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from aserve.core.adapters import CONFIG_FILE, WEIGHT_FILES, AdapterSource, read_adapter_folder
from aserve.core.checkpoint import fetch_files
from aserve.core.errors import RequestError, StartupError

MAX_NAME_LENGTH = 256


class UnknownAdapter(RequestError):
    def __init__(self, name: str) -> None:
        super().__init__(f"No adapter is named {name[:MAX_NAME_LENGTH]!r}.", "adapter")


class AdapterRegistry:
    """New ranks read the copies, so users may delete or overwrite a folder once it is loaded."""

    def __init__(self) -> None:
        self.named: dict[str, AdapterSource] = {}  # any thread reads it, so it is only replaced
        self.held: dict[int, AdapterSource] = {}  # by id: those, and older ones still in use
        self._ids = itertools.count(1)
        self._copies: TemporaryDirectory[str] | None = None

    def id_of(self, name: str | None) -> int:
        if name is None:
            return 0
        if (source := self.named.get(name)) is None:
            raise UnknownAdapter(name)
        return source.id

    def read(self, name: str, folder: str) -> AdapterSource:
        """`folder` may be a name on the hub."""
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise StartupError(
                f"An adapter's name has 1 to {MAX_NAME_LENGTH} printable characters."
            )
        try:
            config, file = read_adapter_folder(fetch_files(folder, [CONFIG_FILE, *WEIGHT_FILES]))
            self._copies = self._copies or TemporaryDirectory(prefix="aserve-adapters-")
            id = next(self._ids)
            copy = shutil.copyfile(file, Path(self._copies.name, f"{id}{file.suffix}"))
        except (RuntimeError, OSError, ValueError) as error:
            raise StartupError(f"The adapter {name} cannot be loaded. {error}") from None
        return AdapterSource(id, name, config, [str(copy), str(file)])

    def start_with(self, folders: dict[str, str]) -> None:
        self.named = {name: self.read(name, folder) for name, folder in folders.items()}
        self.held = {source.id: source for source in self.named.values()}

    def delete_unused_copies(self) -> None:
        for path in Path(self._copies.name).glob("*") if self._copies else ():
            if int(path.stem) not in self.held:
                path.unlink()

    def close(self) -> None:
        if self._copies:
            self._copies.cleanup()
