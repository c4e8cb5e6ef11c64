from tests.differential.calls import submit


def create_parity_test(visited):
    def is_even(number):
        visited.append(number)
        return number == 0 or is_odd(number - 1)

    def is_odd(number):
        return number != 0 and is_even(number - 1)

    return lambda number: (is_even(number), visited)


check_parity = create_parity_test([])
submit(check_parity, 4)
submit(check_parity, 3)
