"""Reading the text files that people save, writing ours, and the `.trueact` folder."""

import contextlib
import errno
import os
import re
import uuid
from pathlib import Path

OWN_FOLDER = Path(".trueact")


def encoding_of(start: bytes) -> str:
    """From a file's first two bytes. PowerShell and Notepad may save UTF-16."""
    if re.match(rb"\xfe\xff|\0[^\0]", start):
        return "utf-16-be"
    return "utf-16-le" if re.match(rb"\xff\xfe|[^\0]\0", start) else "utf-8"


def decoded(content: bytes, errors: str = "strict") -> str:
    """With no byte order mark, and with Unix line ends. May raise `UnicodeError`."""
    text = content.decode(encoding_of(content), errors)
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def write_whole(path: str | os.PathLike[str], text: str, mode: int = 0o666) -> None:
    """A crash or a full disk leaves the old file or the new one. `mode` is for a new file."""
    target = Path(os.path.realpath(path))
    if os.path.exists(path) and not os.path.isfile(path):  # Never replace a device or a pipe.
        Path(path).write_bytes(text.encode())
        return
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if target.exists():
                if not os.access(target, os.W_OK):
                    raise OSError(errno.EACCES, os.strerror(errno.EACCES))
                draft.chmod(target.stat().st_mode & 0o777)
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def make_folder(folder: Path, mode: int = 0o700) -> Path:
    """A `.trueact` on the way to it is made private, and ignores itself in Git."""
    for own in (folder, *folder.parents):
        if own.name == OWN_FOLDER.name and not (own / ".gitignore").exists():
            own.mkdir(0o700, parents=True, exist_ok=True)
            (own / ".gitignore").write_text("*\n")
    folder.mkdir(mode, parents=True, exist_ok=True)
    return folder
