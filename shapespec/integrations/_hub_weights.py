"""Downloads of weights from the Hugging Face Hub get a stand-in, made with range requests.

The job finds it at the path of the real file, so every library that uses the Hub's client works.
The file guard keeps it in the scratch folder, and the real cache never holds it.
"""

from __future__ import annotations

import io
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import closing
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from shapespec.integrations._weight_files import UnknownFormatError, write_stand_in
from shapespec.run.isolation.guard import files_of
from shapespec.run.job.attribution import causes_of
from shapespec.run.kernel.session import Diagnosis, Session

Original = Callable[..., Any]

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
# The same weights for other runtimes, which many repositories also hold.
_EXPORTS = re.compile(
    r"\.(h5|msgpack|ot|onnx|onnx[_.]data|tflite|gguf|mlmodel)$|(^|/)(coreml/|openvino)"
)
_MIN_BYTES = 1 << 20  # a smaller file is downloaded
_REQUEST_BYTES = 32 << 10

_is_of_a_model = ContextVar("is_of_a_model", default=False)  # a dataset's tensors are data


class _Replaced(Exception):
    """Leaves the client before it notes in its cache that it has the file."""

    def __init__(self, stand_in: str) -> None:
        self.stand_in = stand_in


class HubWeights:
    def __init__(self, session: Session) -> None:
        self._session, self._files = session, files_of(session)
        self._left_out: set[str] = set()
        session.patches.when_imported("huggingface_hub.file_download", self._patch_downloads)
        session.patches.when_imported("huggingface_hub._snapshot_download", self._patch_snapshots)
        session.explain_with(self._explain)

    def _patch_downloads(self, module: ModuleType) -> None:
        patches = self._session.patches
        patches.wrap(module, "_hf_hub_download_to_cache_dir", self._download)
        patches.wrap(module, "_hf_hub_download_to_local_dir", self._download)
        patches.wrap(module, "_download_to_tmp_and_move", self._transfer)
        if self._session.world_size > 1:  # another rank may download, and tell this one the path
            self._files.diversion()

    def _patch_snapshots(self, module: ModuleType) -> None:
        self._session.patches.wrap(module, "filter_repo_objects", self._without_exports)

    def _download(self, original: Original, **call: Any) -> Any:
        if call["repo_type"] != "model" or not call["filename"].endswith(_WEIGHTS):
            return original(**call)
        # Or the client would hash the whole file, to see whether it is the right one.
        if "local_dir" in call and self._files.is_stand_in(path := _destination(call)):
            return original(**call) if call.get("dry_run") else path
        token = _is_of_a_model.set(True)
        try:
            return original(**call)
        except _Replaced as replaced:
            os.makedirs(os.path.dirname(path := _destination(call)), exist_ok=True)
            self._files.stand_in(path, replaced.stand_in)
            self._session.assume(
                f"the weights of {call['repo_id']} were not downloaded: their names, shapes and "
                "dtypes came from the headers of its files on the Hub"
            )
            return path
        finally:
            _is_of_a_model.reset(token)

    def _transfer(self, original: Original, **call: Any) -> Any:
        if not _is_of_a_model.get() or (size := call["expected_size"] or 0) < _MIN_BYTES:
            return original(**call)
        remote = _Remote(call["url_to_download"], call["headers"], size)
        descriptor, stand_in = tempfile.mkstemp(dir=self._files.policy.folder)
        try:
            with open(descriptor, "wb") as target:
                write_stand_in(io.BufferedReader(remote, _REQUEST_BYTES), target)
        except UnknownFormatError:
            self._session.assume(f"{call['filename']} was downloaded: its header could not be read")
            return original(**call)
        raise _Replaced(stand_in)

    def _without_exports(self, original: Original, items: Iterable[Any], **call: Any) -> Any:
        """Where the job asks for a whole model, and not for certain files of it."""
        names = list(original(items, **call))
        exports = {name for name in names if _EXPORTS.search(name)}
        is_model = not {"config.json", "model_index.json"}.isdisjoint(names)
        has_weights = any(name.endswith(_WEIGHTS) for name in set(names) - exports)
        if call.get("allow_patterns") or not (exports and is_model and has_weights):
            return names
        self._left_out |= exports
        listed = ", ".join(sorted(exports))
        self._session.assume(f"the weights for other runtimes were not downloaded: {listed}")
        return [name for name in names if name not in exports]

    def _explain(self, error: BaseException) -> Diagnosis | None:
        errors = sys.modules.get("huggingface_hub.errors")
        for link in causes_of(error):
            if errors and isinstance(link, errors.GatedRepoError):
                message = "the job needs a gated repository, which this machine may not read"
                return Diagnosis("missing-data", message, help="log in with `hf auth login`")
            if errors and isinstance(link, errors.LocalEntryNotFoundError):
                message = "the job needs files of the Hub that are not in this machine's cache"
                help = "let it reach the Hub, or give it a folder with the config and the tokenizer"
                return Diagnosis("missing-data", message, help=help)
        for name in self._left_out:
            if os.path.basename(name) in str(error):
                message = f"the job needs {name}, which a dry run leaves out of a whole snapshot"
                return Diagnosis("missing-data", message, help="name it in allow_patterns")
        return None


def _destination(call: dict[str, Any]) -> str:
    """Where the client would have put the file. By now it has noted the commit of the revision."""
    if "local_dir" in call:
        return str(Path(call["local_dir"], call["filename"]))
    repository = Path(call["cache_dir"], "--".join(["models", *call["repo_id"].split("/")]))
    reference = repository / "refs" / call["revision"]
    commit = reference.read_text() if reference.is_file() else call["revision"]
    return str(repository / "snapshots" / commit / call["filename"])


class _Remote(io.RawIOBase):
    """A file on the Hub, read through the client's own session, with its proxies and retries."""

    def __init__(self, url: str, headers: dict[str, str], size: int) -> None:
        self._url, self._headers, self._size, self._position = url, headers, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        data = self._get(self._position, end) if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _get(self, start: int, end: int) -> bytes:
        hub = sys.modules["huggingface_hub.utils._http"]
        headers = {**self._headers, "Range": f"bytes={start}-{end - 1}"}
        timeout = sys.modules["huggingface_hub.constants"].HF_HUB_DOWNLOAD_TIMEOUT
        options = {"headers": headers, "timeout": timeout}
        if hasattr(hub, "http_stream_backoff"):
            request = hub.http_stream_backoff("GET", self._url, **options)
        else:  # before release 1.0
            request = closing(hub.http_backoff("GET", self._url, stream=True, **options))
        with request as response:
            hub.hf_raise_for_status(response)
            if response.status_code != 206:  # a mirror without ranges would send the whole file
                raise UnknownFormatError
            return bytes(response.read() if hasattr(response, "read") else response.content)
