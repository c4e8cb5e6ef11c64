"""In a real Jupyter kernel."""

import json

import pytest
from jupyter_client.manager import start_new_kernel


class Kernel:
    def __init__(self, folder):
        self.manager, self.client = start_new_kernel(cwd=folder)

    def outputs(self, code):
        messages = []
        reply = self.client.execute_interactive(code, output_hook=messages.append, timeout=40)
        assert reply["content"]["status"] == "ok", reply["content"]
        return [message["content"] for message in messages]

    def printed(self, code):
        return "".join(output.get("text", "") for output in self.outputs(code))


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    for name in "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR":
        monkeypatch.setenv(name, str(tmp_path))
    kernel = Kernel(tmp_path)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel()


def test_cells_of_a_jupyter_kernel_run_in_workers(kernel):
    cell = kernel.printed
    cell("import anyworker as aw; pool = aw.Pool(2)")
    cell("class Box:\n    def __init__(self, value): self.value = value")
    cell("def work(x): return Box(x + 1)")
    assert cell("box = await pool.submit(work, 1); print(type(box) is Box, box.value)") == "True 2\n"
    cell("def work(x): return x * 10")
    assert cell("print(pool.map(work, range(3)).then(sum).result())") == "30\n"
    assert cell("pool.submit(print, 'from a worker').result()") == "from a worker\n"
    kernel.manager.interrupt_kernel()
    assert cell("print(await pool.submit(work, 2), pool.stats().failed)") == "20 0\n"


def test_the_sweep_notebook_shows_a_bar_and_a_plot_and_agrees_with_a_plain_loop(kernel, pytestconfig):
    notebook = json.loads((pytestconfig.rootpath / "examples" / "sweep.ipynb").read_text())
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in cells), "clear the outputs before committing"

    outputs = [output for cell in cells for output in kernel.outputs("".join(cell["source"]))]

    assert "16/16" in "".join(output.get("text", "") for output in outputs)
    [plot] = [output["data"]["image/svg+xml"] for output in outputs if "data" in output]
    assert plot.count("<circle") == 16
    assert kernel.printed("print(sum(worker.completed for worker in workers))") == "16\n"
    assert kernel.printed("print(shares == [*map(escaped_share, jobs)])") == "True\n"
