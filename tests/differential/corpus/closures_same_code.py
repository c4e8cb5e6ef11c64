from tests.differential.calls import submit


def create_scaler(factor):
    return lambda value=2: factor * value


for factor in 1, 1.0, True, "a", [0], 1:
    submit(create_scaler(factor))
submit(lambda scalers: [scale() for scale in scalers], [create_scaler(n) for n in range(3)])
submit(create_scaler, 4, observe=lambda scale: scale(5))
