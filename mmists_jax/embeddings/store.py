"""The token store: ragged bfloat16 hidden states in a memory-mapped file. See docs/reference.md."""

import json
import shlex
import shutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pydantic
from jaxtyping import Float, Int, Shaped

from mmists_jax.embeddings.release import Release
from mmists_jax.errors import InputError
from mmists_jax.runtime.arrays import AnyArray
from mmists_jax.runtime.filesystem import restrict_to_owner, write_text
from mmists_jax.runtime.ragged import compute_offsets

FORMAT_VERSION = 1
OFFSET = np.dtype("<i8")
CHECKSUM = np.dtype("<u4")
REMAP_BYTES = 32_000_000

Texts = Shaped[np.ndarray, " notes"]


class Manifest(pydantic.BaseModel, frozen=True):
    """The fields of a store's `manifest.json`."""

    format_version: int = FORMAT_VERSION
    fingerprint: str
    backbone: str
    release: Release
    width: int
    samples: int
    index_checksum: int


class States(NamedTuple):
    """One sample's tokens."""

    hidden: Float[AnyArray, "tokens width"]
    age: Float[AnyArray, " tokens"]  # the age of a token's note; NaN for other tokens


class UnusableStoreError(InputError):
    """A missing, unfinished or corrupt store, which extraction can create or repair."""

    def add_extract_command(self, arguments: list[str], hint: str = "") -> InputError:
        """Returns this error, followed by `hint` and the extract command with `arguments`."""
        command = shlex.join(["python", "-m", "embed.extract", *arguments])
        return InputError(f"{self.command_message}{hint}; run: {command}")


class TokenStore:
    """A directory of hidden states, in which `store[index]` gives one sample's `States`.

    A sample is a window or a note. Samples are written in any order, each with a checksum, so an
    interrupted extraction can resume.
    """

    def __init__(self, directory: Path) -> None:
        """Opens a store, finished or not."""
        self.directory = directory
        if not (directory / "manifest.json").exists():
            raise UnusableStoreError(
                f"there is no token store for this data and embedding spec in {directory.parent}"
            )
        try:
            fields = json.loads((directory / "manifest.json").read_bytes())
            version = fields["format_version"]
            if version <= FORMAT_VERSION:
                self.manifest = Manifest.model_validate(fields)
                self._read_index()
        except (ValueError, KeyError, TypeError, FileNotFoundError):
            message = f"the index of the token store {directory} is corrupt"
            raise UnusableStoreError(message) from None
        if version > FORMAT_VERSION:
            raise InputError(
                f"{directory} has store format {version}, and this mmists reads up to "
                f"{FORMAT_VERSION}; upgrade mmists"
            )

    @staticmethod
    def create(
        directory: Path,
        lengths: Int[np.ndarray, " samples"],
        shared: Float[np.ndarray, "tokens width"],
        **origin: str | Release,
    ) -> "TokenStore":
        """Writes the index. `shared` are leading tokens that every sample has."""
        size = compute_store_size(lengths, shared.shape[1])
        free = shutil.disk_usage(directory).free
        if size > free + sum(path.stat().st_size for path in directory.glob("tokens.bin")):
            raise InputError(
                f"the token store needs {size / 1e6:,.0f} MB, and {directory.parent} has "
                f"{free / 1e6:,.0f} MB free; free some space, or choose another --store"
            )
        offsets = compute_offsets(lengths).astype(OFFSET).tobytes()
        leading = _pack_states(States(shared, np.full(len(shared), np.nan)))
        fields = {"width": shared.shape[1], "samples": len(lengths)} | origin
        fields["index_checksum"] = _compute_checksum(offsets + leading)
        manifest = Manifest.model_validate(fields)
        path = directory / "manifest.json"
        text = manifest.model_dump_json(indent=2)
        files = {"offsets": offsets, "shared": leading}
        # Existing tokens are kept only if the existing manifest is identical.
        if not (path.exists() and path.read_text(encoding="utf-8", errors="replace") == text):
            files |= {"checksums": b"", "tokens": b""}
        for name, content in files.items():
            (directory / f"{name}.bin").write_bytes(content)
        write_text(path, text)
        for file in directory.iterdir():
            restrict_to_owner(file)
        return TokenStore(directory)

    @staticmethod
    def open_verified_store(directory: Path) -> "TokenStore":
        """Opens a store only if every sample is there and matches its checksum."""
        store = TokenStore(directory)
        if missing := len(store.find_missing_samples()):
            raise UnusableStoreError(
                f"the token store {directory} is unfinished or corrupt "
                f"({missing:,} of {len(store):,} samples)"
            )
        return store

    def close(self) -> None:
        """Unmaps the token file, which Windows cannot delete while it is mapped."""
        del self._tokens

    def __len__(self) -> int:
        return self.manifest.samples

    def __getitem__(self, index: int) -> States:
        rows = np.concatenate([self._shared, self._read_rows(self._resolve_indices(index))])
        hidden, age = _unpack_states(rows)
        return States(hidden.astype(np.float32), age)

    def get_lengths(self, indices: Int[np.ndarray, " samples"]) -> Int[np.ndarray, " samples"]:
        """Returns the token count of each sample at `indices`, including the shared tokens."""
        return np.diff(self.get_row_ranges(indices))[:, 0] + len(self._shared)

    def get_row_ranges(self, indices: Int[np.ndarray, " samples"]) -> Int[np.ndarray, "samples 2"]:
        """Each sample's rows of `get_columns`, which follow the shared ones."""
        return self._offsets[self._resolve_indices(indices)[:, None] + np.arange(2)]

    def get_columns(self, read_count: int = 0) -> tuple[States, States]:
        """The shared rows, and all the others, of which the caller will read `read_count`."""
        return _unpack_states(self._shared), _unpack_states(self._get_mapped_rows(read_count))

    def read_first_tokens(
        self, indices: Int[np.ndarray, " samples"]
    ) -> Float[np.ndarray, "samples width"]:
        """Returns each sample's first hidden state, which for a note is its only one."""
        rows = self._get_mapped_rows(len(indices))[self.get_row_ranges(indices)[:, 0]]
        return _unpack_states(rows).hidden.astype(np.float32)

    def _resolve_indices(self, indices: Any) -> Any:
        return indices

    def write_sample(self, index: int, states: States) -> None:
        """Writes a sample's tokens and then its checksum. The caller must hold the store's lock."""
        # Plain writes: a full disk is an error here, where through a memmap it is a crash.
        content = _pack_states(states)
        checksum = np.array(_compute_checksum(content), CHECKSUM).tobytes()
        for name, position, data in [
            ("tokens", int(self._offsets[index]) * self._tokens.itemsize, content),
            ("checksums", index * CHECKSUM.itemsize, checksum),
        ]:
            (self.directory / f"{name}.bin").touch(0o600)
            with (self.directory / f"{name}.bin").open("r+b") as file:
                file.seek(position)
                file.write(data)

    def count_unwritten_samples(self) -> int:
        """Counts the samples that had no checksum when the store was opened."""
        return len(self) - int(np.count_nonzero(self._checksums))

    def find_missing_samples(
        self, among: Int[np.ndarray, " samples"] | None = None
    ) -> Int[np.ndarray, " some"]:
        """The samples that were not written when the store was opened, or that are corrupt."""
        indices = np.arange(len(self)) if among is None else among
        return indices[[not self._is_complete(index) for index in indices.tolist()]]

    def _is_complete(self, index: int) -> bool:
        recorded = self._checksums[index] if index < len(self._checksums) else 0
        return bool(
            recorded and _compute_checksum(self._read_rows(index).view(np.uint8).data) == recorded
        )

    def _read_rows(self, index: int) -> Shaped[np.ndarray, " tokens"]:
        start, stop = self._offsets[index : index + 2]
        return self._get_mapped_rows(stop - start)[start:stop]

    def _get_mapped_rows(self, read_count: int) -> Shaped[np.ndarray, " tokens"]:
        self._read_byte_count += read_count * self._tokens.itemsize
        # Mapped pages count as the process's memory until the file is unmapped.
        if self._read_byte_count > REMAP_BYTES:
            self._map_tokens()
        return self._tokens

    def _map_tokens(self) -> None:
        self._tokens = self._map_file("tokens", _build_row_dtype(self.manifest.width))
        self._read_byte_count = 0

    def _read_index(self) -> None:
        offsets = (self.directory / "offsets.bin").read_bytes()
        shared = (self.directory / "shared.bin").read_bytes()
        if _compute_checksum(offsets + shared) != self.manifest.index_checksum:
            raise ValueError("the index does not match its checksum")
        self._offsets = np.frombuffer(offsets, OFFSET).reshape(len(self) + 1)
        self._shared = np.frombuffer(shared, _build_row_dtype(self.manifest.width))
        self._checksums = np.array(self._map_file("checksums", CHECKSUM)[: len(self)])
        self._map_tokens()

    def _map_file(self, name: str, dtype: np.dtype) -> Shaped[np.ndarray, " rows"]:
        path = self.directory / f"{name}.bin"
        rows = path.stat().st_size // dtype.itemsize if path.exists() else 0
        return np.asarray(np.memmap(path, dtype, "r", shape=rows)) if rows else np.empty(0, dtype)


class ShuffledStore(TokenStore):
    """An experimental control that permutes the tokens across samples."""

    def __init__(self, directory: Path, seed: int) -> None:
        super().__init__(directory)
        self._order = np.random.default_rng(seed).permutation(len(self))

    def _resolve_indices(self, indices: Any) -> Any:
        return self._order[indices]


def compute_store_size(lengths: Int[np.ndarray, " samples"], width: int) -> int:
    """Returns the size in bytes of the tokens of samples with these `lengths`."""
    return int(lengths.sum()) * _build_row_dtype(width).itemsize


def _build_row_dtype(width: int) -> np.dtype:
    return np.dtype([("hidden", "<u2", (width,)), ("age", "<f4")])  # "hidden" is bfloat16's bits


def _pack_states(states: States) -> bytes:
    rows = np.empty(len(states.age), _build_row_dtype(states.hidden.shape[1]))
    rows["hidden"] = states.hidden.astype(ml_dtypes.bfloat16).view(np.uint16)
    rows["age"] = states.age
    return rows.tobytes()


def _unpack_states(rows: Shaped[np.ndarray, " tokens"]) -> States:
    return States(rows["hidden"].view(ml_dtypes.bfloat16), rows["age"])


def _compute_checksum(content: bytes | memoryview) -> int:
    return zlib.crc32(content) or 1  # 0 stands for "not written"
