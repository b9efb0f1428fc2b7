"""One module for each task family. The built-in ones import neither NumPy nor torch, so `--help` is fast."""
