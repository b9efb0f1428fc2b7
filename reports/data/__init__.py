"""The result format, and the reading, writing and merging of result files."""
