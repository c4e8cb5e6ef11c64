"""`progress=True`: a tqdm bar on CPython, a <progress> element on a page or in JupyterLite."""

from time import monotonic
from typing import Any

from anyworker.promise.executors import internal_executor
from anyworker.promise.progress import Progress, ProgressObserver
from anyworker.promise.promise import Promise, add_listener, add_progress_observer, get_progress
from anyworker.runtime import IN_BROWSER, get_notebook_shell

SECONDS_BETWEEN_REDRAWS = 0.1


class TerminalBar:
    def __init__(self, name: str, total: int | None) -> None:
        from tqdm.auto import tqdm

        self._bar = tqdm(desc=name, total=total)

    def show(self, progress: Progress) -> None:
        self._bar.update(progress.done - self._bar.n)

    def close(self) -> None:
        self._bar.close()


class PageBar:
    def __init__(self, name: str, total: int | None, element: Any) -> None:
        import js

        self._is_ours = element is True
        if self._is_ours:
            element = js.document.createElement("progress")
            element.setAttribute("aria-label", name)
            element.className = "anyworker-progress"
            js.document.body.append(element)
        self._element = element
        element.removeAttribute("value")
        self.show(Progress(0, total))

    def show(self, progress: Progress) -> None:
        if progress.total:
            self._element.max = progress.total
            self._element.value = progress.done

    def close(self) -> None:
        if self._is_ours:
            self._element.remove()


class NotebookBar:
    """JupyterLite's kernel is in a Web Worker, and reaches the page only through a cell's output."""

    def __init__(self, name: str, total: int | None) -> None:
        from html import escape  # Its table of entities is slow to import.

        from IPython.display import display

        self._name = escape(name)
        self._progress = Progress(0, total)
        self._drawn_at = 0.0
        self._output = display(self._draw(), raw=True, display_id=True)

    def show(self, progress: Progress) -> None:
        self._progress = progress
        if monotonic() - self._drawn_at > SECONDS_BETWEEN_REDRAWS:
            self._output.update(self._draw(), raw=True)
            self._drawn_at = monotonic()

    def close(self) -> None:
        self._output.update(self._draw(), raw=True)

    def _draw(self) -> dict[str, str]:
        done, total, _ = self._progress
        filled = f'max="{total}" value="{done}"' if total else ""
        count = f"{done:,} of {total or '?'}"
        return {"text/html": f"{self._name} <progress {filled}></progress> {count}"}


class TextBar:
    """For any other caller that is itself in a Web Worker, where there is no page to draw on."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._shown = 0.0

    def show(self, progress: Progress) -> None:
        if progress.done >= self._shown + (progress.total or self._shown * 10) / 10 and progress.done:
            self._shown = progress.done
            print(f"{self._name}: {progress.done:,} of {progress.total or '?'}")

    def close(self) -> None:
        """The last line stays."""


def validate_progress(progress: object) -> None:
    if not isinstance(progress, bool) and getattr(progress, "tagName", None) != "PROGRESS":
        raise TypeError(
            f"progress must be True, False or a <progress> element, not {progress!r}. "
            "For a callback, use on_progress on the promise."
        )


def show_progress(promise: Promise[Any], name: str, total: int | None, progress: object) -> None:
    bar: TerminalBar | PageBar | NotebookBar | TextBar
    if not IN_BROWSER:
        bar = TerminalBar(name, total)
    elif hasattr(__import__("js"), "document"):
        bar = PageBar(name, total, progress)
    elif get_notebook_shell():
        bar = NotebookBar(name, total)
    else:
        bar = TextBar(name)

    def finish() -> None:
        if last := get_progress(promise):
            bar.show(last)
        bar.close()

    observer = ProgressObserver(id(promise), bar.show)
    add_progress_observer(promise, observer)
    add_listener(
        promise,
        lambda _: (internal_executor if IN_BROWSER else observer.dispatcher).post(id(promise), finish),
    )
