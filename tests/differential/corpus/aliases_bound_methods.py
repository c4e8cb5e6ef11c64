import functools

from tests.differential.calls import submit

values = []
append_value = values.append


class Account:
    balance = 0

    def add_amount(self, amount):
        self.balance += amount
        return self is account, account.balance


account = Account()
add_five = functools.partial(account.add_amount, 5)
submit(lambda: (append_value(1), values))
submit(add_five)
submit(add_five)
account.balance = 10
submit(account.add_amount, 1)
account = Account()
submit(add_five)
