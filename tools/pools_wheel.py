"""Build the two subsets of the wheel that the JavaScript module loads.

It loads `anyworker-pools` at the start, and `anyworker-queues` at the first use of a queue or a bus.
"""

import ast
import re
from pathlib import Path

from tools.wheel_files import read_wheel, write_wheel

EXCLUDED_PREFIXES = (
    "__main__",
    "backends/process/",
    "cli/",
    "django/",
    "opentelemetry",
    "server/",
    "stores/redis/",
    "task_queue",
    "testing",
)
QUEUE_PREFIXES = ("bridge/bus", "bridge/queues", "bus/", "promise/closing", "queue/", "stores/", "tasks/")
REQUIREMENTS = {"pools": "cloudpickle", "queues": "cronsim"}
JAVASCRIPT_COMMENT_LINE = re.compile(rb"^ *(//.*|/\*\*[^*\n]*\*/)$", re.MULTILINE)


def build_subset_wheels(wheel: Path, output_directory: Path) -> list[Path]:
    version = wheel.name.split("-")[1]
    source_files = read_wheel(wheel)
    paths = []
    for subset, requirement in REQUIREMENTS.items():
        source_info, info = f"anyworker-{version}.dist-info", f"anyworker_{subset}-{version}.dist-info"
        files = {
            name: minify_file(name, data) for name, data in source_files.items() if get_subset(name) == subset
        }
        files |= {
            f"{info}/{name}": source_files[f"{source_info}/{name}"] for name in ("WHEEL", "licenses/LICENSE")
        }
        files[f"{info}/METADATA"] = (
            f"Metadata-Version: 2.4\nName: anyworker-{subset}\nVersion: {version}\n"
            f"Requires-Dist: {requirement}\n"
        ).encode()
        paths.append(output_directory / wheel.name.replace("anyworker", f"anyworker_{subset}"))
        write_wheel(paths[-1], files)
    return paths


def get_subset(name: str) -> str | None:
    package, _, path = name.partition("/")
    if package != "anyworker" or path.startswith(EXCLUDED_PREFIXES):
        return None
    return "queues" if path.startswith(QUEUE_PREFIXES) else "pools"


def minify_file(name: str, data: bytes) -> bytes:
    if name.endswith(".py"):
        return ast.unparse(Minifier().visit(ast.parse(data))).encode()
    return JAVASCRIPT_COMMENT_LINE.sub(b"", data) if name.endswith((".js", ".mjs")) else data


class Minifier(ast.NodeTransformer):
    """Removes docstrings and what only a type checker reads. Class annotations stay: they declare fields."""

    def generic_visit(self, node: ast.AST) -> ast.AST:
        is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        if (is_function or isinstance(node, ast.Module | ast.ClassDef)) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.Pass()]
        if is_function:
            if "overload" in map(ast.unparse, node.decorator_list):
                return ast.Pass()
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.test = ast.Constant(False)  # The compiler then drops the branch.
        return super().generic_visit(node)
