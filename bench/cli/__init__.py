"""The command line: argument parsing, and the handler and output of each command."""
