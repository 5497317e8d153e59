"""The tool class that the examples for verifiers and Inspect serve. It knows nothing of them, or of isolate."""

import ctypes
import random
import sqlite3


class Shop:
    def reset(self, wanted: str) -> str:
        self.wanted, self.db = wanted, sqlite3.connect(":memory:")
        self.db.execute("create table orders(item, price)")
        return f"The customer wants a {wanted}."

    def order(self, item: str) -> str:
        """Order an item for the customer.

        Args:
            item: Its name.
        """
        self.db.execute("insert into orders values (?, ?)", (item, price := random.randrange(100)))
        if item == "durian":
            ctypes.string_at(0)  # a bug in a native library
        return f"That is {price} cents."

    def get_reward(self) -> float:
        return float(self.db.execute("select item from orders").fetchall() == [(self.wanted,)])
