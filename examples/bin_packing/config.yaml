language: cpp
prompt:
  system_message: |
    Pack items into as few bins as possible. Items arrive one at a time, and each must be placed before the next is seen.
    A bin has capacity 100. Item sizes are integers from 1 to 100, most of them between 20 and 60, and an instance has 300 items.
    The C++17 function `choose_bin(size, free_space)` returns the index of an open bin with room for the item,
    or `free_space.size()` to open a new bin. The score is a lower bound on the number of bins, divided by the number used.
evaluator:
  timeout: 30
