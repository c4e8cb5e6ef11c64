from tests.differential.calls import submit

count = 0


def increment_count():
    global count
    count += 1


class Reader:
    def get_count(self):
        return count


def run_both(writer, reader):
    writer()
    return reader.get_count(), count


submit(Reader().get_count)
submit(run_both, increment_count, Reader())
submit(run_both, increment_count, Reader())
submit(Reader().get_count)
