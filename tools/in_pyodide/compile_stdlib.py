"""Write a copy of the standard library that has bytecode beside each source: compile_stdlib.py OUTPUT_ZIP."""

import py_compile
import shutil
import sys
from zipfile import ZIP_DEFLATED, ZipFile

stdlib_path = next(path for path in sys.path if path.endswith(".zip"))
# zipimport then loads the bytecode without reading the source.
invalidation_mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
with ZipFile(shutil.copyfile(stdlib_path, sys.argv[1]), "a", ZIP_DEFLATED, compresslevel=1) as archive:
    for name in [name for name in archive.namelist() if name.endswith(".py")]:
        source_path = archive.extract(name, "/tmp")
        bytecode_path = py_compile.compile(
            source_path, dfile=f"{stdlib_path}/{name}", doraise=True, invalidation_mode=invalidation_mode
        )
        archive.write(bytecode_path, f"{name}c")
