"""One file for each exploration bonus."""
