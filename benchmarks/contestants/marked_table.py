"""The table as a StateWorker's class. It is imported late, or peers' workers would load anyworker too."""

import os

import anyworker as aw
from benchmarks.jobs import Table


class MarkedTable(Table):
    add = aw.command(replay=True)(Table.add)
    offset = aw.query(Table.offset)
    crunch = aw.query(Table.crunch)

    @aw.query
    def die(self):
        os._exit(1)
