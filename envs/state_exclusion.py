"""The marker for objects that are not part of a run's state."""


class ExcludedFromState:
    """Marker base class. `state.iterate_nodes` does not traverse its instances, so they are not checkpointed."""
