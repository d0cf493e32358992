"""Writing an output file: never over an input, and so that a reader sees the old one or the new one, never a part."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from calib.warehouse.errors import CalibError


def output_path(name: str | os.PathLike[str], inputs: Iterable[tuple[Path | None, str]]) -> Path:
    """The path of an output, unless it is one of the inputs. Each of those comes with what to call it."""
    target = Path(name).expanduser()
    for path, role in inputs if os.path.isfile(target) else ():  # noqa: PTH113 (it never raises)
        with suppress(OSError):  # an input may have gone
            if path and target.samefile(path):
                raise CalibError(f"{target}: that is {role}, so it would overwrite an input. Name another file.")
    return target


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
