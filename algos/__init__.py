"""The public toolkit that algorithm and bonus files import. `docs/extending.md` lists its names."""
