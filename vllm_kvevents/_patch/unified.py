"""A change to one file, in the format of `git diff`."""

import difflib
import io


def file_diff(path: str, old: bytes | None, new: bytes) -> bytes:
    """The diff from `old` to `new` of the file at `path`. `old` is None for a new file."""
    name = path.encode()
    header = b"diff --git a/%s b/%s\n" % (name, name)
    if old is None:
        header += b"new file mode 100644\n"
    lines = difflib.diff_bytes(
        difflib.unified_diff,
        io.BytesIO(old or b"").readlines(),
        io.BytesIO(new).readlines(),
        b"/dev/null" if old is None else b"a/" + name,
        b"b/" + name,
    )
    return header + b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
        for line in lines
    )
