prompt:
  system_message: |
    Order the jobs on one machine so that they are as little late as possible.
    A job is a tuple (duration, due, weight). The machine does one job at a time, from time 0, with no gaps.
    A job that ends after it is due costs its weight times its lateness.
    The program defines `schedule(jobs)`, which returns each job's index once, in the order in which they are done.
    It is called on 12 instances of 30 jobs. `from costs import total_cost` gives `total_cost(jobs, order)`.
evaluator:
  timeout: 10
