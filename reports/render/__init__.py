"""Report rendering: HTML, Markdown, LaTeX and figures."""
