"""Shared by the evaluator and the programs."""


def total_cost(jobs, order):
    clock = cost = 0
    for index in order:
        duration, due, weight = jobs[index]
        clock += duration
        cost += weight * max(clock - due, 0)
    return cost
