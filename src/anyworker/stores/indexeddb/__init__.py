"""Jobs in the browser's own database."""
