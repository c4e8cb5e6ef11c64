from tests.differential.calls import create_by_value_module, submit

SOURCE = """
rate = 1
history = []
def apply_rate(amount):
    history.append(amount)
    return amount * rate, history
class Tariff:
    fee = 1
"""
pricing = create_by_value_module("differential_pricing", SOURCE)


def set_rate():
    pricing.rate = 100
    return pricing.apply_rate(1)


submit(pricing.apply_rate, 2)
submit(lambda: (pricing.rate, pricing.Tariff.fee))
pricing.rate = pricing.Tariff.fee = 3
submit(pricing.apply_rate, 2)
submit(lambda: (pricing.rate, pricing.Tariff.fee))
submit(set_rate)
submit(lambda history: (pricing.apply_rate(2), history is pricing.history), pricing.history)
del pricing.rate
submit(lambda: hasattr(pricing, "rate"))
