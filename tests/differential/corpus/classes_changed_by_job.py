from tests.differential.calls import submit


class Ticket:
    issued_count = 0
    removable = True

    def __init__(self):
        Ticket.issued_count += 1

    def get_label(self):
        return "original"


def modify_class():
    Ticket()
    Ticket.added = True
    Ticket.get_label = lambda self: "patched"
    Ticket.__len__ = lambda self: 0
    Ticket.__qualname__ = "Patched"
    del Ticket.removable
    return Ticket.issued_count


def describe_class():
    ticket = Ticket()
    flags = hasattr(Ticket, "added"), hasattr(Ticket, "removable"), bool(ticket)
    return Ticket.issued_count, flags, ticket.get_label(), Ticket.__qualname__


for _ in range(2):
    submit(modify_class)
    submit(describe_class)
