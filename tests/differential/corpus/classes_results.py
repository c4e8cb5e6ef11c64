from tests.differential.calls import submit


class Record:
    created = []  # noqa: RUF012
    count = 0

    def get_scale(self):
        return scale


def create_record():
    Record.created.append(1)
    Record.count += 1
    return Record()


scale = 1
submit(create_record, observe=lambda record: type(record) is Record)
submit(lambda: (Record.created, Record.count))
scale = 2
submit(lambda: Record().get_scale())
submit(lambda: [Record, Record()], observe=lambda pair: (pair[0] is Record, pair[1].get_scale()))
