"""Statistics, figures and report pages, computed from result files only."""
