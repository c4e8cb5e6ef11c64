"""What the JavaScript module calls. It runs in a worker of the page, under Pyodide."""
