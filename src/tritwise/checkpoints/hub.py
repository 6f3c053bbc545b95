"""Models on the Hugging Face Hub: `org/repo[@revision][:file or type]`, or a short name."""

import errno
import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub  # loads its parts on first use

from tritwise.checkpoints.choice import choose
from tritwise.checkpoints.hf_config import describe
from tritwise.checkpoints.hf_model import CONFIG, TEMPLATE_FILES
from tritwise.checkpoints.problems import Problem
from tritwise.checkpoints.safetensors_files import INDEX, shard_names
from tritwise.errors import ModelError

SHORT_NAMES = {
    **{f"bonsai2-{size}b": f"prism-ml/Ternary-Bonsai-2-{size}B-gguf" for size in (2, 4, 9, 27)},
    **{f"bonsai-{size}b": f"prism-ml/Bonsai-{size}B-gguf" for size in (1.7, 4, 8, 27)},
    **{f"ternary-bonsai-{size}b": f"prism-ml/Ternary-Bonsai-{size}B-gguf" for size in (1.7, 4, 8, 27)},
    "bitnet-2b4t": "microsoft/bitnet-b1.58-2B-4T-gguf",
    **{f"falcon-e-{size}b": f"tiiuae/Falcon-E-{size}B-Instruct" for size in (1, 3)},
    **{f"falcon3-{size}b": f"tiiuae/Falcon3-{size}B-Instruct-1.58bit" for size in (1, 3, 7, 10)},
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
COMPANIONS = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *TEMPLATE_FILES.values(),
    "hadamard_packing.json",  # marks float weights as rotated, so that they are refused
)
NAME = re.compile(
    r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>\w[\w./-]*))?(?::(?P<wanted>.+))?", re.ASCII
)
TIMEOUT_SECONDS = 15
LONGEST_WAIT_SECONDS = 2_000_000  # the Hub's client overflows at 2**31 ms
DISK_ERRORS = (errno.ENOSPC, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR)


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None
    wanted: str | None

    @classmethod
    def parse(cls, text: str) -> "HubName | None":
        if not (match := NAME.fullmatch(text)):
            return None
        repo = SHORT_NAMES.get(match["repo"].lower(), match["repo"])
        if "/" not in repo or repo.endswith((".gguf", ".safetensors", ".json")):
            return None
        return cls(repo, match["revision"], match["wanted"])

    @property
    def master_weights(self) -> bool:
        return self.revision == "prequantized"  # Falcon-E's name for its training checkpoints


def fetch(name: HubName) -> Path:
    """The local file to open. A finished download is used without the network, unless a revision is named."""
    receipt = _receipt(name)
    if name.revision is None and (path := _recall(receipt)):
        return path
    try:
        try:
            info = hub.HfApi().model_info(name.repo, revision=name.revision, timeout=TIMEOUT_SECONDS)
        except Exception as error:  # the client's errors depend on its version and its HTTP library
            return _recall(receipt) or _from_cache(name, error)
        paths = _download(name, [file.rfilename for file in info.siblings or []])
    except Problem as error:
        raise ModelError(f"Cannot open {name.repo}: {error}.") from None
    with suppress(OSError):  # without a receipt, the next start only has to ask the Hub again
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.write_text(json.dumps([str(path) for path in paths]), encoding="utf-8")
    return paths[0]


def _receipt(name: HubName) -> Path:
    """Lists the files of a finished download; the Hub's cache cannot say which file was the best."""
    from huggingface_hub import constants

    key = repr((constants.HF_HUB_CACHE, name.repo, name.revision or "main", name.wanted))
    return Path(constants.HF_ASSETS_CACHE, "tritwise", hashlib.sha256(key.encode()).hexdigest() + ".json")


def _recall(receipt: Path) -> Path | None:
    with suppress(OSError, ValueError, TypeError):
        paths = [Path(path) for path in json.loads(receipt.read_bytes())]
        if paths and all(path.is_file() for path in paths):
            return paths[0]
    return None


def _download(name: HubName, available: list[str]) -> list[Path]:
    """One file at a time: `snapshot_download` uses threads, which Ctrl-C would have to wait for."""
    from huggingface_hub import constants

    # Users of a mirror set this to decades, so that the mirror has time to fetch a file.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT_SECONDS)
    paths: dict[str, Path] = {}
    revision = name.revision

    def get(file: str) -> Path:
        nonlocal revision
        if file not in paths:
            try:
                paths[file] = Path(hub.hf_hub_download(name.repo, filename=file, revision=revision))
            except Exception as error:
                local = isinstance(error, OSError) and error.errno in DISK_ERRORS
                advice = ". Set HF_HOME to a folder that has room and may be written" if local else ""
                raise Problem(f"the download failed ({_reason(error)}){advice}") from error
            revision = paths[file].parents[file.count("/")].name  # the rest must be of the same commit
        return paths[file]

    files = choose(available, name.wanted)
    if not files[0].lower().endswith(".gguf"):
        if CONFIG not in available:
            raise Problem(f"it has no {CONFIG}")
        describe(get(CONFIG))  # refuses an unknown model before its weights come
        companions = [file for file in COMPANIONS if file in available]
        for file in companions:  # first, so that a download that broke off never looks whole
            get(file)
        files += (shard_names(get(INDEX)) if files == [INDEX] else []) + companions
    return [get(file) for file in files]


def _from_cache(name: HubName, cause: Exception) -> Path:
    """What other programs have downloaded will do when the Hub does not answer."""
    try:
        folder = Path(
            hub.snapshot_download(name.repo, revision=name.revision, local_files_only=True, allow_patterns=[])
        )
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        return folder / choose(files, name.wanted)[0]
    except (OSError, ValueError, Problem):
        pass
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if status in (401, 403, 404):
        raise Problem(
            f"there is no such file or folder, and the Hub has no such model or revision that you may read "
            f"(HTTP {status}). Check the name, or run `hf auth login` if the model is private or gated"
        )
    raise Problem(f"there is no such file, folder or download, and asking the Hub failed ({_reason(cause)})")


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
