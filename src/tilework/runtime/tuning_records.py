"""The store of tuning records in the disk cache, for the layers of models and for kernels launched from Python."""

import json

from tilework.core.options import Tuning, Tunings
from tilework.runtime import cache


class TuningRecords:
    """The tuning records of one model or kernel, by name. They share one cache entry.

    The `repr` of `subject` must hold all that the measurements depend on and that the records' names do not.
    """

    def __init__(self, *subject: object) -> None:
        self._key = cache.key("tuning", *subject)

    def load(self) -> dict[str, Tuning]:
        return {name: Tuning(*record) for name, record in json.loads(cache.load(self._key) or "{}").items()}

    def add(self, records: Tunings) -> None:
        """Store these records, and keep the others, including any that another process has added meanwhile."""
        self.replace({**self.load(), **records})

    def replace(self, records: Tunings) -> None:
        """Store these records in the place of all others."""
        plain = {name: (each.method, each.config, each.time) for name, each in records.items()}
        cache.store(self._key, [json.dumps(plain).encode()])
