"""Programs in the styles that models write. Each defines `run()`, which returns a list of numbers."""

SQUARE_FUNCTION = "def square(x):\n    return float(np.sum(np.arange(x) ** 2))\n"


def make_program(body, preamble=""):
    indented = "".join(f"    {line}\n" for line in body.strip("\n").splitlines())
    return f"import numpy as np\nimport time\n{preamble}\n{SQUARE_FUNCTION}\ndef run():\n{indented}"


VALID_PROGRAMS = {
    "seeded search": make_program("rng = np.random.default_rng(1)\nreturn rng.random(5).tolist()"),
    "deprecated NumPy names": make_program("return [float(np.trapz([1, 2, 3])), float(np.in1d([1], [1]).sum())]"),
    "pool": make_program(
        "with mp.Pool(2) as pool:\n    return pool.map(square, [3, 4])", "import multiprocessing as mp"
    ),
    "pool sized by cpu_count": make_program(
        "with mp.Pool(max(mp.cpu_count() - 1, 1)) as pool:\n    return pool.starmap(square, [[3], [4]])",
        "import multiprocessing as mp",
    ),
    "large forked pool": make_program(
        "with mp.get_context('fork').Pool(100) as pool:\n    return pool.map(square, range(9))",
        "import multiprocessing as mp",
    ),
    "executor of 200": make_program(
        "with ProcessPoolExecutor(200) as pool:\n    return list(pool.map(square, range(300)))",
        "from concurrent.futures import ProcessPoolExecutor",
    ),
    "threads": make_program(
        "with ThreadPoolExecutor(64) as pool:\n    return list(pool.map(square, range(99)))",
        "from concurrent.futures import ThreadPoolExecutor",
    ),
    "manager": make_program(
        "with mp.get_context('fork').Manager() as manager:\n    return list(manager.list([1.0, 2.0]))",
        "import multiprocessing as mp",
    ),
    "shared memory": make_program(
        "memory = SharedMemory(create=True, size=2**20)\nmemory.buf[0] = 7\nfirst = memory.buf[0]\n"
        "memory.unlink()\nreturn [first]",
        "from multiprocessing.shared_memory import SharedMemory",
    ),
    "joblib": make_program(
        "return Parallel(n_jobs=2)(delayed(pow)(n, 2) for n in range(6))", "from joblib import Parallel, delayed"
    ),
    "joblib on a large array": make_program(
        "array = np.ones(2**20)\n"
        "return [float(x) for x in Parallel(n_jobs=-1)(delayed(np.sum)(array) for _ in range(2))]",
        "from joblib import Parallel, delayed",
    ),
    "linprog": make_program(
        "return linprog([1, 2], [[-1, -1]], [-3]).x.tolist()", "from scipy.optimize import linprog"
    ),
    "differential evolution": make_program(
        "return differential_evolution(rosen, [(0, 2)] * 2, seed=1, maxiter=9).x.tolist()",
        "from scipy.optimize import differential_evolution, rosen",
    ),
    "cvxpy": make_program(
        "x = cp.Variable()\nproblem = cp.Problem(cp.Minimize(x), [x >= 2])\n"
        "return [float(problem.solve(solver=name)) for name in ('ECOS', 'GLPK', 'CBC', 'GLOP')]",
        "import cvxpy as cp",
    ),
    "torch": make_program(
        "x = torch.ones(2, requires_grad=True)\n(x * x).sum().backward()\nreturn x.grad.tolist()", "import torch"
    ),
    "heavy printing": make_program("for n in range(40_000):\n    print('iteration', n, 'x' * 1000)\nreturn [1.0]"),
    "progress bar": make_program("return [float(n) for n in trange(3)]", "from tqdm import trange"),
    "large array": make_program("return [float(np.ones(5 * 2**27).sum())]"),
    "reserved memory": make_program(
        "tables = [np.zeros(2**29) for _ in range(6)]\nreturn [float(t[0]) for t in tables]"
    ),
    "busy wait": make_program("end = time.time() + 0.5\nwhile time.time() < end:\n    pass\nreturn [1.0]"),
    "alarm": make_program(
        "signal.signal(signal.SIGALRM, signal.default_int_handler)\nsignal.setitimer(0, 0.05)\n"
        "try:\n    time.sleep(60)\nexcept KeyboardInterrupt:\n    return [1.0]",
        "import signal",
    ),
    "temporary file": make_program(
        "with tempfile.TemporaryDirectory() as directory:\n    np.save(directory + '/a.npy', [2.0])\n"
        "    return np.load(directory + '/a.npy').tolist()",
        "import tempfile",
    ),
    "deep recursion": make_program(
        "return [count_depth(900)]", "def count_depth(n):\n    return n and 1 + count_depth(n - 1)"
    ),
}
INVALID_PROGRAMS = {
    "exception": make_program("return [1][2]"),
    "missing package": make_program("import no_such_package"),
    "exit": make_program("raise SystemExit(1)"),
    "lambda in a pool": make_program(
        "with ProcessPoolExecutor(2, mp.get_context('spawn')) as pool:\n    return pool.submit(lambda: [1]).result()",
        "import multiprocessing as mp\nfrom concurrent.futures import ProcessPoolExecutor",
    ),
    "oversized allocation": make_program("return [float(np.ones(2**45).sum())]"),
}
