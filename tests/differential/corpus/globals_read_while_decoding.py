from tests.differential.calls import submit

RATES = {"north": 1}


def get_rate(region):
    return RATES[region]


class Office:
    def __init__(self, region):
        self.region, self.rate = region, get_rate(region)

    def __reduce__(self):
        return Office, (self.region,)

    @staticmethod
    def get_main_rate():
        return MAIN.rate


for RATES["north"] in range(3):
    MAIN = Office("north")
    submit(Office.get_main_rate)
    submit(lambda: MAIN.rate)  # noqa: B023
