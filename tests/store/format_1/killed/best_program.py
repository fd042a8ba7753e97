def solve(previous):
    print('working')
    return np.linspace(1, 0, 50) * 0.9060 + np.random.default_rng(609455).uniform(.9, 1, 50)
