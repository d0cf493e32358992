"""Writing an output file so that a reader sees the old one or the new one, never a part."""

import os
from contextlib import suppress
from pathlib import Path

from calib.warehouse.errors import CalibError


def replace_atomically(path: Path, content: str | bytes) -> None:
    """Write a file, creating its folder if need be."""
    target = path.resolve()  # write through a symbolic link, not over it
    draft = target.with_name(f".{target.name}.{os.getpid()}.part")
    data = content.encode(errors="replace") if isinstance(content, str) else content
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_bytes(data)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise CalibError(f"{path}: can't write it: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            draft.unlink()
