from tests.differential.calls import submit_map

rows = [[index] for index in range(40)]
scale = 1
for _ in range(3):
    submit_map(lambda row: row[0] * scale, rows)  # noqa: B023
    scale += 1
    for row in rows:
        row[0] += 100
    rows.pop()
