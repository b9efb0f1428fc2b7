"""Planning, scheduling and execution of training jobs."""
