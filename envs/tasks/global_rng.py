"""Makes an environment that draws from global or unseeded generators deterministic for its seed."""

import contextlib
import random
import sys
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_SLOW_GENERATORS = ("python", "torch")  # restored only once, by `preserve_global_rng`
_seed_python = random.seed
_module_generators: weakref.WeakKeyDictionary[ModuleType, dict[str, Any]] = weakref.WeakKeyDictionary()


def register_module_rngs(module: ModuleType) -> None:
    """Register the generators among the globals and class attributes of `module`, for `IsolatedRng` to isolate."""
    scopes: list[Any] = [module, *(value for value in vars(module).values() if isinstance(value, type))]
    generator_types = np.random.Generator, np.random.RandomState, random.Random
    _module_generators[module] = {
        f"{scope.__name__}.{name}": value
        for scope in scopes
        for name, value in vars(scope).items()
        if isinstance(value, generator_types) and not isinstance(value, random.SystemRandom)
    }
    # An unseeded generator has produced its module's constants, equal in every job. Later draws must depend on the job.
    # All are reseeded, since one module may have imported another before the job's generators were restored.
    salt = random.getrandbits(32)
    named_generators = (item for generators in _module_generators.values() for item in generators.items())
    for name, generator in named_generators:
        bit_generator = getattr(generator, "bit_generator", None)
        entropy = bit_generator and getattr(bit_generator.seed_seq, "entropy", 0)
        if bit_generator and isinstance(entropy, int) and entropy >= 2**64:
            bit_generator.state = type(bit_generator)([salt, zlib.crc32(name.encode())]).state


class IsolatedRng:
    """A context in which the global generators of NumPy, Python and torch resume from this object's states.

    Use it within `preserve_global_rng`, which restores them. Swapping the "python" or "torch" state is slow, so
    `excluded_generators` may name them.
    """

    def __init__(self, seed: int, purpose: int = 0, excluded_generators: Collection[str] = ()) -> None:
        def derive_seed(name: str) -> int:
            sequence = np.random.SeedSequence([seed, purpose, zlib.crc32(name.encode())])
            return int(sequence.generate_state(1)[0])

        self.numpy_generator = np.random.MT19937(derive_seed("numpy"))  # `np.random.seed` requires MT19937
        shared_generators: dict[str, Any] = {"python": random}
        if torch := sys.modules.get("torch"):
            shared_generators["torch"] = torch.default_generator
        for module, generators in _module_generators.items():
            if sys.modules.get(module.__name__) is module:
                shared_generators |= {
                    f"{module.__name__}:{name}": generator for name, generator in generators.items()
                }
        # One generator may have several names, as when another module imports it.
        by_id = {id(generator): (name, generator) for name, generator in sorted(shared_generators.items())}
        self.private_states = {
            name: _PrivateRngState(generator, derive_seed(name), restore_on_exit=name not in _SLOW_GENERATORS)
            for name, generator in by_id.values()
            if name not in excluded_generators
        }

    def list_unused_generators(self) -> tuple[str, ...]:
        """Return the names in `_SLOW_GENERATORS` that have not been drawn from in this context."""
        states = self.private_states
        return tuple(name for name in _SLOW_GENERATORS if name not in states or states[name].is_unused())

    def __enter__(self) -> None:
        set_bit_generator(self.numpy_generator)
        for state in self.private_states.values():
            state.swap_in()

    def __exit__(self, *_: object) -> None:
        for state in self.private_states.values():
            state.swap_out()


class _PrivateRngState:
    """A private state for a shared `generator`, which uses it between `swap_in` and `swap_out`."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], None]

    def __init__(self, generator: Any, seed: int, restore_on_exit: bool) -> None:
        if isinstance(generator, np.random.Generator):
            bit_generator = generator.bit_generator
            self.get_state = lambda: bit_generator.state
            self.set_state = lambda state: setattr(bit_generator, "state", state)
            self.state: Any = type(bit_generator)(seed).state
        elif hasattr(generator, "getstate"):
            self.get_state, self.set_state = generator.getstate, generator.setstate
            self.state = random.Random(seed).getstate()
        else:  # NumPy's RandomState, or torch's Generator
            self.get_state, self.set_state = generator.get_state, generator.set_state
            seeded_generator = type(generator)()
            getattr(seeded_generator, "manual_seed", seeded_generator.seed)(seed)
            self.state = seeded_generator.get_state()
        self.initial_state, self.restore_on_exit = self.state, restore_on_exit

    def swap_in(self) -> None:
        self.outer_state = self.restore_on_exit and self.get_state()
        self.set_state(self.state)

    def swap_out(self) -> None:
        self.state = self.get_state()
        if self.restore_on_exit:
            self.set_state(self.outer_state)

    def is_unused(self) -> bool:
        return bool(np.all(np.asarray(self.initial_state == self.state)))


@contextlib.contextmanager
def preserve_global_rng() -> Iterator[None]:
    """Restore the global generators on exit. Within the context, a seed of None uses them instead of OS entropy."""
    torch = sys.modules.get("torch")
    # NumPy has no public way to replace its source of entropy.
    entropy_module: Any = np.random.bit_generator
    numpy_generator, python_state = get_bit_generator(), random.getstate()
    torch_state = torch and torch.get_rng_state()
    original_functions = entropy_module.randbits, random.seed
    entropy_module.randbits, random.seed = random.getrandbits, _seed_unless_none
    try:
        yield
    finally:
        set_bit_generator(numpy_generator)
        random.setstate(python_state)
        if torch:
            torch.set_rng_state(torch_state)
        entropy_module.randbits, random.seed = original_functions


def _seed_unless_none(a: Any = None, version: int = 2) -> None:
    """Call `random.seed`, unless `a` is None, in which case the current sequence continues."""
    if a is not None:
        _seed_python(a, version)
