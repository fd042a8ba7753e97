def partition(node_count, edges):
    return [node % 2 for node in range(node_count)]
