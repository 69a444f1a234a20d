"""Packages laid out as pip leaves them, with no pip."""

import sys

from heron_bench.config import plugins


def install(site, name, files=None, entry_points=None, version="1.0"):
    """`files` maps paths to their content, and `entry_points` groups to names to import paths."""
    info = f"{name}.dist-info"
    groups = [
        f"[{group}]\n" + "".join(f"{key} = {value}\n" for key, value in points.items())
        for group, points in (entry_points or {}).items()
    ]
    files = (files or {}) | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/entry_points.txt": "".join(groups),
    }
    write(site, files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in files)})
    plugins.entry_points.cache_clear()


def write(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(content)


def forget(*tops):
    """As if this were a new process."""
    for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
        del sys.modules[name]
