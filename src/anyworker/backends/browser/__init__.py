"""Workers as Web Workers, for Pyodide. `js` is imported late, since a snapshot cannot hold it."""
