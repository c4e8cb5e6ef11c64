"""Replace each wheel in a directory by a compiled one: compile_wheels.py DIRECTORY IMPORT_PATH..."""

import _imp
import dis
import marshal
import site
import sys
from pathlib import Path
from types import CodeType

sys.path += sys.argv[2:]

from pyodide_build.cli.py_compile import main as py_compile_command

from tools.wheel_files import read_wheel, write_wheel

PYC_HEADER_BYTES = 16


def reads_own_path(code: CodeType) -> bool:
    if "__file__" in code.co_names and any(
        step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval == "__file__"
        for step in dis.get_instructions(code)
    ):
        return True
    return any(reads_own_path(constant) for constant in code.co_consts if isinstance(constant, CodeType))


def compile_wheel(source_wheel: Path) -> None:
    sources = read_wheel(source_wheel)
    py_compile_command([str(source_wheel), "--silent", "--compression-level=0"], standalone_mode=False)
    [wheel] = source_wheel.parent.glob(f"{source_wheel.name.partition('-')[0]}-*.whl")
    files = {}
    for name, data in read_wheel(wheel).items():
        if not name.endswith(".pyc"):
            files[name] = data
            continue
        source_name, code = name.removesuffix("c"), marshal.loads(data[PYC_HEADER_BYTES:])
        if reads_own_path(code):  # Compiled, its `__file__` would end in .pyc.
            files[source_name] = sources[source_name]
            continue
        # py-compile records a relative path. Tracebacks are filtered by the installed one.
        _imp._fix_co_filename(code, f"{site.getsitepackages()[0]}/{source_name}")
        # The rest of the header is a timestamp, which would make each build invalidate cached snapshots.
        files[name] = data[:4].ljust(PYC_HEADER_BYTES, b"\0") + marshal.dumps(code)
    write_wheel(wheel, files)


for path in sorted(Path(sys.argv[1]).glob("*.whl")):
    compile_wheel(path)
