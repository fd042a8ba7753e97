prompt:
  system_message: |
    Split the nodes of a weighted graph into two sides, so that the edges between the sides weigh as much as possible.
    The program defines `partition(node_count, edges)`, which returns a list with the side, 0 or 1, of each node.
    An edge is a tuple (u, v, weight). There are 3 graphs of 100 nodes and 400 edges, and 3 seconds for all of them.
    The score is the share of the weight that is cut. Reply with one short Python program and no explanation.
evaluator:
  timeout: 20
