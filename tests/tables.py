"""Tables with no server around them."""

import random

from headrace.replay.config import TableConfig
from headrace.replay.ledger import Item, Ledger, WriterAccount
from headrace.replay.table import Table, Verdict


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def make_table(max_producers=8, **settings):
    return Table("t", TableConfig(**settings), Ledger(max_producers), Clock(), random.Random(0))


def fill(table, priorities, size=10):
    author, items = WriterAccount(table.ledger.producer("p")), []
    for priority in priorities:
        item = Item(author, size, 1, 0, priority, (bytes(size),))
        assert table.reserve(item) is Verdict.GRANT
        table.commit(item)
        items.append(item)
    return items
