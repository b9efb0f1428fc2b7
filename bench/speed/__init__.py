"""The measurements of `curiobench speed`."""
