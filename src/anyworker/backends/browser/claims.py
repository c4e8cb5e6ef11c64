"""Atomic claims on a cross-origin isolated page, through a shared cell with the next claimable delivery id.

The cell has 32 bits, so ids are compared modulo 2**32.
"""

from typing import Any

MODULUS = 2**32


class ClaimCell:
    def __init__(self, array: Any = None) -> None:
        """The caller creates the array, and the worker receives it."""
        import js  # Not at the top: a snapshot cannot hold a reference to JavaScript.

        self.array = js.Uint32Array.new(js.SharedArrayBuffer.new(4)) if array is None else array
        self._compare_exchange = js.Atomics.compareExchange.bind(None, self.array, 0)
        self._exchange = js.Atomics.exchange.bind(None, self.array, 0)

    def claim(self, delivery_id: int) -> bool:
        """In the worker. The cell is behind `delivery_id` if the worker has returned jobs."""
        expected = delivery_id % MODULUS
        while (actual := self._compare_exchange(expected, (delivery_id + 1) % MODULUS)) != expected:
            if (delivery_id - actual) % MODULUS >= MODULUS // 2:
                return False
            expected = actual
        return True

    def revoke(self, next_delivery_id: int) -> int:
        """In the caller: revokes the ids below `next_delivery_id`, and returns the first unclaimed one."""
        previous: int = self._exchange(next_delivery_id % MODULUS)
        return next_delivery_id - (next_delivery_id - previous) % MODULUS
