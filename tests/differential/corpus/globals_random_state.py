import random

from tests.differential.calls import submit

generator = random.Random()
draw_number = generator.random
for _ in range(3):
    generator.seed(5)
    submit(lambda: (generator.random(), draw_number()))
generator.random()
submit(lambda: (generator.random(), draw_number()))
