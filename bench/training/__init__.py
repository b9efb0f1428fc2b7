"""Code that runs in a worker: training a stack, evaluating it, and loading its saved policies."""
