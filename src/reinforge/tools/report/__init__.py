"""Shows runs as HTML: a page that compares them, and a summary of one for a notebook."""
