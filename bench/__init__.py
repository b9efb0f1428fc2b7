"""The harness: experiments, scheduling, training, evaluation and the command line."""
