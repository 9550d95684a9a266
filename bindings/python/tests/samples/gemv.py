from . import Sample, normal

SAMPLES = {"gemv": [Sample({"weights": normal(6, 40), "x": normal(40)}, lambda weights, x: weights @ x)]}
